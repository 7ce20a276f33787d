"""`results.csv`, and the files beside it from which Talos's readers take the true parameters.

They are made from the journal each time that a scan ends, and tpu_magic never reads them.
"""

import csv
import json
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.search.result_tables import make_table, parameter_columns, parameter_names
from tpu_magic.storage import Session, StoredRun, TrialRecord
from tpu_magic.storage.journal import replace_durably
from tpu_magic.storage.naming import label
from tpu_magic.upstream.talos_internals import stored_form

_STARTS_A_FORMULA = ("=", "+", "-", "@")


def write_talos_files(run: StoredRun, session: Session, trials: Sequence[TrialRecord]) -> None:
    """`trials` are the rows of the result. A disk that refuses gets a notice, not an error."""
    names = parameter_names(trials, session.params)
    columns = {name: _as_text(column) for name, column in parameter_columns(trials, names).items()}
    metadata = {
        "experiment_name": run.header.experiment_name,
        "params": {name: [] for name in names},  # Its readers use only the names.
        "parameter_columns": columns,
        "details": {},
    }
    files = {
        "results.csv": _csv(make_table(trials, names)),
        "round_data.jsonl": "".join(map(_round_writer(), trials)),
        "metadata.json": json.dumps(metadata),
        "checkpoint.json": json.dumps({"metadata": {"experiment_round": len(trials) - 1}}),
    }
    try:
        for name, text in files.items():
            content = text.encode(errors="backslashreplace")
            replace_durably(run.path / name, content, run.path / f".{name}.partial")
    except OSError as error:
        notify(f"{run.path / name} could not be written: {error.strerror}. The trials are kept.")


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


def _round_writer() -> Callable[[TrialRecord], str]:
    """A writer that converts each distinct value once, as Talos reads a class's source for it."""
    forms: dict[tuple[str, str | None], Any] = {}

    def line(trial: TrialRecord) -> str:
        params = {}
        for name, value in trial.params.items():
            if (key := (name, trial.keys.get(name))) not in forms:
                try:
                    forms[key] = stored_form(value)
                except TpuMagicError as error:
                    notify(str(error))
                    forms[key] = label(value)
                except Exception:  # Such as a lambda, or an object of the notebook's.
                    forms[key] = label(value)
            params[name] = forms[key]
        row = {"start": None, "end": None, "duration": trial.duration}
        return json.dumps({"params": params, "row": row, "history": {}}) + "\n"

    return line
