"""Findings from the best trials' curves: they ended too early or too late, or in a close race."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tpu_magic.advice.evidence import Evidence, Proposal, amount, of_the_best
from tpu_magic.explorer import Finding
from tpu_magic.search.space import Dimension
from tpu_magic.storage import TrialRecord

_FEWEST_EPOCHS = 3
_MOST_CURVES = 5
_EPOCHS = re.compile(r"((n|nb|num|max|train)_?)?epochs?", re.IGNORECASE)
_CLEAR = 3.5  # In standard errors, over all the curves.
_RIVALS = 3


class _Change(NamedTuple):
    """How far a curve moved, and the standard error of that."""

    size: float
    error: float


class _MetricCurve:
    """One trial's metric over its epochs, with the sign that makes lower better."""

    def __init__(self, trial: TrialRecord, metric: str, sign: int) -> None:
        self.trial, self._sign, self._metric = trial, sign, metric
        self.values = sign * np.array(trial.history[metric], float)
        # With `validation_freq`, there are fewer values than epochs.
        self.epochs = max(len(self.values), len(trial.history.get("loss", [])), trial.epochs)
        # The means over each stretch of so many epochs.
        self._width = max(1, len(self.values) // 8)
        self._means = np.convolve(self.values, np.full(self._width, 1 / self._width), "valid")
        # The standard deviation from epoch to epoch in the second half. Second differences take
        # out the trend, and have 6 times the variance.
        bends = np.diff(self.values[len(self.values) // 2 :], 2)
        self._jitter = float(bends.std(ddof=1) / math.sqrt(6)) if len(bends) > 1 else 0.0

    def least_change(self) -> float:
        """What is worth a word, both beside the progress so far and the way left to perfection."""
        best = self.values.min()
        progress = self.values[0] - best
        is_fraction = self._sign < 0 and -1 <= best <= 0
        room = 1 + best if is_fraction else abs(best)
        return float(max(0.04 * min(room, progress), 0.005 * max(room, progress), 1e-12))

    def late_gain(self) -> _Change:
        """The gain over the last quarter of the epochs, by a line through the last third."""
        count = max(_FEWEST_EPOCHS, len(self.values) // 3)
        epochs = np.arange(count) - (count - 1) / 2
        slope = epochs @ self.values[-count:] / (epochs @ epochs)
        quarter = len(self.values) / 4
        return _Change(-slope * quarter, self._jitter / math.sqrt(epochs @ epochs) * quarter)

    def late_loss(self) -> _Change:
        """The loss from the best stretch of epochs to the last. 0 if the best weights were kept."""
        kept, best = self._sign * self.trial.metrics.get(self._metric, math.inf), self._means.min()
        loss = 0.0 if kept <= best + 1e-6 * abs(kept) else self._means[-1] - best
        error = self._jitter * math.sqrt(2 / self._width)
        # The best of several stretches is low by luck alone, by about one standard error.
        return _Change(float(loss) - error, error)

    def best_epoch(self) -> int:
        place = int(self._means.argmin()) + self._width // 2
        logged = self.trial.logged_epochs.get(self._metric, [])[place:]
        return logged[0] if logged else (place + 1) * (self.epochs // len(self.values))


def _curves_of(trials: Sequence[TrialRecord], metric: str, sign: int) -> list[_MetricCurve]:
    long = (trial for trial in trials if len(trial.history.get(metric, [])) >= _FEWEST_EPOCHS)
    return [_MetricCurve(t, metric, sign) for t in long if np.isfinite(t.history[metric]).all()]


def learning_curves(evidence: Evidence) -> Iterator[Proposal]:
    leaders = evidence.leaders[:_MOST_CURVES]
    metric, sign = evidence.ranking.metric, evidence.ranking.sign
    if len(leaders[0].history.get(metric, [])) < 2:  # The function's own score has no curve.
        metric, sign = "val_loss", 1
    curves = _curves_of(leaders, metric, sign)
    name = next((n for n, d in evidence.space.items() if _EPOCHS.fullmatch(n) and d.numbers), None)
    if worse := _most(curves, [curve.late_loss() for curve in curves], len(leaders)):
        turn = statistics.median_high(curve.best_epoch() for curve in worse)
        loss = statistics.median(curve.values[-1] - curve.values.min() for curve in worse)
        message = (
            f"In {of_the_best(len(worse), len(leaders))}, `{metric}` was best near epoch {turn} "
            f"and ended about {amount(loss)} worse, so pass `keep='best'`, stop earlier or "
            "regularise more."
        )
        # After several fits of one model, the parameter counts only a part of its epochs.
        counts_all = name and all(curve.epochs <= curve.trial.params[name] for curve in worse)
        if metric.startswith("val_"):
            yield Proposal("overfit", name, message, Dimension([turn]) if counts_all else None)
    elif rising := _most(curves, [curve.late_gain() for curve in curves], len(leaders)):
        gain = statistics.median(curve.late_gain().size for curve in rising)
        message = (
            f"In {of_the_best(len(rising), len(leaders))}, `{metric}` still improved by about "
            f"{amount(gain)} over the last quarter of the epochs, so train for longer."
        )
        longer = Dimension([2 * max(c.trial.params[name] for c in rising)]) if name else None
        yield Proposal("undertrained", name, message, longer)


def _most(
    curves: Sequence[_MetricCurve], changes: Sequence[_Change], leaders: int
) -> list[_MetricCurve]:
    """The curves that changed, if they are most of the leaders and it cannot be their jitter."""
    pairs = zip(curves, changes, strict=True)
    changed = [curve for curve, change in pairs if change.size > curve.least_change()]
    error = math.hypot(*(change.error for change in changes))
    is_clear = sum(change.size for change in changes) > _CLEAR * error
    return changed if is_clear and len(changed) > leaders / 2 else []


def close_race(evidence: Evidence) -> list[Finding]:
    ranking, metric = evidence.ranking, evidence.ranking.metric
    finalists = ranking.contenders(evidence.completed[:_MOST_CURVES])
    if ranking.confirmation is not None or len(finalists) < _RIVALS:
        return []
    # The gap that luck can make. A single evaluation shows only a part of it, in its curve.
    margin, reason = 0.0, ""
    curves = _curves_of(finalists, metric, ranking.sign)
    if (spread := statistics.median(trial.spread.get(metric, 0.0) for trial in finalists)) > 0:
        margin = spread / math.sqrt(len(finalists[0].evaluations) or 1)
        reason = f", while it varies by ±{amount(spread)} among one trial's folds and repeats"
    elif len(curves) > 1:
        # Gaps between curves are free of the trend that they share.
        late = max(2, min(len(curve.values) for curve in curves) // 4)
        apart = [curve.values[-late:] - curves[0].values[-late:] for curve in curves[1:]]
        swing = float(np.median(np.std(apart, axis=1, ddof=1)))
        margin = 1.5 * swing
        reason = f", while their gaps swing by ±{amount(swing)} over the last epochs"
    gaps = [ranking.badness(trial) - ranking.badness(finalists[0]) for trial in finalists]
    close = [gap for gap in gaps if gap <= margin]
    if len(close) < _RIVALS:
        return []
    facts = f"are within {amount(close[-1])} of each other in `{metric}`{reason}"
    if close[-1] == 0:
        facts = f"have the same `{metric}`"
    message = (
        f"The {len(close)} best trials {facts}, so pass `confirm={len(close)}` to see whether "
        "the winner is better or lucky."
    )
    return [Finding("noise", None, message)]
