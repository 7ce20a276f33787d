"""A trial as the sum of its evaluations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tpu_magic.search.plan import Pending, Place
from tpu_magic.storage import EvaluationRecord, Result, TrialRecord


class Trial:
    """Its evaluations may end in any order, but count in their own, so that speed changes nothing.

    It ends at the first one that did not complete, or after which the pruner says so.
    """

    def __init__(self, pending: Pending, row: int, places: Sequence[Place]) -> None:
        self.number, self.point, self.row = pending.number, pending.point, row
        self.results = dict(pending.evaluations)
        self.in_flight: set[Place] = set()
        self.has_run = False
        self.exception: BaseException | None = None  # Of the first evaluation that failed.
        self._places = places
        self._counted: list[EvaluationRecord] = []
        self._is_pruned = False

    @property
    def is_decided(self) -> bool:
        has_ended_early = self._is_pruned or any(
            e.status != "completed" for e in self._counted[-1:]
        )
        return has_ended_early or len(self._counted) == len(self._places)

    def next_place(self, *, first_alone: bool) -> Place | None:
        """`first_alone` holds the others back until the first has been judged."""
        if self.is_decided or (first_alone and self.in_flight and not self._counted):
            return None
        waiting = (p for p in self._places if p not in self.results and p not in self.in_flight)
        return next(waiting, None)

    def count(self, should_prune: Callable[[Sequence[Result]], bool]) -> None:
        """Take in the evaluations whose turn it is."""
        while not self.is_decided and self._places[len(self._counted)] in self.results:
            self._counted.append(self.results[self._places[len(self._counted)]])
            if self._counted[-1].status == "completed":
                is_hopeless = should_prune(self._counted)
                self._is_pruned = is_hopeless and len(self._counted) < len(self._places)

    def record(self) -> TrialRecord:
        counted, last = self._counted, self._counted[-1]
        record = TrialRecord(
            number=self.number,
            params=self.point.params,
            keys=self.point.keys,
            **last.result_fields(),
        )
        if len(self._places) == 1:
            return replace(record, model=last.model)
        # A mean without the evaluation that went wrong would flatter the trial.
        scored = [] if last.status in ("failed", "diverged") else counted
        names = dict.fromkeys(name for each in scored for name in each.metrics)
        columns = {name: [each.metrics.get(name, np.nan) for each in scored] for name in names}
        with np.errstate(invalid="ignore", over="ignore"):
            return replace(
                record,
                status="pruned" if self._is_pruned else last.status,
                metrics={name: float(np.mean(values)) for name, values in columns.items()},
                spread={n: float(np.std(v, ddof=1)) for n, v in columns.items() if len(v) > 1},
                history=_mean_history(scored or [last]),
                epochs=round(np.mean([each.epochs for each in counted])),
                duration=sum(each.duration for each in counted),
                compile_seconds=sum(each.compile_seconds for each in counted),
                train_seconds=sum(each.train_seconds for each in counted),
                ordinary_reason=next(filter(None, (e.ordinary_reason for e in counted)), None),
                notices=list(dict.fromkeys(text for each in counted for text in each.notices)),
                curves=[],
                reported=[],
                evaluations=[[each.fold, each.repeat] for each in counted],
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
