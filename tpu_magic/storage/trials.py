"""A finished trial, as the sum of its stored evaluations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tpu_magic.storage.records import EvaluationRecord, Result, TrialEnd, TrialStart


@dataclass(frozen=True, kw_only=True)
class TrialRecord(Result):
    """A row of the result: one point of the parameters, and what its evaluations gave.

    The journal holds only its parts. With `cv=2`, those are a `TrialStart`, two `EvaluationRecord`s
    and a `TrialEnd`, and `metrics` are the means over the two.
    """

    number: int
    params: dict[str, Any]
    keys: dict[str, str] = field(default_factory=dict)
    evaluations: list[EvaluationRecord] = field(default_factory=list)
    is_mean: bool = False
    spread: dict[str, float] = field(default_factory=dict)  # Each metric's standard deviation.
    ended: str | None = None


def sum_up(started: TrialStart, counted: list[EvaluationRecord], finished: TrialEnd) -> TrialRecord:
    last = counted[-1]
    trial = TrialRecord(
        **vars(started),
        **last.result_fields(),
        evaluations=counted,
        is_mean=finished.is_mean,
        ended=finished.ended,
    )
    if not finished.is_mean:
        return trial
    if finished.is_pruned:
        trial = replace(trial, status="pruned", pruned_by="pruner")
    # A mean without the evaluation that went wrong would flatter the trial.
    scored = [] if last.status in ("failed", "diverged") else counted
    names = dict.fromkeys(name for each in scored for name in each.metrics)
    columns = {name: [each.metrics.get(name, np.nan) for each in scored] for name in names}
    with np.errstate(invalid="ignore", over="ignore"):
        return replace(
            trial,
            metrics={name: float(np.mean(values)) for name, values in columns.items()},
            spread={n: float(np.std(v, ddof=1)) for n, v in columns.items() if len(v) > 1},
            history=_mean_history(scored or [last]),
            logged_epochs=_longest_logged(scored or [last]),
            epochs=round(np.mean([each.epochs for each in counted])),
            duration=sum(each.duration for each in counted),
            compile_seconds=sum(each.compile_seconds for each in counted),
            train_seconds=sum(each.train_seconds for each in counted),
            ordinary_reason=next(filter(None, (e.ordinary_reason for e in counted)), None),
            notices=list(dict.fromkeys(text for each in counted for text in each.notices)),
            weight_count=max(filter(None, (e.weight_count for e in counted)), default=None),
            unread=[name for name in last.unread if all(name in e.unread for e in counted)],
            curves=[],
            calls=[],
            reported=[],
        )


def _mean_history(results: Sequence[Result]) -> dict[str, list[float]]:
    """One that stopped early keeps its last value, or the mean would jump where it ends."""
    history = {}
    for name in dict.fromkeys(name for each in results for name in each.history):
        curves = [curve for each in results if (curve := each.history.get(name))]
        longest = max(map(len, curves), default=0)
        padded = [curve + curve[-1:] * (longest - len(curve)) for curve in curves]
        history[name] = np.mean(padded, axis=0).tolist() if curves else []
    return history


def _longest_logged(results: Sequence[Result]) -> dict[str, list[int]]:
    """A mean history is as long as the longest."""
    pairs = [pair for each in results for pair in each.logged_epochs.items()]
    return dict(sorted(pairs, key=lambda pair: len(pair[1])))


def never_read(trials: Iterable[TrialRecord]) -> set[str]:
    """A trial that did not complete may have ended before it got to one, so it cannot show that."""
    scored = [trial for trial in trials if trial.status in ("completed", "pruned")]
    read = {name for trial in scored for name in trial.params if name not in trial.unread}
    return {name for trial in scored if trial.status == "completed" for name in trial.unread} - read
