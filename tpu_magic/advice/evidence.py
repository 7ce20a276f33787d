"""The trials as the advice weighs them: which lead, which broke, and how far apart they are."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from tpu_magic.search.dimensions import Dimension
from tpu_magic.storage import Ranking, TrialRecord

# A training loss that has grown this much has diverged, although it is still finite.
_GROWTH = 10
# A score has exploded at so many times the next better one, or the best trials' first ones.
_LEAP, _FAR = 100, 1000
_EARLY_TRIALS = 10  # A search draws these before it has learnt anything.


@dataclass(frozen=True)
class Evidence:
    """The trials of a scan, or of the one dict of its `params` whose dimensions are `space`."""

    trials: Sequence[TrialRecord]
    ranking: Ranking
    winner: TrialRecord  # The whole scan's.
    ceiling: float  # The badness from which a score has exploded.
    space: Mapping[str, Dimension] = field(default_factory=dict)

    @classmethod
    def of(cls, trials: Sequence[TrialRecord], ranking: Ranking) -> "Evidence":
        """One of the trials must be able to win."""
        return cls(trials, ranking, ranking.contenders(trials)[0], _ceiling(trials, ranking))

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
        return trial.status == "failed" or self.has_diverged(trial) or self.has_exploded(trial)

    def has_diverged(self, trial: TrialRecord) -> bool:
        loss = trial.history.get("loss") or [0.0]
        has_grown = 0 < _GROWTH * loss[0] < loss[-1] and trial is not self.winner
        return trial.status == "diverged" or has_grown

    def has_exploded(self, trial: TrialRecord) -> bool:
        return self.badness(trial) >= self.ceiling and trial is not self.winner

    def shortfalls(self) -> np.ndarray:
        """Each completed trial's gap to the best: 0.5 for a typical early trial, at most 1."""
        gaps = np.array([self.badness(trial) for trial in self.completed])
        gaps -= gaps.min()
        earliest = np.argsort([trial.number for trial in self.completed])[:_EARLY_TRIALS]
        return gaps / (gaps + np.median(gaps[earliest]) + 1e-300)


def _ceiling(trials: Sequence[TrialRecord], ranking: Ranking) -> float:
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
