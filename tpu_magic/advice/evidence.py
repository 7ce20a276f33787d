"""What all findings share: the trials as they weigh them, their form, and their words."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from tpu_magic.search.space import Dimension
from tpu_magic.storage import Ranking, TrialRecord

# A training loss that has grown this much has diverged, although it is still finite.
_GROWTH = 10
# A score has exploded at so many times the next better one, or the best trials' first ones.
_LEAP, _FAR = 100, 1000


class Proposal(NamedTuple):
    """A finding, with its parameter's values for the next scan if they change."""

    kind: str
    parameter: str | None
    message: str
    dimension: Dimension | None = None


@dataclass(frozen=True)
class Evidence:
    """The trials of a scan, or of the one dict of its `params` whose dimensions are `space`."""

    trials: Sequence[TrialRecord]
    ranking: Ranking
    winner: TrialRecord  # The whole scan's.
    ceiling: float  # The badness from which a score has exploded.
    space: Mapping[str, Dimension] = field(default_factory=dict)

    @cached_property
    def ranked(self) -> list[TrialRecord]:
        """The trials that have a score and did not break, best first."""
        sound = (t for t in self.trials if self.ranking.is_evidence(t) and not self.is_broken(t))
        return self.ranking.order(sound)

    @cached_property
    def completed(self) -> list[TrialRecord]:
        return [trial for trial in self.ranked if trial.status == "completed"]

    @property
    def best(self) -> TrialRecord:
        return self.ranked[0]

    @property
    def leaders(self) -> list[TrialRecord]:
        """The best fifth, from 3 to 10 trials, as far as they can win."""
        return self.ranking.contenders(self.completed[: min(10, max(3, len(self.completed) // 5))])

    def badness(self, trial: TrialRecord) -> float:
        """The score with the sign that makes lower better, also of a trial that was pruned."""
        return self.ranking.sign * trial.metrics.get(self.ranking.metric, math.nan)

    def is_broken(self, trial: TrialRecord) -> bool:
        """Whether it failed or diverged, also to a loss that is finite."""
        loss = trial.history.get("loss") or [0.0]
        has_exploded = 0 < _GROWTH * loss[0] < loss[-1] or self.badness(trial) >= self.ceiling
        return trial.status in ("failed", "diverged") or (has_exploded and trial is not self.winner)


def ceiling_of(trials: Sequence[TrialRecord], ranking: Ranking) -> float:
    """A loss can explode within its first epoch, and then never grow."""

    def badness(trial: TrialRecord) -> float:
        return ranking.sign * trial.metrics[ranking.metric]

    scored = sorted(filter(ranking.is_evidence, trials), key=badness)
    leading = max(3, len(scored) // 5)
    # A trial that merely learnt nothing ends about where the best ones began.
    curves = [trial.history.get(ranking.metric, []) for trial in scored[:leading]]
    start = statistics.median([abs(curve[0]) for curve in curves if len(curve) > 1] or [0])
    for better, worse in pairwise(map(badness, scored[leading - 1 :])):
        if worse > _LEAP * max(abs(better), start) > 0 or worse > _FAR * start > 0:
            return worse
    return math.inf


def of_the_best(count: int, total: int) -> str:
    """Such as "4 of the 5 best trials"."""
    if total == 1:
        return "the best trial"
    return f"{'each' if count == total else count} of the {total} best trials"


def amount(number: float) -> str:
    """A measurement to two digits, as people write it: 0.034, 210, 2,000,000."""
    return f"{float(f'{number:.2g}'):,.15g}"
