"""What the finalists' fresh scores say: an interval for each, and which are tied with the best.

The best is picked after its scores are seen, so both the intervals and the paired t-tests have
Bonferroni's correction: over the finalists, and over all pairs of them.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tpu_magic.common.words import listed
from tpu_magic.storage import Confirmation

_RISK = 0.05


def compare(metric: str, direction: str, scores: Mapping[int, Sequence[float]]) -> Confirmation:
    """`scores` has each finalist's by its number, on the same splits. NaN marks a failure."""
    from scipy import stats

    sign = 1 if direction == "min" else -1
    sound = [number for number in scores if np.isfinite(scores[number]).all()]
    sound.sort(key=lambda number: sign * np.mean(scores[number]))
    pairs = max(1, math.comb(len(sound), 2))
    mean, margin, tied = [], [], []
    for number in sound:
        own, best = np.asarray(scores[number]), np.asarray(scores[sound[0]])
        reach = stats.t.ppf(1 - _RISK / len(sound) / 2, len(own) - 1)
        mean.append(float(own.mean()))
        margin.append(float(reach * own.std(ddof=1) / math.sqrt(len(own))))
        if np.allclose(own - best, own[0] - best[0], rtol=1e-9, atol=0):  # The test needs spread.
            tied.append(bool(own[0] == best[0]))
        else:
            tied.append(bool(stats.ttest_rel(own, best).pvalue >= _RISK / pairs))
    unsound = [number for number in scores if number not in sound]
    blanks = [math.nan] * len(unsound)
    return Confirmation(
        metric=metric,
        numbers=sound + unsound,
        mean=mean + blanks,
        low=np.subtract(mean, margin).tolist() + blanks,
        high=np.add(mean, margin).tolist() + blanks,
        evaluations=[len(scores[number]) for number in sound + unsound],
        tied=tied + [False] * len(unsound),
    )


def summary_of(confirmation: Confirmation, rows: Mapping[int, int]) -> str:
    """One sentence. `rows` has each trial's row in the result, by its number in the journal."""
    ranking = confirmation.ranking
    if not ranking:
        return "Every finalist failed or diverged when it ran again, so no winner is confirmed."
    mean, low, high = _told_apart(confirmation.mean[0], confirmation.low[0], confirmation.high[0])
    clauses = [f"Trial {rows[ranking[0]]} wins with {mean} ({low} to {high})"]
    others = zip(ranking[1:], confirmation.tied[1:], strict=False)
    if tied := sorted(rows[number] for number, is_tied in others if is_tied):
        verb = "is" if len(tied) == 1 else "are"
        clauses.append(f"{_trials(tied)} {verb} as good, as far as this data can tell")
    elif ranking[1:]:
        clauses[0] += f", steadily ahead of {_trials(sorted(rows[n] for n in ranking[1:]))}"
    if failed := sorted(rows[number] for number in confirmation.numbers[len(ranking) :]):
        clauses.append(f"{_trials(failed)} failed or diverged when run again")
    return "; ".join(clauses) + "."


def _trials(rows: Sequence[int]) -> str:
    return f"{'trial' if len(rows) == 1 else 'trials'} {listed([str(row) for row in rows])}"


def _told_apart(mean: float, low: float, high: float) -> list[str]:
    """With the decimals that give the interval's width two digits."""
    if high == low:
        return [f"{mean:.4g}"] * 3
    decimals = min(12, max(0, 1 - math.floor(math.log10(high - low))))
    return [f"{value:.{decimals}f}" for value in (mean, low, high)]
