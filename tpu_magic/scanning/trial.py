"""A trial as the sum of its evaluations."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tpu_magic.search.copies import repeats_are_copies
from tpu_magic.search.plan import Pending, Place
from tpu_magic.storage import EvaluationRecord, Result, TrialRecord


class OpenTrial:
    """Its evaluations may end in any order, but count in their own, so that speed changes nothing.

    It ends at the first one that did not complete, after which the pruner says so, or which shows
    that its repeats are copies.
    """

    def __init__(self, pending: Pending, row: int, places: Sequence[Place]) -> None:
        self.number, self.point, self.row = pending.number, pending.point, row
        self.results = dict(pending.evaluations)
        self.in_flight: set[Place] = set()
        self.opened = time.monotonic()
        self.has_run = self.has_copies = False
        self.exception: BaseException | None = None  # Of the first evaluation that failed.
        self._places = places
        self._counted: list[EvaluationRecord] = []
        self._is_pruned = False

    @property
    def is_decided(self) -> bool:
        has_failed = any(each.status != "completed" for each in self._counted[-1:])
        has_ended_early = has_failed or self._is_pruned or self.has_copies
        return has_ended_early or len(self._counted) == len(self._places)

    def next_place(self, probes: int) -> Place | None:
        """The others are held back until the first `probes` have been judged."""
        if self.is_decided:
            return None
        places = self._places[:probes] if len(self._counted) < probes else self._places
        return next((p for p in places if p not in self.results and p not in self.in_flight), None)

    def count(self, should_prune: Callable[[Sequence[Result]], bool]) -> None:
        """Take in the evaluations whose turn it is."""
        while not self.is_decided and self._places[len(self._counted)] in self.results:
            self._counted.append(self.results[self._places[len(self._counted)]])
            if self._counted[-1].status == "completed":
                is_hopeless = should_prune(self._counted)
                self._is_pruned = is_hopeless and len(self._counted) < len(self._places)
                self.has_copies = repeats_are_copies(self._counted)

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


def _longest_logged(results: Sequence[Result]) -> dict[str, list[int]]:
    """A mean history is as long as the longest."""
    pairs = [pair for each in results for pair in each.logged_epochs.items()]
    return dict(sorted(pairs, key=lambda pair: len(pair[1])))
