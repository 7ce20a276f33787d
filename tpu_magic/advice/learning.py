"""Findings from the best trials' curves: they ended too early or too late, or in a close race."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_magic.advice.evidence import Evidence
from tpu_magic.advice.proposals import Proposal, amount, of_the_best
from tpu_magic.explorer import Finding
from tpu_magic.search.dimensions import Dimension
from tpu_magic.storage import Ranking, TrialRecord

_FEWEST_EPOCHS = 3
_MOST_CURVES = 5
_EPOCHS = re.compile(r"((n|nb|num|max|train)_?)?epochs?", re.IGNORECASE)
_CLEAR = 3.5  # In standard errors, over all the curves.
_RIVALS = 3


@dataclass(frozen=True)
class _Change:
    """How far a curve moved, and the standard error of that."""

    size: float
    error: float


class _MetricCurve:
    """One trial's metric over its epochs, with the sign that makes lower better."""

    def __init__(self, trial: TrialRecord, metric: str, sign: int) -> None:
        self.trial = trial
        self.values = sign * np.array(trial.history.get(metric, []), float)
        self.is_usable = len(self.values) >= _FEWEST_EPOCHS and np.isfinite(self.values).all()
        # With `validation_freq`, there are fewer values than epochs.
        self.epochs = max(len(self.values), len(trial.history.get("loss", [])), trial.epochs)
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
        """The gain over the last quarter of the epochs, by a line through the last third."""
        count = max(_FEWEST_EPOCHS, len(self.values) // 3)
        epochs = np.arange(count) - (count - 1) / 2
        slope = epochs @ self.values[-count:] / (epochs @ epochs)
        quarter = len(self.values) / 4
        return _Change(-slope * quarter, self.jitter() / math.sqrt(epochs @ epochs) * quarter)

    def late_loss(self) -> _Change:
        """The loss from the best stretch of epochs to the last. 0 if the best weights were kept."""
        means, width = self._stretches()
        kept = self._sign * self.trial.metrics.get(self._metric, math.inf)
        loss = 0.0 if kept <= means.min() + 1e-6 * abs(kept) else means[-1] - means.min()
        error = self.jitter() * math.sqrt(2 / width)
        # The best of several stretches is low by luck alone, by about one standard error.
        return _Change(float(loss) - error, error)

    def best_epoch(self) -> int:
        means, width = self._stretches()
        place = int(means.argmin()) + width // 2
        logged = self.trial.logged_epochs.get(self._metric, [])[place:]
        return logged[0] if logged else (place + 1) * (self.epochs // len(self.values))

    def _stretches(self) -> tuple[np.ndarray, int]:
        width = max(1, len(self.values) // 8)
        return np.convolve(self.values, np.full(width, 1 / width), "valid"), width


def learning_curves(evidence: Evidence) -> Iterator[Proposal]:
    leaders = evidence.leaders[:_MOST_CURVES]
    metric, sign = evidence.ranking.metric, evidence.ranking.sign
    if len(leaders[0].history.get(metric, [])) < 2:  # The function's own score has no curve.
        metric, sign = "val_loss", 1
    curves = [curve for t in leaders if (curve := _MetricCurve(t, metric, sign)).is_usable]
    name = next((n for n, d in evidence.space.items() if _EPOCHS.fullmatch(n) and d.numbers), None)

    def proposal(kind: str, message: str, epochs: int | None) -> Proposal:
        change = (lambda _: Dimension([epochs])) if name and epochs else None
        return Proposal(Finding(kind, name, message), change)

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
            yield proposal("overfit", message, turn if counts_all else None)
    elif rising := _most(curves, [curve.late_gain() for curve in curves], len(leaders)):
        gain = statistics.median(curve.late_gain().size for curve in rising)
        message = (
            f"In {of_the_best(len(rising), len(leaders))}, `{metric}` still improved by about "
            f"{amount(gain)} over the last quarter of the epochs, so train for longer."
        )
        longer = 2 * max(curve.trial.params[name] for curve in rising) if name else None
        yield proposal("undertrained", message, longer)


def _most(
    curves: Sequence[_MetricCurve], changes: Sequence[_Change], leaders: int
) -> list[_MetricCurve]:
    """The curves that changed, if they are most of the leaders and it cannot be their jitter."""
    pairs = zip(curves, changes, strict=True)
    changed = [curve for curve, change in pairs if change.size > curve.least_change()]
    error = math.hypot(*(change.error for change in changes))
    is_clear = sum(change.size for change in changes) > _CLEAR * error
    return changed if is_clear and len(changed) > leaders / 2 else []


def close_race(evidence: Evidence) -> Iterator[Finding]:
    ranking = evidence.ranking
    finalists = ranking.contenders(evidence.completed[:_MOST_CURVES])
    if len(finalists) < _RIVALS:
        return
    gaps = [ranking.badness(trial) - ranking.badness(finalists[0]) for trial in finalists]
    metric = ranking.metric
    margin, reason = _noise(finalists, ranking)
    close = [gap for gap in gaps if gap <= margin]
    if len(close) < _RIVALS:
        return
    facts = f"are within {amount(close[-1])} of each other in `{metric}`, while {reason}"
    if close[-1] == 0:
        facts = f"have the same `{metric}`"
    message = (
        f"The {len(close)} best trials {facts}, so pass `confirm={len(close)}` to see whether "
        "the winner is better or lucky."
    )
    yield Finding("noise", None, message)


def _noise(finalists: Sequence[TrialRecord], ranking: Ranking) -> tuple[float, str]:
    """The gap that luck can make, and the evidence. A single evaluation shows only part of it."""
    spread = statistics.median(trial.spread.get(ranking.metric, 0.0) for trial in finalists)
    if spread > 0:
        error = spread / math.sqrt(len(finalists[0].evaluations) or 1)
        return error, f"it varies by ±{amount(spread)} among one trial's folds and repeats"
    curves = [
        c for t in finalists if (c := _MetricCurve(t, ranking.metric, ranking.sign)).is_usable
    ]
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
    return 1.5 * swing, f"their gaps swing by ±{amount(swing)} over the last epochs"
