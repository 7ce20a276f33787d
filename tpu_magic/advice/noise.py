"""The finding that the order of the best trials may be luck."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from tpu_magic.advice.curves import Curve
from tpu_magic.advice.findings import Finding, Proposal
from tpu_magic.advice.ranking import Ranking
from tpu_magic.storage import TrialRecord

_RIVALS = 3
_MOST_FINALISTS = 5


def close_race(ranking: Ranking) -> Iterator[Proposal]:
    finalists = ranking.completed[:_MOST_FINALISTS]
    if len(finalists) < _RIVALS:
        return
    gaps = [ranking.badness(trial) - ranking.badness(finalists[0]) for trial in finalists]
    metric = ranking.metric
    margin, evidence = _noise(finalists, ranking)
    close = [gap for gap in gaps if gap <= margin]
    if len(close) < _RIVALS:
        return
    facts = f"are within {close[-1]:.2g} of each other in `{metric}`, while {evidence}"
    if close[-1] == 0:
        facts = f"have the same `{metric}`"
    message = (
        f"The {len(close)} best trials {facts}, so pass `confirm={len(close)}` to see whether "
        "the winner is better or lucky."
    )
    yield Proposal(Finding("noise", None, message))


def _noise(finalists: Sequence[TrialRecord], ranking: Ranking) -> tuple[float, str]:
    """The gap that luck can make, and the evidence. A single evaluation shows only part of it."""
    spread = statistics.median(trial.spread.get(ranking.metric, 0.0) for trial in finalists)
    if spread > 0:
        error_of_a_mean = spread / math.sqrt(len(finalists[0].evaluations) or 1)
        return error_of_a_mean, f"it varies by ±{spread:.2g} among one trial's folds and repeats"
    curves = [c for t in finalists if (c := Curve(t, ranking.metric, ranking.sign)).is_usable]
    if len(curves) < 2:
        return 0.0, ""
    # Gaps between curves are free of the trend that they share.
    late = max(2, min(len(curve.values) for curve in curves) // 4)
    gaps = [curve.values[-late:] - curves[0].values[-late:] for curve in curves[1:]]
    swing = float(np.median(np.std(gaps, axis=1, ddof=1)))
    # An accuracy moves in steps of one row, so that many epochs share a value.
    values = np.concatenate([curve.values for curve in curves])
    distinct = np.unique(values.round(6))
    step = np.diff(distinct).min() if 1 < len(distinct) < len(values) / 2 else 0.0
    if step > 1.5 * swing:
        return float(1.01 * step), "it cannot move by less than that"
    return 1.5 * swing, f"their gaps swing by ±{swing:.2g} over the last epochs"
