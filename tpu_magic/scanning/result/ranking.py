"""The order in which trials win."""

import math
from collections.abc import Sequence

import pandas as pd

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.search.objective import require_metric
from tpu_magic.search.table import metric_names
from tpu_magic.storage import Confirmation, TrialRecord


def finite_scores(trials: Sequence[TrialRecord], data: pd.DataFrame, name: str) -> dict[int, float]:
    """By row, the completed trials' values of a metric, or else of a column of `data`."""
    reported = metric_names(trials)
    if name not in reported and name in data.select_dtypes("number"):
        column = data[name].dropna().to_dict()  # Such as one that `evaluate_models` added.
    else:
        if reported:
            require_metric("metric", name, reported)
        column = {row: trial.metrics.get(name, math.nan) for row, trial in enumerate(trials)}
    return {
        row: score
        for row, score in column.items()
        if trials[row].status == "completed" and math.isfinite(score)
    }


def rank(
    trials: Sequence[TrialRecord],
    scores: dict[int, float],
    metric: str,
    direction: str | None,
    confirmation: Confirmation | None,
) -> list[TrialRecord]:
    """Best first. The finalists lead in their confirmed order, and any that failed come last."""
    if direction is None:
        raise TpuMagicError(
            f"The direction of {metric!r} is unknown. Pass `direction=` to `scan`, or to "
            "`best_model` pass `asc=True` if lower is better and `asc=False` if higher is."
        )
    rows = sorted(scores, key=scores.__getitem__, reverse=direction == "max")
    ranking = [trials[row] for row in rows]
    if confirmation is not None and confirmation.ranking:
        places = {number: place for place, number in enumerate(confirmation.ranking)}
        failed = set(confirmation.numbers) - places.keys()
        ranking.sort(key=lambda trial: (trial.number in failed, places.get(trial.number, math.inf)))
    return ranking
