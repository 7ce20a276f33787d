"""A scan's trials from best to worst."""

import math
from collections.abc import Sequence

import numpy as np

from tpu_magic.storage import TrialRecord

# A training loss that has grown this much has diverged, although it is still finite.
_EXPLOSION = 10
_EARLY_TRIALS = 10  # A search draws these before it has learnt anything.


class Ranking:
    """Pruned trials rank below completed ones, and the earlier they were pruned, the lower."""

    def __init__(self, trials: Sequence[TrialRecord], metric: str, direction: str) -> None:
        self.trials = trials
        self.metric = metric
        self.direction = direction
        self.sign = 1 if direction == "min" else -1
        scored = [t for t in trials if math.isfinite(self.badness(t)) and not is_broken(t)]
        self.ranked = sorted(scored, key=self._order)
        self.completed = [trial for trial in self.ranked if trial.status == "completed"]
        # The best fifth, from 3 to 10 trials.
        self.leaders = self.completed[: min(10, max(3, len(self.completed) // 5))]

    def of(self, trials: Sequence[TrialRecord]) -> "Ranking":
        return Ranking(trials, self.metric, self.direction)

    def badness(self, trial: TrialRecord) -> float:
        """The score, with the sign that makes lower better."""
        return self.sign * trial.metrics.get(self.metric, math.nan)

    def percentiles(self) -> np.ndarray:
        """Each ranked trial's place from 0, the best, to 1. Equal trials share their mean place."""
        orders = np.array([self._order(trial) for trial in self.ranked])
        _, group, sizes = np.unique(orders, axis=0, return_inverse=True, return_counts=True)
        return (np.cumsum(sizes) - sizes / 2)[group.ravel()] / len(orders)

    def shortfalls(self) -> np.ndarray:
        """Each completed trial's gap to the best: 0.5 for a typical early trial, at most 1."""
        gaps = np.array([self.badness(trial) for trial in self.completed])
        gaps -= gaps[0]
        earliest = np.argsort([trial.number for trial in self.completed])[:_EARLY_TRIALS]
        return gaps / (gaps + np.median(gaps[earliest]) + 1e-300)

    def _order(self, trial: TrialRecord) -> tuple[float, float]:
        return (-math.inf if trial.status == "completed" else -trial.epochs), self.badness(trial)


def is_broken(trial: TrialRecord) -> bool:
    if trial.status in ("failed", "diverged"):
        return True
    loss = trial.history.get("loss") or [0.0]
    return 0 < _EXPLOSION * loss[0] < loss[-1]
