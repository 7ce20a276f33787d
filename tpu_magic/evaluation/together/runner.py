"""The runner: it starts evaluations, lets them take turns, and hands their outcomes on."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from tpu_magic.common.patching import patched
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.runner import Evaluation, Event, Listener, Outcome, Setup
from tpu_magic.evaluation.together.allocation import Room
from tpu_magic.evaluation.together.guards import EffectGuard, ValueGuard
from tpu_magic.evaluation.together.pausing import PausingObserver, Readings, SharingExecutor
from tpu_magic.evaluation.together.process_state import StateSwitcher
from tpu_magic.evaluation.together.scheduler import Scheduler
from tpu_magic.evaluation.together.tasks import Abandoned, Task, TaskQueue
from tpu_magic.fitting.on_jax.requests import executor_type
from tpu_magic.fitting.on_jax.state import Placement


class TogetherRunner:
    """The `Runner` that interleaves evaluations on one thread, so that they can share device calls.

    `submit` runs a new task until its first pass over the data. `wait` lets the scheduler run the
    passes that wait, and resumes their tasks, until one has an outcome to hand on.
    After each turn, the guards look for something that the tasks have shared.
    """

    def __init__(self, setup: Setup, listener: Listener, device: str) -> None:
        self.device = device
        self._setup, self._listener = setup, listener
        asked = None if setup.together == "auto" else setup.together
        self._is_guarded = asked is None  # A number is the user's word that they share nothing.
        placement = Placement()
        self._evaluator = Evaluator(setup)
        self._queue = TaskQueue()
        self._scheduler, self._room = Scheduler(placement, asked), Room(placement, asked)
        self._effects = EffectGuard(self._queue)
        self._values: ValueGuard | None = None
        self._switcher = StateSwitcher(self._evaluator.shared_keras)
        self._readings = Readings()
        self._due: deque[Task] = deque()  # The scheduler has let them go on.
        self._one_has_ended = False
        self._had_lanes: list[bool] = []  # For each evaluation that has fitted a model.

    @contextmanager
    def opened(self) -> Iterator["TogetherRunner"]:
        listening = self._effects.listening() if self._is_guarded else nullcontext()
        with self._scheduler.opened(), self._queue.ordering_output(), listening:
            try:
                yield self
            except KeyboardInterrupt:
                self._close(KeyboardInterrupt)  # Each then unwinds as it would alone.
                raise
            finally:
                self._close(Abandoned)

    @property
    def together(self) -> int:
        return self._scheduler.most_together

    @property
    def note(self) -> str:
        queue, fitted, alone = self._queue, len(self._had_lanes), self._had_lanes.count(False)
        is_most = 2 * alone > fitted
        if queue.submitted < 2 or not (is_most or (queue.reason and fitted)):
            return ""
        reason = queue.reason or queue.obstacle or self._scheduler.why_alone(alone)
        which = "Trials" if alone == fitted else "Most trials" if is_most else "Some trials"
        return f"{which} ran one at a time, because {reason}."

    @property
    def has_room(self) -> bool:
        queue = self._queue
        if not queue.tasks:
            return True
        if queue.reason or self._due or self._deliverable() or not queue.tasks[0].awaits_pass:
            return False
        return self._room.admits(queue.tasks, self._scheduler.passes)

    def submit(self, evaluation: Evaluation) -> None:
        queue = self._queue
        task = queue.add(evaluation)
        with self._switcher.taking_turns():
            if self._is_guarded and not queue.is_oldest(task) and not queue.reason:
                self._watch(task)
            if queue.is_oldest(task) or not queue.reason:
                self._begin(task)
                self._switcher.back_to_the_scan()
                self._scheduler.look_ahead()

    def wait(self) -> tuple[int, Outcome] | None:
        self._one_has_ended = False
        with self._switcher.taking_turns():
            while (ready := self._deliverable()) is None:
                if self._one_has_ended and not self._due:
                    return None  # It waits for an older one, and another may take its place.
                self._advance()
            task, outcome = ready
            self._switcher.keep_callbacks_of(task.process_state)
        self._queue.tasks.remove(task)
        if outcome.result.train_seconds:
            self._had_lanes.append(task.has_had_a_lane)
        return task.evaluation.key, outcome

    def _deliverable(self) -> tuple[Task, Outcome] | None:
        """Under the guards, one may still have to start again until the older ones have ended."""
        for task in self._queue.tasks[: 1 if self._is_guarded else None]:
            if task.outcome:
                return task, task.outcome
        return None

    def _advance(self) -> None:
        first = self._queue.first_live()
        if first is None:
            self._begin(self._queue.tasks[0])
        elif not first.awaits_pass:
            self._resume(first)
        elif self._due:
            self._go_on()
        else:
            self._switcher.back_to_the_scan()
            self._due.extend(self._scheduler.step())
            self._room.training_went_on()

    def _go_on(self) -> None:
        """Resume the tasks that are due, for as long as that only leads to their next pass."""
        while self._due:
            task = self._due.popleft()
            task.has_trained = True
            self._resume(task)
            if not task.awaits_pass:
                return

    def _tell(self, key: int, event: Event) -> bool:
        """What the listener shows and writes is the scan's, and not the evaluation's."""
        if task := self._queue.current():
            task.stop_if_unwinding()
        with patched(self._queue, "running", None):
            return self._listener(key, event)

    def _watch(self, task: Task) -> None:
        """Watching starts with the second task, which would see the first one's changes anyway."""
        watched = [task] if self._values else self._queue.tasks
        self._values = self._values or ValueGuard(self._setup, self._evaluator.shared_keras)
        for one in watched:
            if reason := self._values.watch(one.evaluation):
                return self._queue.go_one_at_a_time(reason)

    def _run(self, task: Task) -> Outcome:
        """The body of a task's greenlet."""
        queue = self._queue
        observer = PausingObserver(
            task, queue, self._scheduler, self._switcher, self._readings, self._is_guarded
        )
        if not (queue.reason or task.has_failed):
            executor_type.set(partial(SharingExecutor, observer))
        with nullcontext() if queue.is_oldest(task) else queue.holding_back():
            outcome = self._evaluator.run(task.evaluation, self._tell, observer)
        if reason := self._switcher.changed_option():
            queue.abandon_younger(reason)
        if task.has_failed and outcome.result.status != "failed":
            queue.abandon_younger("one failed beside others, and not alone")
        queue.obstacle = queue.obstacle or outcome.result.ordinary_reason or ""
        return outcome

    def _begin(self, task: Task) -> None:
        task.had_company = False
        for other in self._queue.tasks:
            if other.is_live:
                other.had_company = task.had_company = True
        task.prepare(self._run)
        task.process_state = self._switcher.fork()
        self._effects.begin(task)
        self._resume(task)

    def _resume(self, task: Task) -> None:
        is_oldest = self._queue.is_oldest(task)
        if is_oldest and self._values and self._values.is_overdue:
            self._look_for_changes(by_oldest=False, may_put_off=False)
        if self._queue.is_alone(task):
            self._values = None  # Alone, it may change what it likes.
        try:
            self._switch(task)
        finally:
            if not task.is_quiet:
                self._look_for_changes(by_oldest=is_oldest, may_put_off=not is_oldest)
        if task.outcome:
            self._finish(task, task.outcome)

    def _finish(self, task: Task, outcome: Outcome) -> None:
        self._one_has_ended = True
        self._scheduler.release(task)
        self._switcher.back_to_the_scan()
        if outcome.result.status == "failed" and self._is_guarded and task.had_company:
            task.has_failed = True  # It gets a second try alone.
            self._discard(task)
        self._queue.show_output()

    def _switch(self, task: Task) -> None:
        """Run the task until it pauses or ends."""
        self._switcher.install(task.process_state)
        try:
            with patched(self._queue, "running", task):
                task.greenlet.switch()
        finally:
            task.process_state = self._switcher.take_out(was_quiet=task.is_quiet)

    def _look_for_changes(self, *, by_oldest: bool, may_put_off: bool) -> None:
        """Undo the abandoned tasks. Of the changes, only the oldest's stay."""
        queue, values = self._queue, self._values
        is_abandoning = any(task.unwinds_with for task in queue.tasks)
        if values and not is_abandoning and (reason := values.change(may_put_off=may_put_off)):
            queue.abandon_younger(reason)
        if not (abandoned := [task for task in queue.tasks if task.unwinds_with]):
            return
        if values and by_oldest:
            values.snapshots.accept()
        self._unwind(abandoned)  # They may make more changes on their way out.
        if values:
            values.snapshots.restore()
        if not by_oldest:
            self._switcher.restore_options()
        for task in abandoned:
            self._discard(task)

    def _discard(self, task: Task) -> None:
        """Take back an attempt, so that the task starts again."""
        task.outcome = task.unwinds_with = None
        task.output.clear()
        self._effects.undo(task)

    def _unwind(self, tasks: list[Task]) -> None:
        self._due = deque(task for task in self._due if task not in tasks)
        for task in tasks:
            if task.is_live:
                self._switch(task)
            self._scheduler.release(task)

    def _close(self, error: type[BaseException]) -> None:
        for task in self._queue.tasks:
            task.unwinds_with = error if task.has_trained else Abandoned
        with self._switcher.taking_turns():
            self._unwind(self._queue.tasks)
        self._queue.tasks.clear()
