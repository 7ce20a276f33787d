"""What a scan is busy with, how far it is, and how long the rest will take, and if that fits."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tpu_magic.common.activity import Activity
from tpu_magic.explorer import Progress
from tpu_magic.search.folds import CONFIRMING_EVALUATIONS
from tpu_magic.storage import Purpose

# The first epochs are slow, so their pace counts only after this share of the time, or in so many
# evaluations. Until then, all training is taken for a multiple of the time before it.
_TIMED_SHARE, _TIMED_EVALUATIONS = 0.3, 4
_GUESS = 1.85
_EVALUATIONS_IN_A_REFIT = 2  # It has more rows, and a program of its own to compile.
_SHARE_IN_FLIGHT = 0.5  # A share of the time left, since later trials may be slower.


class _Stage:
    """The clock's time for one step that evaluations take, however many take it at once."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._marks = [0.0]  # `seconds`, as each step ended.

    @property
    def count(self) -> int:
        return len(self._marks) - 1

    def note_step(self) -> None:
        self._marks.append(self.seconds)

    def seconds_each(self, at_once: int = 1) -> float:
        """By the later half of the steps, since the first pay for what the others reuse.

        Of steps that are taken `at_once`, the first is given the time of all.
        """
        first = max(0, min(self.count // 2, self.count - at_once))
        return (self.seconds - self._marks[first]) / max(1, self.count - first)


@dataclass
class _Running:
    epochs: int = 0
    left: int = 0  # The epochs that its `fit` still plans.


class Forecast:
    """Times the stages of evaluations, because those that train together also end together.

    An evaluation starts, which builds and traces its model. It waits for its programs, up to its
    first epoch, and then trains. Each second goes to one stage, and the time left is the steps
    still to come in each, at that stage's pace:

        with forecast.starting(key, "search"):
            runner.submit(evaluation)
        forecast.note_epoch(key, left=19)
        forecast.progress(queued=0, searched=31).seconds_left
    """

    def __init__(self, confirmations: int, *, refits: bool) -> None:
        # The evaluations after the search that have yet to start.
        self.confirmations, self.refits = confirmations, refits * _EVALUATIONS_IN_A_REFIT
        # The clock's time for an evaluation, however many run at once.
        self.seconds_each = self._first_start = 0.0
        self._since = self._changed_at = time.monotonic()
        self._start, self._compile, self._train = _Stage(), _Stage(), _Stage()
        self._activity, self._is_starting, self._is_searching = Activity.TRAINING, False, True
        self.running: dict[int, _Running] = {}
        self._not_begun = self._epochs_planned = 0  # Sums over those that are running.
        self.ended = self._epochs_run = self._epochs_spared = self._longest = 0
        self._last_stretch, self._is_starved = 0.0, False

    @contextmanager
    def starting(self, key: int, purpose: Purpose) -> Iterator[None]:
        self._charge()
        if not self.running and not self.ended:
            self._first_start = self._since
        self.running[key], self._is_starting = _Running(), True
        self._not_begun += 1
        self._is_searching = purpose == "search"
        self.confirmations -= purpose == "confirmation"
        self.refits *= purpose != "refit"
        yield
        self._end_start()

    def note_activity(self, activity: Activity) -> None:
        self._charge()
        stretch = self._since - self._changed_at
        if self._activity is Activity.WAITING_FOR_DATA:
            self._is_starved = stretch > self._last_stretch
        self._activity, self._changed_at, self._last_stretch = activity, self._since, stretch

    def note_epoch(self, key: int, left: int) -> None:
        running = self._step(key)
        self._epochs_planned += left - running.left
        running.epochs, running.left = running.epochs + 1, left
        self._longest = max(self._longest, running.epochs + left)

    def note_end(self, key: int) -> None:
        """Scoring and saving count as one more epoch, which is all that some functions have."""
        running = self._step(key)
        del self.running[key]
        self.ended += 1
        self.seconds_each = (self._since - self._first_start) / self.ended
        self._epochs_planned -= running.left
        self._epochs_run += running.epochs
        self._epochs_spared += running.left
        self._is_starved &= bool(self.running)

    def progress(self, queued: int, searched: float | None) -> Progress:
        """`searched` is how many evaluations the search has yet to ask for, if that is known."""
        self._charge()
        if searched is None and self._is_searching:
            return Progress(self._shown_activity())
        later = max(0, self.confirmations) + self.refits
        fresh = queued + ((searched or 0) if self._is_searching else 0)
        starts, compiles = fresh + later + self._is_starting, fresh + later + self._not_begun
        # Pruning and early stopping will go on as they have, except that finalists are not pruned.
        planned = self._epochs_run + self._epochs_spared
        kept = self._epochs_run / planned if planned else 1.0
        length = self._epochs_run / self.ended if self.ended else self._longest
        epochs = kept * self._epochs_planned + fresh * length
        epochs += self._not_begun * (length if self._is_searching else self._longest)
        epochs += later * self._longest + starts + len(self.running)
        stages = {self._start: starts, self._compile: compiles, self._train: epochs}
        share = sum(stage.count / max(1, stage.count + n) for stage, n in stages.items()) / 3
        if self._start.count < 2 and not self._train.count:  # The first start pays for imports.
            return Progress(self._shown_activity(), share)
        seconds = self._start.seconds_each() * starts
        spent, trained = sum(stage.seconds for stage in stages), self._train.seconds
        has_trained = self._train.count > 1 and trained > _TIMED_SHARE * spent
        if has_trained or self._compile.count >= _TIMED_EVALUATIONS:
            at_once = len(self.running) - self._not_begun
            seconds += self._compile.seconds_each(at_once) * compiles
            seconds += self._train.seconds_each(at_once) * epochs
        else:
            seconds += max(_GUESS * (spent - trained) - trained, _GUESS * trained)
        return Progress(self._shown_activity(), share, seconds)

    def _shown_activity(self) -> Activity | None:
        """The moments between two waits of one kind are not worth a word."""
        if self._activity is not Activity.TRAINING:
            return self._activity
        if self._is_starting and len(self.running) > 1:
            return Activity.COMPILING
        if self._is_starting and not (self._last_stretch or self._train.count):
            return None
        return Activity.WAITING_FOR_DATA if self._is_starved else Activity.TRAINING

    def _step(self, key: int) -> _Running:
        self._end_start()  # An evaluation that runs alone may train inside `submit`.
        running = self.running[key]
        if not running.epochs:
            self._not_begun -= 1
            self._compile.note_step()
        self._train.note_step()
        return running

    def _end_start(self) -> None:
        self._charge()
        if self._is_starting:
            self._is_starting = False
            self._start.note_step()

    def _charge(self) -> None:
        """Give the time since the last event to the stage that it was spent in."""
        is_preparing = self._activity in (Activity.COMPILING, Activity.COMPUTING_FEATURES)
        stage = self._start if self._is_starting else self._compile if is_preparing else self._train
        now = time.monotonic()
        stage.seconds += now - self._since
        self._since = now


class TimeBudget:
    """The search leaves time for the confirmation and the refit, but at most half of all."""

    def __init__(self, deadline: float | None, finalists: int, forecast: Forecast) -> None:
        self._deadline = math.inf if deadline is None else deadline
        self._half = max(0.0, self._deadline - time.time()) / 2
        self._finalists, self._forecast = finalists, forecast
        self.candidates = 0  # The trials so far that could be finalists.

    def has_passed(self) -> bool:
        return time.time() >= self._deadline

    def is_over(self, evaluations: int, *, searching: bool) -> bool:
        """Whether it is too late to start so many, in the search or else in the confirmation."""
        return self._seconds_left(evaluations, searching) <= 0

    def has_room(self, evaluations: int, *, searching: bool) -> bool:
        """Whether more evaluations may join a group without making all of it end late."""
        forecast = self._forecast
        if self._deadline == math.inf or not forecast.running:
            return True
        needed = (len(forecast.running) + evaluations) * forecast.seconds_each
        left = self._seconds_left(evaluations, searching)
        return forecast.ended > 0 and needed < left * _SHARE_IN_FLIGHT

    def _seconds_left(self, evaluations: int, searching: bool) -> float:
        reserved = self._forecast.refits
        if searching and self.candidates > 1:
            reserved += min(self._finalists, self.candidates) * CONFIRMING_EVALUATIONS
        if reserved:  # A trial or a round that starts runs to its end.
            reserved += evaluations - 1
        needed = reserved * self._forecast.seconds_each
        return self._deadline - min(self._half, needed) - time.time()
