"""Findings from the learning curves of the best trials: they ended too early, or too late."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_magic.advice.axes import Axis, Categories
from tpu_magic.advice.findings import Finding, Proposal, of_the_best
from tpu_magic.advice.ranking import Ranking
from tpu_magic.storage import TrialRecord

_FEWEST_EPOCHS = 3
_MOST_CURVES = 5
_EPOCHS = re.compile(r"((n|nb|num|max|train)_?)?epochs?", re.IGNORECASE)
_CLEAR = 3.5  # In standard errors, over all the curves.


@dataclass(frozen=True)
class _Change:
    """How far a curve moved, and the standard error of that."""

    size: float
    error: float


class Curve:
    """One trial's metric over its epochs, with the sign that makes lower better."""

    def __init__(self, trial: TrialRecord, metric: str, sign: int) -> None:
        self.trial = trial
        self.values = sign * np.array(trial.history.get(metric, []), float)
        self.is_usable = len(self.values) >= _FEWEST_EPOCHS and np.isfinite(self.values).all()
        self._sign, self._metric = sign, metric

    def jitter(self) -> float:
        """The standard deviation from epoch to epoch in the second half, apart from the trend."""
        tail = self.values[len(self.values) // 2 :]
        if len(tail) < 4:
            return 0.0
        # Second differences take out the trend, and have 6 times the variance.
        return float(np.diff(tail, 2).std(ddof=1) / math.sqrt(6))

    def least_change(self) -> float:
        """What is worth a word, both beside the progress so far and the way left to perfection."""
        best = self.values.min()
        progress = self.values[0] - best
        is_fraction = self._sign < 0 and -1 <= best <= 0
        room = 1 + best if is_fraction else abs(best)
        return float(max(0.04 * min(room, progress), 0.005 * max(room, progress), 1e-12))

    def late_gain(self) -> _Change:
        """Over the last quarter of the epochs, by a straight line through the last third."""
        count = max(_FEWEST_EPOCHS, len(self.values) // 3)
        epochs = np.arange(count) - (count - 1) / 2
        slope = epochs @ self.values[-count:] / (epochs @ epochs)
        quarter = len(self.values) / 4
        return _Change(-slope * quarter, self.jitter() / math.sqrt(epochs @ epochs) * quarter)

    def late_loss(self) -> _Change:
        """From the best stretch of epochs to the last one. 0 if the best weights were kept."""
        means, width = self._stretches()
        kept = self._sign * self.trial.metrics.get(self._metric, math.inf)
        loss = 0.0 if kept <= means.min() + 1e-6 * abs(kept) else means[-1] - means.min()
        error = self.jitter() * math.sqrt(2 / width)
        # The best of several stretches is low by luck alone, by about one standard error.
        return _Change(float(loss) - error, error)

    def best_epoch(self) -> int:
        means, width = self._stretches()
        return int(means.argmin()) + width // 2 + 1

    def _stretches(self) -> tuple[np.ndarray, int]:
        width = max(1, len(self.values) // 8)
        return np.convolve(self.values, np.full(width, 1 / width), "valid"), width


def learning_curves(ranking: Ranking, axes: Mapping[str, Axis]) -> Iterator[Proposal]:
    leaders = ranking.leaders[:_MOST_CURVES]
    metric, sign = ranking.metric, ranking.sign
    if len(leaders[0].history.get(metric, [])) < 2:  # The function's own score has no curve.
        metric, sign = "val_loss", 1
    curves = [curve for t in leaders if (curve := Curve(t, metric, sign)).is_usable]
    epochs = next(
        (
            n
            for n, axis in axes.items()
            if _EPOCHS.fullmatch(n) and not isinstance(axis, Categories)
        ),
        None,
    )

    if worse := _most(curves, [curve.late_loss() for curve in curves], len(leaders)):
        turn = statistics.median_high(curve.best_epoch() for curve in worse)
        loss = statistics.median(curve.values[-1] - curve.values.min() for curve in worse)
        message = (
            f"In {of_the_best(len(worse), len(leaders))}, `{metric}` was best near epoch {turn} "
            f"and ended about {loss:.2g} worse, so pass `keep='best'`, stop earlier or regularise "
            "more."
        )
        if metric.startswith("val_"):
            yield Proposal(Finding("overfit", epochs, message), {epochs: [turn]} if epochs else {})
    elif rising := _most(curves, [curve.late_gain() for curve in curves], len(leaders)):
        gain = statistics.median(curve.late_gain().size for curve in rising)
        message = (
            f"In {of_the_best(len(rising), len(leaders))}, `{metric}` still improved by about "
            f"{gain:.2g} over the last quarter of the epochs, so train for longer."
        )
        changes = {epochs: [2 * max(c.trial.params[epochs] for c in rising)]} if epochs else {}
        yield Proposal(Finding("undertrained", epochs, message), changes)


def _most(curves: Sequence[Curve], changes: Sequence[_Change], leaders: int) -> list[Curve]:
    """The curves that changed, if they are most of the leaders and it cannot be their jitter."""
    pairs = zip(curves, changes, strict=True)
    changed = [curve for curve, change in pairs if change.size > curve.least_change()]
    error = math.hypot(*(change.error for change in changes))
    is_clear = sum(change.size for change in changes) > _CLEAR * error
    return changed if is_clear and len(changed) > leaders / 2 else []
