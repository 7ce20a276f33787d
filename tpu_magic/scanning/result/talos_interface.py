"""What Talos documents for a finished scan, and what its commands read from one."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from tpu_magic.backends import choose_backend
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.words import counted
from tpu_magic.scanning.result.live import LiveParts
from tpu_magic.search.result_tables import parameter_columns
from tpu_magic.storage import StoredRun, TrialRecord
from tpu_magic.upstream.talos_internals import calling_chooser, learning_entropy, winner_sought

if TYPE_CHECKING:
    from tpu_magic.scanning.result.models import Models


class TalosInterface(metaclass=ABCMeta):  # As a base, `ABC` would keep a `Scan` from becoming one.
    """The part of `ScanResult` that stands in for a `talos.Scan`.

    Talos's commands choose trials by sorting `data`, and offer no other way in. So `data` answers
    them from the ranking, and is a plain frame for everyone else.
    """

    def __init__(
        self, run: StoredRun, trials: Sequence[TrialRecord], names: list[str], live: LiveParts
    ) -> None:
        self._run, self._trials, self._live = run, trials, live
        self.run_dir: Path = run.path
        self.x, self.y = live.x, live.y
        self.round_history = [trial.history for trial in trials]
        self.parameter_columns = parameter_columns(trials, names)
        self.models = _OnDemand("model", len(trials), self._model_for_talos)
        self.artifacts = _OnDemand("artifact", len(trials), self._artifact)

    @property
    def data(self) -> pd.DataFrame:
        """A row for each trial."""
        if sought := winner_sought():
            winner = pd.Index([_Winner(self._ranked_rows(*sought)[0])], dtype=object)
            return pd.DataFrame({sought[0]: 0.0}, winner)
        return self._data

    @data.setter
    def data(self, table: pd.DataFrame) -> None:
        def sort_values(*args: Any, **kwargs: Any) -> Any:
            if not (chooser := calling_chooser()):
                return pd.DataFrame.sort_values(table, *args, **kwargs)
            rows = self._ranked_rows(args[0], kwargs["ascending"])
            return table.loc[self._with_models(rows) if chooser == "evaluate_models" else rows]

        object.__setattr__(table, "sort_values", sort_values)  # No copy or pickle takes it along.
        self._data = table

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

        The arguments are those of Talos. Trials that cannot win, or have no model, are passed over.
        """
        from talos.commands.evaluate import evaluate_models

        evaluate_models(self, x_val, y_val, task, n_models, metric, *args, **kwargs)

    @abstractmethod
    def _contenders_for_talos(self, metric: str, asc: bool) -> list[TrialRecord]:
        """The trials that can win, best first."""

    def _ranked_rows(self, metric: str, asc: bool) -> list[int]:
        rows = {trial.number: row for row, trial in enumerate(self._trials)}
        ranked = (rows[trial.number] for trial in self._contenders_for_talos(metric, asc))
        if shown := [row for row in ranked if row in self._data.index]:
            return shown
        raise TpuMagicError("No trial that can win is left in `data`. Keep more of its rows.")

    def _with_models(self, rows: list[int]) -> list[int]:
        if rows := [row for row in rows if self._has_model(self._trials[row])]:
            return rows
        raise TpuMagicError(
            "No trial has a model to evaluate. Scan with `save_weights=True`, and return "
            "`history, model` from the model function."
        )

    @cached_property
    def _models(self) -> "Models":
        choose_backend()  # Before Keras is imported, which reading the tables does not need.
        from tpu_magic.scanning.result.models import Models

        return Models(self._run, self._trials, self._live)

    def _has_model(self, trial: TrialRecord) -> bool:
        return all(map(self._run.keeps_model, trial.evaluations))

    def _of_each_model(self, noun: str, take: Callable[[Any], Any]) -> Sequence[Any]:
        def item(row: int) -> Any:
            trial = self._trials[row]
            return take(self._models.of_trials([trial])) if self._has_model(trial) else None

        return _OnDemand(noun, len(self._trials), item)

    def _model_for_talos(self, row: int) -> Any:
        """Talos looks here first. Given None, it loads the artifact with its `custom_objects`."""
        if self._artifact(row) is None:
            return self._load(row)  # Says why there is none.
        with suppress(TpuMagicError):
            return self._load(row)
        return None

    def _artifact(self, row: int) -> dict[str, Any] | None:
        paths = [self._run.model_path(each) for each in self._trials[row].evaluations]
        if None in paths:
            return None
        backend = _Backend(partial(self._load, row))
        if len(paths) == 1:
            return {"backend": backend, "path": str(paths[0])}
        return {"backend": backend, "paths": list(map(str, paths))}

    def _load(self, row: int, custom_objects: Mapping[str, Any] | None = None) -> Any:
        if isinstance(row, _Winner):
            return self._models.final(self._trials[row], custom_objects)
        return self._models.of_trials([self._trials[row]], custom_objects)


class _Winner(int):
    """A row that the ranking chose, which has `best_model()`. One that is named has its own."""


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
        rows = index if isinstance(index, _Winner) else self._rows[index]
        return list(map(self._item, rows)) if isinstance(rows, range) else self._item(rows)

    def __repr__(self) -> str:
        return f"<{counted(len(self), self._noun)}, each read from disk when it is used>"


def _start_of(trial: TrialRecord) -> str | None:
    if trial.ended is None:
        return None
    return (datetime.fromisoformat(trial.ended) - timedelta(seconds=trial.duration)).isoformat()
