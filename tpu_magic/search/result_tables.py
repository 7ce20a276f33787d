"""Finished trials as Talos's table, and the tables of their evaluations and finalists."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.storage import Confirmation, Result, TrialRecord
from tpu_magic.storage.records import WEIGHT_COUNT

OWN_COLUMNS = ("round_epochs", "duration", "status", "error")


def metric_names(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.metrics))


def parameter_names(trials: Iterable[TrialRecord], names: Iterable[str]) -> list[str]:
    """`names`, and any that only trials of an earlier scan's branches have."""
    return list(dict.fromkeys([*names, *(name for trial in trials for name in trial.params)]))


def parameter_columns(trials: Sequence[TrialRecord], names: Iterable[str]) -> dict[str, str]:
    """As in Talos, a parameter called `loss` gives way to the metric: it is `param__loss`."""
    columns = {name: name for name in names}
    reserved = {*OWN_COLUMNS, *metric_names(trials), *_spread_columns(trials).values()}
    for name in [name for name in columns if name in reserved]:
        taken = reserved | set(columns.values())
        while columns[name] in taken:
            columns[name] = f"param__{columns[name]}"
    return columns


def numeric_columns(
    metrics: Iterable[str], names: Iterable[str], *, has_spreads: bool
) -> list[str]:
    """The numeric columns where trials have these metrics, and numbers for these parameters."""
    scores = dict.fromkeys(metrics, 0.0)
    params = dict.fromkeys(names, 0)
    trial = TrialRecord(number=0, params=params, keys={}, metrics=scores, is_mean=has_spreads)
    return list(make_table([trial], params).select_dtypes("number"))


def make_table(trials: Sequence[TrialRecord], names: Iterable[str]) -> pd.DataFrame:
    columns = {
        "round_epochs": pd.Series([trial.epochs for trial in trials], dtype="int64"),
        "duration": pd.Series([trial.duration for trial in trials], dtype="float64"),
    }
    spreads = _spread_columns(trials)
    for name in metric_names(trials):
        columns[name] = _scores([trial.metrics for trial in trials], name)
        if name in spreads:
            columns[spreads[name]] = _scores([trial.spread for trial in trials], name)
    for name, column in parameter_columns(trials, names).items():
        columns[column] = _parameter(trials, name)
    if WEIGHT_COUNT not in columns:  # A metric or a parameter of that name keeps it.
        counts = [trial.weight_count for trial in trials]
        columns[WEIGHT_COUNT] = pd.Series(counts, dtype="float64" if None in counts else "int64")
    columns["status"] = _column([trial.status for trial in trials])
    columns["error"] = _as_they_are([trial.error for trial in trials])
    return pd.DataFrame(columns)


def front_of(values: pd.DataFrame) -> pd.Index:
    """The rows that no other equals or beats in every column, and beats in one. Lower is better."""
    ordered = values.dropna().sort_values(list(values), kind="stable")
    points = ordered.to_numpy(float)
    front: list[int] = []
    for place, point in enumerate(points):  # Whatever beats a row comes before it.
        rivals = points[front]
        if not ((rivals <= point).all(axis=1) & (rivals < point).any(axis=1)).any():
            front.append(place)
    return ordered.index[front]


def folds_table(trials: Sequence[TrialRecord]) -> pd.DataFrame:
    evaluations = [evaluation for trial in trials for evaluation in trial.evaluations]
    counts = {
        "trial": [row for row, trial in enumerate(trials) for _ in trial.evaluations],
        "fold": [evaluation.fold for evaluation in evaluations],
        "repeat": [evaluation.repeat for evaluation in evaluations],
        "round_epochs": [evaluation.epochs for evaluation in evaluations],
    }
    columns = {name: pd.Series(values, dtype="int64") for name, values in counts.items()}
    columns["status"] = _column([evaluation.status for evaluation in evaluations])
    for name in metric_names(evaluations):
        column = f"metric__{name}" if name in columns else name
        columns[column] = _scores([evaluation.metrics for evaluation in evaluations], name)
    return pd.DataFrame(columns).sort_values(["trial", "fold", "repeat"], ignore_index=True)


def confirmation_table(confirmation: Confirmation, trials: Sequence[TrialRecord]) -> pd.DataFrame:
    rows = {trial.number: row for row, trial in enumerate(trials)}
    columns = {
        name: getattr(confirmation, name) for name in ("mean", "low", "high", "evaluations", "tied")
    }
    return pd.DataFrame({"trial": [rows[number] for number in confirmation.numbers], **columns})


def _spread_columns(trials: Sequence[TrialRecord]) -> dict[str, str]:
    """The column of each metric's standard deviation, where trials have several evaluations."""
    if not any(trial.is_mean for trial in trials):
        return {}
    metrics = metric_names(trials)
    return {n: f"spread__{n}_std" if f"{n}_std" in metrics else f"{n}_std" for n in metrics}


def _scores(rows: list[dict[str, float]], name: str) -> pd.Series:
    return pd.Series([row.get(name, math.nan) for row in rows], dtype="float64")


def _parameter(trials: Sequence[TrialRecord], name: str) -> pd.Series:
    """Blank where a trial's branch lacks it. Whole numbers stay whole beside the blanks."""
    values = [trial.params.get(name, math.nan) for trial in trials]
    given = [trial.params[name] for trial in trials if name in trial.params]
    if len(given) < len(values):
        if any(isinstance(value, bool) for value in given):
            return _as_they_are(values)
        if all(isinstance(value, Integral) and abs(int(value)) < 2**53 for value in given):
            return pd.Series(values, dtype="Int64")
    return _column(values)


def _column(values: list[Any]) -> pd.Series:
    """Numbers or text get their natural dtype. pandas would turn a None among them into NaN."""
    is_uniform = any(all(isinstance(value, kind) for value in values) for kind in (Real, str))
    return pd.Series(values) if values and is_uniform else _as_they_are(values)


def _as_they_are(values: list[Any]) -> pd.Series:
    return pd.Series(np.fromiter(values, dtype=object, count=len(values)), dtype=object)
