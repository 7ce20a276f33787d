"""What Talos documents for a finished scan, and what its commands read from one or its folder."""

import csv
import json
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property, partial
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tpu_magic.backends import choose_backend
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.scanning.keeping import has_models
from tpu_magic.scanning.result.live import LiveParts
from tpu_magic.search.confirmation import ranking_of
from tpu_magic.search.result_tables import make_table, parameter_columns, parameter_names
from tpu_magic.storage import Ranking, Session, StoredRun, TrialRecord
from tpu_magic.storage.disk import replace_durably
from tpu_magic.storage.ranking import infer_direction
from tpu_magic.storage.values import label
from tpu_magic.upstream.talos_internals import (
    calling_chooser,
    learning_entropy,
    stored_form,
    winner_sought,
)

if TYPE_CHECKING:
    from tpu_magic.scanning.result.models import Models

_STARTS_A_FORMULA = ("=", "+", "-", "@")


class TalosInterface(metaclass=ABCMeta):  # As a base, `ABC` would keep a `Scan` from becoming one.
    """The part of `ScanResult` that stands in for a `talos.Scan`.

    Talos's commands choose trials by sorting `data`, and offer no other way in. So `data` answers
    them from the ranking, and is a plain frame for everyone else.
    """

    metric: str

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
    def _contenders(self, metric: str | None = None, asc: bool | None = None) -> list[TrialRecord]:
        """The trials that can win, best first."""

    def _ranked_rows(self, metric: str, asc: bool) -> list[int]:
        """`asc=False` is Talos's default, also for a loss, and counts only if nothing else can."""
        is_said = asc or (metric != self.metric and infer_direction(metric) is None)
        rows = {trial.number: row for row, trial in enumerate(self._trials)}
        ranked = (rows[each.number] for each in self._contenders(metric, asc if is_said else None))
        if shown := [row for row in ranked if row in self._data.index]:
            return shown
        raise TpuMagicError("No trial that can win is left in `data`. Keep more of its rows.")

    def _with_models(self, rows: list[int]) -> list[int]:
        if rows := [row for row in rows if has_models(self._run, self._trials[row])]:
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

    def _of_each_model(self, noun: str, take: Callable[[Any], Any]) -> Sequence[Any]:
        def item(row: int) -> Any:
            trial = self._trials[row]
            return take(self._models.of_trials([trial])) if has_models(self._run, trial) else None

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


def write_talos_files(run: StoredRun, session: Session) -> None:
    """`results.csv`, and the files beside it from which Talos's readers take the true parameters.

    tpu_magic never reads them. A disk that refuses gets a notice, not an error.
    """
    trials, forms = run.shown_trials(), dict[tuple[str, str | None], Any]()
    names = parameter_names(trials, session.params)
    columns = {name: _as_text(column) for name, column in parameter_columns(trials, names).items()}
    metadata = {
        "experiment_name": run.header.experiment_name,
        "params": {name: [] for name in names},  # Its readers use only the names.
        "parameter_columns": columns,
        "details": {},
    }
    files = {
        "results.csv": _csv(_with_winner_first(make_table(trials, names), trials, ranking_of(run))),
        "round_data.jsonl": "".join(_round(trial, forms) for trial in trials),
        "metadata.json": json.dumps(metadata),
        "checkpoint.json": json.dumps({"metadata": {"experiment_round": len(trials) - 1}}),
    }
    try:
        for name, text in files.items():
            content = text.encode(errors="backslashreplace")
            replace_durably(run.path / name, content, run.path / f".{name}.partial")
    except OSError as error:
        notify(f"{run.path / name} could not be written: {error.strerror}. The trials are kept.")


def _with_winner_first(
    table: pd.DataFrame, trials: Sequence[TrialRecord], ranking: Ranking
) -> pd.DataFrame:
    """Talos sorts by the metric, so a score that would beat the winner's gets another column."""
    if not (contenders := ranking.contenders(trials)):
        return table
    metric, winner = ranking.metric, contenders[0]
    may_tie = contenders if ranking.confirmation is None else [winner]
    is_out = ~np.isin([trial.number for trial in trials], [trial.number for trial in may_tie])
    is_ahead = is_out & (ranking.sign * table[metric] <= ranking.badness(winner))
    if is_ahead.any():
        table[f"passed_over__{metric}"] = table[metric].where(is_ahead)
        table[metric] = table[metric].mask(is_ahead)
    return table


def _csv(table: pd.DataFrame) -> str:
    cells = table.rename(columns=_as_text)
    for place, dtype in enumerate(cells.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            values = [_cell(value) for value in cells.iloc[:, place]]
            cells.isetitem(place, pd.Series(values, dtype=object))
    # All text is quoted, or a spreadsheet that splits at semicolons would find new cells in it.
    return str(cells.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"))


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, Number | np.bool_):
        return value
    is_plain = isinstance(value, str | list | tuple | dict) or hasattr(value, "__fspath__")
    return _as_text(str(value) if is_plain else label(value))


def _as_text(text: str) -> str:
    """A spreadsheet shows what follows an apostrophe, and does not compute it."""
    is_formula = text.lstrip().startswith(_STARTS_A_FORMULA) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def _round(trial: TrialRecord, forms: dict[tuple[str, str | None], Any]) -> str:
    """`forms` has each distinct value as it is stored, as Talos reads a class's source for that."""
    params = {}
    for name, value in trial.params.items():
        if (key := (name, trial.keys.get(name))) not in forms:
            forms[key] = label(value)
            try:
                forms[key] = stored_form(value)
            except TpuMagicError as error:
                notify(str(error))
            except Exception:  # Such as a lambda, or an object of the notebook's.
                pass
        params[name] = forms[key]
    row = {"start": None, "end": None, "duration": trial.duration}
    return json.dumps({"params": params, "row": row, "history": {}}) + "\n"
