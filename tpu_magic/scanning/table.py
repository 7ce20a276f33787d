"""Finished trials as Talos's table."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.storage import TrialRecord

OWN_COLUMNS = ("round_epochs", "duration", "status", "error")


def metric_names(trials: Iterable[TrialRecord]) -> list[str]:
    return list(dict.fromkeys(name for trial in trials for name in trial.metrics))


def parameter_columns(trials: Sequence[TrialRecord], names: Iterable[str]) -> dict[str, str]:
    """As in Talos, a parameter called `loss` gives way to the metric: it is `param__loss`."""
    columns = {name: name for name in names}
    reserved = {*OWN_COLUMNS, *metric_names(trials)}
    for name in [name for name in columns if name in reserved]:
        taken = reserved | set(columns.values())
        while columns[name] in taken:
            columns[name] = f"param__{columns[name]}"
    return columns


def make_table(trials: Sequence[TrialRecord], names: Iterable[str]) -> pd.DataFrame:
    columns = {
        "round_epochs": pd.Series([trial.epochs for trial in trials], dtype="int64"),
        "duration": pd.Series([trial.duration for trial in trials], dtype="float64"),
    }
    for name in metric_names(trials):
        values = [trial.metrics.get(name, math.nan) for trial in trials]
        columns[name] = pd.Series(values, dtype="float64")
    for name, column in parameter_columns(trials, names).items():
        columns[column] = _column([trial.params.get(name) for trial in trials])
    columns["status"] = _column([trial.status for trial in trials])
    columns["error"] = _as_they_are([trial.error for trial in trials])
    return pd.DataFrame(columns)


def _column(values: list[Any]) -> pd.Series:
    """Numbers or text get their natural dtype. pandas would turn a None among them into NaN."""
    is_uniform = any(all(isinstance(value, kind) for value in values) for kind in (Real, str))
    return pd.Series(values) if values and is_uniform else _as_they_are(values)


def _as_they_are(values: list[Any]) -> pd.Series:
    return pd.Series(np.fromiter(values, dtype=object, count=len(values)), dtype=object)
