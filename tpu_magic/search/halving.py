"""Successive halving: at each rung, a trial goes on only in the best third of those before it.

A verdict depends on earlier trials alone, so trials may train side by side. One that gets ahead of
an earlier trial simply trains on. Its verdict follows, and its result is cut back to the rung.

Whether a rival can win is known only once it has ended, and the next scan may rank otherwise. So
the verdicts are reviewed from the stored curves, and a trial that should have gone on runs again.
"""

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_magic.common.notices import notify
from tpu_magic.search.seams import Pruner, unjudged
from tpu_magic.storage import Place, Ranking, Result, TrialRecord
from tpu_magic.storage.records import history_of, logged_epochs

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

    # The scores by the model's number and the epoch, or by `_REPORTS` and the step.
    heard: dict[tuple[int, int], Mapping[str, float]] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)  # The latest of each model.
    waiting: deque[_Arrival] = field(default_factory=deque)  # They have no verdict yet.
    passed: set[Rung] = field(default_factory=set)
    fell_at: _Arrival | None = None
    has_ended: bool = False

    def arrive(
        self, model: int, step: int, badness: float, judged_from: float, left: bool = True
    ) -> None:
        rung, before = 1, self.steps.get(model, 0)
        self.steps[model] = max(step, before)
        while rung <= step:
            if rung > before and math.isfinite(badness):
                is_judged, heard = rung >= judged_from, len(self.heard)
                self.waiting.append(_Arrival((model, rung), badness, is_judged, heard, left))
            rung *= _FACTOR


class _Rivals:
    """The trials that got to one rung."""

    def __init__(self, trials: Iterable[tuple[int, float]] = ()) -> None:
        self.trials = sorted(trials)  # The number and the badness of each.
        self._badness = sorted(badness for _, badness in self.trials)

    def add(self, number: int, badness: float) -> None:
        bisect.insort(self.trials, (number, badness))
        bisect.insort(self._badness, badness)

    def before(self, number: int, badness: float) -> tuple[int, int]:
        """How many came before that trial, and how many of those were better. Few come after."""
        earlier = bisect.bisect_left(self.trials, (number, -math.inf))
        later = sum(other < badness for _, other in self.trials[earlier:])
        return earlier, bisect.bisect_left(self._badness, badness) - later


class Halving(Pruner):
    def __init__(self, ranking: Ranking, finalists: int = 1) -> None:
        """At each rung, the best `finalists` go on however few have got there."""
        self._ranking, self._finalists = ranking, finalists
        self._rungs: dict[Rung, _Rivals] = defaultdict(_Rivals)
        self._open: dict[int, _Climb] = {}

    def watches(self, place: Place) -> bool:
        """A hopeless trial ends within its first fold."""
        return place == (0, 0)

    def remember(self, trial: TrialRecord) -> None:
        self._advance(trial.number, self._climb_of(trial.evaluations[0]))

    def start(self, number: int, stored: Result | None) -> None:
        self._open[number] = self._climb_of(stored) if stored else _Climb()

    def after_epoch(
        self, number: int, model: int, epoch: int, logs: Mapping[str, float], left: int
    ) -> bool:
        """Whether to prune. Once a function reports scores of its own, only those are judged."""
        if (model, epoch) in self._open[number].heard:
            self._start_again(number)
        climb, metric = self._open[number], self._ranking.metric
        climb.heard[model, epoch] = logs
        if metric in logs:
            first = 1 if epoch + 1 + left < _SHORT_FIT else _FACTOR
            judged_from = math.inf if _REPORTS in climb.steps else first
            step = climb.steps.get(model, 0) + 1
            climb.arrive(model, step, self._ranking.sign * logs[metric], judged_from, left > 0)
        return self._has_fallen(climb)

    def after_report(self, number: int, step: int, value: float) -> bool:
        report = (_REPORTS, step), {self._ranking.metric: value}
        if report == next(iter(self._open[number].heard.items()), None):
            self._start_again(number)
        climb = self._open[number]
        climb.heard.setdefault(*report)
        climb.arrive(_REPORTS, step, self._ranking.sign * value, _FACTOR)
        return self._has_fallen(climb)

    def after_fold(self, number: int, evaluations: Sequence[Result]) -> bool:
        """Its first fold may have fallen at its very last epoch."""
        return self._open[number].fell_at is not None

    def settle(self, number: int, result: Result) -> Result | None:
        climb = self._open[number]
        climb.has_ended = True
        self._judge()
        if (fall := climb.fell_at) is None:
            return None if climb.waiting else result
        was_spared = fall.has_work_left or fall.heard < len(climb.heard)
        if was_spared or result.status == "pruned":
            return self._cut_back(result, list(climb.heard.items())[: fall.heard])
        return result

    def finish(self, trial: TrialRecord) -> None:
        if not self._open.pop(trial.number).steps and self._ranking.metric in trial.metrics:
            notify(unjudged(self._ranking.metric))

    def overturned(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        """The pruned trials that go on when they are judged only against those that may win."""
        self._keep_rivals(lambda number: number in self._open)
        overturned = []
        for trial in sorted(trials, key=lambda trial: trial.number):
            was_pruned, first = self._ranking.could_have_won(trial), trial.evaluations[0]
            if was_pruned or self._ranking.can_win(trial):
                climb = self._climb_of(first, judged_from=_FACTOR)
                if was_pruned and climb.waiting:  # A short fit may have fallen at the first rung.
                    climb.waiting[-1] = climb.waiting[-1]._replace(is_judged=True)
                self._advance(trial.number, climb)
                if was_pruned and climb.fell_at is None:
                    overturned.append(trial)
        return overturned

    def _start_again(self, number: int) -> None:
        """Its worker has died, or it shared something with others, which may have spoilt it."""
        self._open[number] = _Climb()
        self._keep_rivals(lambda other: other != number)

    def _keep_rivals(self, stays: Callable[[int], bool]) -> None:
        for rung, rivals in self._rungs.items():
            self._rungs[rung] = _Rivals(each for each in rivals.trials if stays(each[0]))

    def _has_fallen(self, climb: _Climb) -> bool:
        if climb.waiting:
            self._judge()
        return climb.fell_at is not None

    def _judge(self) -> None:
        """Go through the open trials in their order, as far as each can be told."""
        climbing: list[_Climb] = []
        for number, climb in sorted(self._open.items()):
            self._advance(number, climb, climbing)
            if not climb.fell_at and (climb.waiting or not climb.has_ended):
                climbing.append(climb)

    def _advance(self, number: int, climb: _Climb, climbing: Sequence[_Climb] = ()) -> None:
        """Give its verdicts, up to a rung that an earlier trial that is `climbing` may reach."""
        while climb.waiting and not climb.fell_at:
            arrival = climb.waiting[0]
            rivals = self._rungs[arrival.rung]
            if arrival.is_judged:
                if any(arrival.rung not in each.passed for each in climbing):
                    return
                earlier, better = rivals.before(number, arrival.badness)
                if better >= max(self._finalists, (earlier + 1) // _FACTOR):
                    climb.fell_at = arrival
            rivals.add(number, arrival.badness)
            climb.passed.add(climb.waiting.popleft().rung)

    def _climb_of(self, stored: Result, judged_from: float = math.inf) -> _Climb:
        """By default it passes each rung that it got to, as its verdicts stand."""
        climb, metric, sign = _Climb(has_ended=True), self._ranking.metric, self._ranking.sign
        epochs_from = math.inf if stored.reported else judged_from
        for model, history in enumerate(stored.curves or [stored.history]):
            for step, value in enumerate(history.get(metric, ()), start=1):
                climb.arrive(model, step, sign * value, epochs_from)
        for reported, value in stored.reported:
            climb.arrive(_REPORTS, int(reported), sign * value, judged_from)
        return climb

    def _cut_back(
        self, result: Result, heard: Sequence[tuple[tuple[int, int], Mapping[str, float]]]
    ) -> Result:
        """Only what was heard up to the rung, so that it is the same however far the trial got."""
        metric = self._ranking.metric
        epochs = [(model, epoch, logs) for (model, epoch), logs in heard if model != _REPORTS]
        model, epoch, logs = epochs[-1] if epochs else (0, -1, {})
        models = range(1 + max((own for own, _, _ in epochs), default=0))
        by_model = [[each for own, _, each in epochs if own == one] for one in models]
        return Result(
            status="pruned",
            pruned_by="pruner",
            metrics={**logs, metric: heard[-1][1][metric]},
            history=history_of(by_model[model]),
            epochs=epoch + 1,
            logged_epochs=logged_epochs(by_model[model]),
            curves=list(map(history_of, by_model)) if by_model[1:] else [],
            reported=[[step, own[metric]] for (kind, step), own in heard if kind == _REPORTS],
            duration=result.duration,
            compile_seconds=result.compile_seconds,
            train_seconds=result.train_seconds,
            ordinary_reason=result.ordinary_reason,
            notices=result.notices,
            unread=result.unread,
        )
