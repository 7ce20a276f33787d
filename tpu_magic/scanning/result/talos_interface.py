"""The odd forms in which Talos's commands read a scan, and the files that its readers open."""

import csv
import json
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.search.confirmation import ranking_of
from tpu_magic.search.result_tables import make_table, parameter_columns, parameter_names
from tpu_magic.storage import Ranking, Session, StoredRun, TrialRecord
from tpu_magic.storage.disk import replace_durably
from tpu_magic.storage.values import label
from tpu_magic.upstream.talos_internals import stored_form

_STARTS_A_FORMULA = ("=", "+", "-", "@")


class Winner(int):
    """A row that the ranking chose, which has `best_model()`. One that is named has its own."""


class TalosBackend(str):
    """Reads as "keras". Talos takes a backend that has these methods as its own adapter."""

    load: Callable[..., Any]  # Given the artifact, `custom_objects` and a `model_factory`.
    save = predict = None  # Talos asks the loaded model's own adapter for those.

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("keras",)


class OnDemand(Sequence[Any]):
    """A list with an item for each trial, which would not fit in memory whole."""

    def __init__(self, length: int, item: Callable[[int], Any]) -> None:
        self._rows, self._item = range(length), item

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = index if isinstance(index, Winner) else self._rows[index]
        return list(map(self._item, rows)) if isinstance(rows, range) else self._item(rows)

    def __repr__(self) -> str:
        return f"<a list of {len(self)}, each read from disk when it is used>"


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
