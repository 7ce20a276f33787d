"""Successive halving: at each rung, a trial goes on only in the best third of those before it.

A verdict depends on earlier trials alone, so trials may train side by side. One that gets ahead of
an earlier trial simply trains on. Its verdict follows, and its result is cut back to the rung.

Whether a rival can win is known only once it has ended, and the next scan may rank otherwise. So
the verdicts are reviewed from the stored curves, and a trial that should have gone on runs again.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpu_magic.common.notices import notify
from tpu_magic.search.seams import Pruner, unjudged
from tpu_magic.storage import Place, Ranking, Result, TrialRecord
from tpu_magic.storage.records import logged_epochs

_FACTOR = 3
_SHORT_FIT = 9  # With fewer epochs, waiting for the third would save too little.
_REPORTS = -1  # In place of a model's number.

Rung = tuple[int, int]  # A model's number, and a step.


class _Arrival(NamedTuple):
    rung: Rung
    badness: float
    is_judged: bool
    heard: int  # How many epochs and reports the trial had by then.
    has_work_left: bool


@dataclass
class _Climb:
    """What one trial's first evaluation has done."""

    # The model's number or `_REPORTS`, the step, and the scores.
    heard: list[tuple[int, int, Mapping[str, float]]] = field(default_factory=list)
    steps: dict[int, int] = field(default_factory=dict)  # The latest of each model.
    arrivals: list[_Arrival] = field(default_factory=list)
    has_ended: bool = False
    is_certain: bool = True  # Whether all its arrivals so far have their verdicts.
    fell_at: _Arrival | None = None

    def arrive(
        self, model: int, step: int, badness: float, *, judged_from: float, left: bool
    ) -> None:
        rung, before = 1, self.steps.get(model, 0)
        self.steps[model] = max(step, before)
        while rung <= step:
            if rung > before and math.isfinite(badness):
                is_judged = rung >= judged_from
                self.arrivals.append(
                    _Arrival((model, rung), badness, is_judged, len(self.heard), left)
                )
            rung *= _FACTOR


class Halving(Pruner):
    def __init__(self, ranking: Ranking, finalists: int = 1) -> None:
        """At each rung, the best `finalists` go on however few have got there."""
        self._ranking, self._finalists = ranking, finalists
        self._finished: dict[Rung, list[tuple[float, int]]] = defaultdict(list)  # Best first.
        self._last_finished = -1
        self._open: dict[int, _Climb] = {}

    def watches(self, place: Place) -> bool:
        """A hopeless trial ends within its first fold."""
        return place == (0, 0)

    def remember(self, trial: TrialRecord) -> None:
        self._file(trial.number, self._climb_of(trial.evaluations[0]))

    def start(self, number: int, stored: Result | None) -> None:
        self._open[number] = self._climb_of(stored) if stored else _Climb()

    def after_epoch(
        self, number: int, model: int, epoch: int, logs: Mapping[str, float], left: int
    ) -> bool:
        """Whether to prune. Once a function reports scores of its own, only those are judged."""
        if model == epoch == 0 and any(each[0] == 0 for each in self._open[number].heard):
            self._open[number] = _Climb()  # It has started again.
        climb = self._open[number]
        climb.heard.append((model, epoch, logs))
        if self._ranking.metric not in logs:
            return climb.fell_at is not None
        judged_from = 1 if epoch + 1 + left < _SHORT_FIT else _FACTOR
        return self._arrive(
            climb,
            model,
            climb.steps.get(model, 0) + 1,
            judged_from=math.inf if _REPORTS in climb.steps else judged_from,
            left=left > 0,
        )

    def after_report(self, number: int, step: int, value: float) -> bool:
        report = (_REPORTS, step, {self._ranking.metric: value})
        if self._open[number].heard[:1] == [report]:
            self._open[number] = _Climb()  # It has started again.
        climb = self._open[number]
        climb.heard.append(report)
        return self._arrive(climb, _REPORTS, step, judged_from=_FACTOR, left=True)

    def after_fold(self, number: int, evaluations: Sequence[Result]) -> bool:
        """Its first fold may have fallen at its very last epoch."""
        return self._open[number].fell_at is not None

    def settle(self, number: int, result: Result) -> Result | None:
        climb = self._open[number]
        if not climb.has_ended:
            climb.has_ended = True
            self._judge()
        if not climb.is_certain:
            return None
        if (fall := climb.fell_at) is None:
            return result
        was_spared = (
            fall.has_work_left or fall.heard < len(climb.heard) or result.status == "pruned"
        )
        return self._cut_back(result, climb.heard[: fall.heard]) if was_spared else result

    def finish(self, trial: TrialRecord) -> dict[str, Any]:
        climb = self._open.pop(trial.number)
        self._file(trial.number, climb)
        if not climb.steps and self._ranking.metric in trial.metrics:
            notify(unjudged(self._ranking.metric))
        return {}

    def overturned(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        """The pruned trials that go on when they are judged only against those that may win."""
        self._finished.clear()
        self._last_finished, overturned = -1, []
        for trial in sorted(trials, key=lambda trial: trial.number):
            was_pruned = self._ranking.could_have_won(trial)
            if not was_pruned and not self._ranking.can_win(trial):
                continue
            first = trial.evaluations[0]
            climb = self._climb_of(first)
            for arrival in climb.arrivals:
                model, step = arrival.rung
                is_judged = step >= _FACTOR or (was_pruned and arrival is climb.arrivals[-1])
                counts = (model == _REPORTS) == bool(first.reported)
                if is_judged and counts and not self._goes_on(trial.number, arrival, []):
                    climb.fell_at = arrival
                    break
            self._file(trial.number, climb)
            if was_pruned and climb.fell_at is None:
                overturned.append(trial)
        return overturned

    def _arrive(self, climb: _Climb, model: int, step: int, **how: Any) -> bool:
        badness = self._ranking.sign * climb.heard[-1][2][self._ranking.metric]
        count = len(climb.arrivals)
        climb.arrive(model, step, badness, **how)
        if len(climb.arrivals) > count:
            self._judge()
        return climb.fell_at is not None

    def _judge(self) -> None:
        """Go through the open trials in their order, as far as each can be told."""
        rivals: dict[Rung, list[float]] = defaultdict(list)
        complete: set[Rung] | None = None  # Rungs that no earlier trial can still reach. None: all.
        for number, climb in sorted(self._open.items()):
            climb.is_certain, climb.fell_at, reached = True, None, set()
            for arrival in climb.arrivals:
                others = rivals[arrival.rung]
                if arrival.is_judged and complete is not None and arrival.rung not in complete:
                    climb.is_certain = False
                elif arrival.is_judged and not self._goes_on(number, arrival, others):
                    climb.fell_at = arrival
                bisect.insort(others, arrival.badness)
                reached.add(arrival.rung)
                if climb.fell_at or not climb.is_certain:
                    break
            if not (climb.fell_at or (climb.has_ended and climb.is_certain)):
                complete = reached if complete is None else complete & reached

    def _goes_on(self, number: int, arrival: _Arrival, open_rivals: list[float]) -> bool:
        finished = self._finished[arrival.rung]
        if number < self._last_finished:
            finished = [each for each in finished if each[1] < number]
        better = bisect.bisect_left(finished, (arrival.badness, -1))
        better += bisect.bisect_left(open_rivals, arrival.badness)
        return better < max(self._finalists, (len(finished) + len(open_rivals) + 1) // _FACTOR)

    def _file(self, number: int, climb: _Climb) -> None:
        self._last_finished = max(self._last_finished, number)
        for arrival in climb.arrivals:
            if climb.fell_at is None or arrival.heard <= climb.fell_at.heard:
                bisect.insort(self._finished[arrival.rung], (arrival.badness, number))

    def _climb_of(self, stored: Result) -> _Climb:
        climb, ranking = _Climb(has_ended=True), self._ranking
        scores: list[tuple[int, int, float]] = []
        for model, history in enumerate(stored.curves or [stored.history]):
            scores += [(model, *pair) for pair in enumerate(history.get(ranking.metric, ()), 1)]
        scores += [(_REPORTS, int(step), value) for step, value in stored.reported]
        for model, step, value in scores:
            climb.heard.append((model, step - 1, {}))
            climb.arrive(model, step, ranking.sign * value, judged_from=math.inf, left=False)
        return climb

    def _cut_back(
        self, result: Result, heard: Sequence[tuple[int, int, Mapping[str, float]]]
    ) -> Result:
        """Only what was heard up to the rung, so that it is the same however far the trial got."""
        metric = self._ranking.metric
        epochs = [(model, epoch, logs) for model, epoch, logs in heard if model != _REPORTS]
        curves: list[dict[str, list[float]]] = []
        for model, _, logs in epochs:
            curves += [{} for _ in range(model + 1 - len(curves))]
            for name, value in logs.items():
                curves[model].setdefault(name, []).append(value)
        model, epoch, logs = epochs[-1] if epochs else (0, -1, {})
        return Result(
            status="pruned",
            pruned_by="pruner",
            metrics={**logs, metric: heard[-1][2][metric]},
            history=curves[model] if curves else {},
            epochs=epoch + 1,
            logged_epochs=logged_epochs([each for own, _, each in epochs if own == model]),
            curves=curves if curves[1:] else [],
            reported=[[step, scores[metric]] for kind, step, scores in heard if kind == _REPORTS],
            duration=result.duration,
            compile_seconds=result.compile_seconds,
            train_seconds=result.train_seconds,
            ordinary_reason=result.ordinary_reason,
            notices=result.notices,
            unread=result.unread,
        )
