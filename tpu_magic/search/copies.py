"""Noticing that other seeds gave the same result. Copies of one run are no evidence."""

import math
from collections.abc import Iterable, Sequence

from tpu_magic.storage import EvaluationRecord, Result

SAME_RESULT = (
    "The model function gives the same result with every seed, as when it calls "
    "`set_random_seed` or seeds its layers, and copies of one run are no evidence. Remove its "
    "own seeds: the scan seeds each call."
)
# An accuracy often comes twice by chance. So many runs and distinct numbers together do not.
_ENOUGH = 5
# A call of another width may round otherwise. In bfloat16 that grows as large as a seed's effect,
# so only runs of one width agree, and any two of the runs count.
_ROUNDING = 1e-5


def are_copies(pairs: Iterable[tuple[Result, Result]]) -> bool:
    """Each pair ran with the same parameters on the same rows, and with two seeds."""
    runs, distinct = 0, set()
    for one, other in pairs:
        own, theirs = _numbers(one), _numbers(other)
        if len(own) != len(theirs) or not all(map(_is_close, own, theirs)):
            return False
        runs += 1
        distinct.update(own)
    return runs + len(distinct) >= _ENOUGH


def repeats_are_copies(evaluations: Sequence[EvaluationRecord]) -> bool:
    """Whether a trial's latest repeat is whole, and equals an earlier one."""
    folds = sum(each.repeat == 0 for each in evaluations)
    if len(evaluations) % folds:
        return False
    return any(
        are_copies(zip(evaluations[start : start + folds], evaluations[-folds:], strict=True))
        for start in range(0, len(evaluations) - folds, folds)
    )


def _numbers(result: Result) -> list[float]:
    curves = [series for history in (result.history, *result.curves) for series in history.values()]
    numbers = [*result.metrics.values(), *(value for series in curves for value in series)]
    return list(filter(math.isfinite, numbers))


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING)
