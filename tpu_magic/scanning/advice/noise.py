"""The finding that the order of the best trials may be luck."""

import math
import statistics
from collections.abc import Iterator

from tpu_magic.scanning.advice.curves import Curve
from tpu_magic.scanning.advice.findings import Finding, Proposal
from tpu_magic.scanning.advice.ranking import Ranking

_RIVALS = 3
_MOST_FINALISTS = 5


def close_race(ranking: Ranking) -> Iterator[Proposal]:
    finalists = ranking.completed[:_MOST_FINALISTS]
    if len(finalists) < _RIVALS:
        return
    gaps = [ranking.badness(trial) - ranking.badness(finalists[0]) for trial in finalists]
    metric = ranking.metric
    spreads = [trial.spread.get(metric, 0.0) for trial in finalists]
    curves = [Curve(trial, metric, ranking.sign) for trial in finalists]
    spread = statistics.median(spreads)
    if spread > 0:
        margin = spread / math.sqrt(len(finalists[0].evaluations) or 1)  # The error of a mean.
        evidence = f"it varies by ±{spread:.2g} among one trial's folds and repeats"
    else:
        jitter = statistics.median(curve.jitter() if curve.is_usable else 0.0 for curve in curves)
        margin, evidence = 2 * jitter, f"it moves by ±{jitter:.2g} from one epoch to the next"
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
