"""What Talos documents for a finished scan, and what its commands read from one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from tpu_magic.backends import choose_backend
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.words import counted
from tpu_magic.scanning.result.live import LiveParts
from tpu_magic.search.objective import require_metric
from tpu_magic.search.table import parameter_columns
from tpu_magic.search.talos_adapter import evaluate_models
from tpu_magic.storage import StoredRun, TrialRecord
from tpu_magic.upstream.talos_internals import learning_entropy

if TYPE_CHECKING:
    from tpu_magic.scanning.result.models import Models


class TalosInterface:
    """The part of `ScanResult` that stands in for a `talos.Scan`."""

    data: pd.DataFrame

    def __init__(
        self, run: StoredRun, trials: Sequence[TrialRecord], names: list[str], live: LiveParts
    ) -> None:
        self._run, self._trials, self._live = run, trials, live
        self.run_dir: Path = run.path
        self.x, self.y = live.x, live.y
        self.round_history = [trial.history for trial in trials]
        self.parameter_columns = parameter_columns(trials, names)
        self.models = _OnDemand("model", len(trials), self._model_for_talos)
        self.artifacts = [self._artifact(trial) for trial in trials]

    @property
    def saved_models(self) -> Sequence[str | None]:
        """Each trial's model as JSON, or None if it has none. An item is read when it is used."""
        return self._of_each_model("model description", lambda model: model.to_json())

    @property
    def saved_weights(self) -> Sequence[list[Any] | None]:
        """Each trial's weights, or None if it has none. An item is read when it is used."""
        return self._of_each_model("weight list", lambda model: model.get_weights())

    @cached_property
    def learning_entropy(self) -> pd.DataFrame:
        """For each trial and metric, Talos's measure of how its epochs vary."""
        return pd.DataFrame([learning_entropy(history) for history in self.round_history])

    @cached_property
    def round_times(self) -> pd.DataFrame:
        """Each trial's `start` and `end` in UTC, where they were stored, and its `duration`."""
        rows = [(_start_of(trial), trial.ended, trial.duration) for trial in self._trials]
        return pd.DataFrame(rows, columns=["start", "end", "duration"])

    def evaluate_models(
        self,
        x_val: Any,
        y_val: Any,
        task: str,
        n_models: int = 10,
        metric: str = "val_acc",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Score the best models on parts of held-out data, and add the scores to `data`.

        The arguments are those of Talos, so pass `asc=True` where lower is better. Trials that
        have no model are passed over.
        """
        require_metric("metric", metric, list(self.data.select_dtypes("number")))
        rows = [row for row in self.data.index if self._has_model(self._trials[row])]
        if not rows:
            raise TpuMagicError(
                "No trial has a model to evaluate. Scan with `save_weights=True`, and return "
                "`history, model` from the model function."
            )
        scores = evaluate_models(
            self.data.loc[rows],
            self.artifacts,
            x_val,
            y_val,
            task,
            n_models,
            metric,
            *args,
            **kwargs,
        )
        for column in scores:
            self.data[column] = scores[column]

    @cached_property
    def _models(self) -> "Models":
        choose_backend()  # Before Keras is imported, which reading the tables does not need.
        from tpu_magic.scanning.result.models import Models

        return Models(self._run, self._trials, self._live)

    def _has_model(self, trial: TrialRecord) -> bool:
        return all(map(self._run.keeps_model, self._run.evaluations_of(trial)))

    def _of_each_model(self, noun: str, take: Callable[[Any], Any]) -> Sequence[Any]:
        def item(row: int) -> Any:
            trial = self._trials[row]
            return take(self._models.of_trials([trial])) if self._has_model(trial) else None

        return _OnDemand(noun, len(self._trials), item)

    def _model_for_talos(self, row: int) -> Any:
        """Talos looks here first. Given None, it loads the artifact with its `custom_objects`."""
        trial = self._trials[row]
        if self._has_model(trial):
            with suppress(TpuMagicError):
                return self._models.of_trials([trial])
            return None
        return self._models.of_trials([trial])  # Says why there is none.

    def _artifact(self, trial: TrialRecord) -> dict[str, Any] | None:
        paths = [self._run.model_path(each) for each in self._run.evaluations_of(trial)]
        if None in paths:
            return None
        backend = _Backend(lambda custom_objects: self._models.of_trials([trial], custom_objects))
        if len(paths) == 1:
            return {"backend": backend, "path": str(paths[0])}
        return {"backend": backend, "paths": list(map(str, paths))}


class _Backend(str):
    """Reads as "keras". Talos takes a backend that has these methods as its own adapter."""

    _load: Callable[[Mapping[str, Any] | None], Any]

    def __new__(cls, load: Callable[[Mapping[str, Any] | None], Any]) -> "_Backend":
        backend = super().__new__(cls, "keras")
        backend._load = load
        return backend

    def load(self, descriptor: Any, custom_objects: Any = None, model_factory: Any = None) -> Any:
        return self._load(custom_objects)

    save = predict = None  # Talos asks the loaded model's own adapter for those.

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("keras",)


class _OnDemand(Sequence[Any]):
    """A list with an item for each trial, which would not fit in memory whole."""

    def __init__(self, noun: str, length: int, item: Callable[[int], Any]) -> None:
        self._noun, self._rows, self._item = noun, range(length), item

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(self._item, rows)) if isinstance(rows, range) else self._item(rows)

    def __repr__(self) -> str:
        return f"<{counted(len(self), self._noun)}, each read from disk when it is used>"


def _start_of(trial: TrialRecord) -> str | None:
    if trial.ended is None:
        return None
    return (datetime.fromisoformat(trial.ended) - timedelta(seconds=trial.duration)).isoformat()
