"""The runner: it starts evaluations, lets them take turns, and hands their outcomes on."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial

from tpu_magic.common.notices import muted
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.runner import Evaluation, Event, Listener, Outcome, Setup
from tpu_magic.evaluation.together.effects import EffectGuard
from tpu_magic.evaluation.together.output import routing
from tpu_magic.evaluation.together.pausing import PausingObserver, SharingExecutor
from tpu_magic.evaluation.together.process_state import StateSwitcher
from tpu_magic.evaluation.together.readings import Readings
from tpu_magic.evaluation.together.room import Room
from tpu_magic.evaluation.together.scheduler import Scheduler
from tpu_magic.evaluation.together.task import (
    Abandoned,
    AwaitsPass,
    AwaitsRetry,
    AwaitsTurn,
    Finished,
    Task,
    Unwinding,
)
from tpu_magic.evaluation.together.task_queue import TaskQueue
from tpu_magic.evaluation.together.values import Unwatchable, ValueGuard
from tpu_magic.fitting.on_jax.requests import executor_type
from tpu_magic.fitting.on_jax.stacks import Stacks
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
        placement = Placement()
        self._evaluator = evaluator = Evaluator(setup)
        self._queue = queue = TaskQueue()
        self._stacks = Stacks(placement)
        self._scheduler = Scheduler(placement, self._stacks, asked)
        self._room = Room(placement, asked)
        self._effects = EffectGuard(queue) if asked is None else None
        self._values: ValueGuard | None = None
        self._switcher = StateSwitcher(evaluator.shared_models, evaluator.shared_callbacks)
        self._outside = self._switcher.save()  # The state of the scan itself.
        self._readings = Readings()
        self._due: deque[Task] = deque()  # The scheduler has let them go on.
        self._one_has_ended = False

    @contextmanager
    def opened(self) -> Iterator["TogetherRunner"]:
        with ExitStack() as stack:
            stack.enter_context(self._stacks.in_use())
            stack.callback(self._scheduler.close)
            stack.enter_context(routing(self._queue.output))
            if self._effects:
                stack.enter_context(self._effects.listening())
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
        return self._queue.note(self._scheduler.reason)

    @property
    def has_room(self) -> bool:
        queue = self._queue
        if not queue.tasks and not queue.pending:
            return True
        if queue.reason or self._due or self._deliverable():
            return False
        is_training = isinstance(queue.tasks[0].state, AwaitsPass)
        return is_training and self._room.admits([task.state for task in queue.tasks])

    def submit(self, evaluation: Evaluation) -> None:
        queue = self._queue
        with self._taking_turns():
            if queue.tasks and self._effects and not queue.reason:
                self._watch(evaluation)
            if queue.pending or (queue.tasks and queue.reason):
                queue.pending.append(evaluation)
            else:
                self._begin(queue.start(evaluation, self._run))
                self._switcher.install(self._outside)
                self._scheduler.look_ahead()

    def wait(self) -> tuple[int, Outcome] | None:
        self._one_has_ended = False
        with self._taking_turns():
            while (ready := self._deliverable()) is None:
                if self._one_has_ended and not self._due:
                    return None  # It waits for an older one, and another may take its place.
                self._advance()
            task, outcome = ready
            # A global callback ends up as the last evaluation has left it.
            self._outside = replace(self._outside, callbacks=task.process_state.callbacks)
        self._queue.tasks.remove(task)
        if not self._queue.tasks:
            self._room.training_went_on()
        return task.evaluation.key, outcome

    def _deliverable(self) -> tuple[Task, Outcome] | None:
        """Under "auto", one may still have to start again until the older ones have ended."""
        for task in self._queue.tasks[: 1 if self._effects else None]:
            if isinstance(task.state, Finished):
                return task, task.state.outcome
        return None

    def _advance(self) -> None:
        first = next(self._queue.live(), None)
        if not self._queue.tasks:
            self._begin(self._queue.start(self._queue.pending.popleft(), self._run))
        elif first is None:
            self._begin(self._queue.retry_oldest(self._run_again))
        elif isinstance(first.state, AwaitsTurn):
            self._resume(first)
        elif self._due:
            self._go_on()
        else:
            self._switcher.install(self._outside)
            self._due.extend(self._scheduler.step())
            self._room.training_went_on()

    def _go_on(self) -> None:
        """Resume the tasks that are due, for as long as that only leads to their next pass."""
        while self._due:
            task = self._due.popleft()
            task.has_trained = True
            self._resume(task)
            if not isinstance(task.state, AwaitsPass):
                return

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        self._outside = self._switcher.save()
        try:
            yield
        finally:
            self._switcher.install(self._outside)

    def _tell(self, key: int, event: Event) -> bool:
        """What the listener shows and writes is the scan's, and not the evaluation's."""
        if task := self._queue.current():
            task.stop_if_unwinding()
        stdout, stderr = self._outside.streams
        with self._queue.running(None), redirect_stdout(stdout), redirect_stderr(stderr):
            return self._listener(key, event)

    def _watch(self, evaluation: Evaluation) -> None:
        """Watching starts with the second task, which would see the first one's changes anyway."""
        try:
            if self._values is None:
                self._values = ValueGuard(self._setup, self._evaluator.shared_models)
                self._values.watch(self._queue.tasks[0].evaluation)
            self._values.watch(evaluation)
        except Unwatchable as error:
            self._queue.go_one_at_a_time(str(error))

    def _run(self, task: Task, *, may_pause: bool = True) -> Outcome:
        """The body of a task's greenlet."""
        queue = self._queue
        observer = PausingObserver(task, queue, self._scheduler, self._switcher, self._effects)
        if may_pause and not queue.reason:
            executor_type.set(partial(SharingExecutor, observer, self._readings))
        # A younger one may start again. Its output is then dropped, but would count as said.
        with nullcontext() if queue.is_oldest(task) else muted():
            outcome = self._evaluator.run(task.evaluation, self._tell, observer)
        if reason := self._switcher.changed_option():
            queue.abandon_younger(reason)
        queue.obstacle = queue.obstacle or outcome.result.ordinary_reason or ""
        return outcome

    def _run_again(self, task: Task) -> Outcome:
        outcome = self._run(task, may_pause=False)
        if outcome.result.status != "failed":
            self._queue.abandon_younger("one failed beside others, and not alone")
        return outcome

    def _begin(self, task: Task) -> None:
        self._switcher.install(self._outside)
        task.process_state = self._switcher.fork(task.output.streams())
        if self._effects:
            self._effects.begin(task)
        self._resume(task)

    def _resume(self, task: Task) -> None:
        queue = self._queue
        is_oldest = queue.is_oldest(task)
        if is_oldest and self._values and self._values.is_overdue:
            self._look_for_changes(by_oldest=False, may_put_off=False)
        if queue.is_alone(task):
            self._values = None  # Alone, it may change what it likes.
        if not self._switch(task):
            self._look_for_changes(by_oldest=is_oldest, may_put_off=not is_oldest)
        if isinstance(task.state, AwaitsPass):
            self._scheduler.add(task, task.state)
        elif isinstance(task.state, Finished):
            self._finish(task, task.state.outcome)

    def _finish(self, task: Task, outcome: Outcome) -> None:
        self._one_has_ended = True
        self._scheduler.release(task)
        self._switcher.install(self._outside)
        if outcome.result.status == "failed" and self._effects and task.had_company:
            task.state = AwaitsRetry()
            self._discard(task)
        self._queue.show_output()

    def _switch(self, task: Task) -> bool:
        """Run the task until it pauses or ends. True if none of the user's code ran."""
        self._switcher.install(task.process_state)
        was_quiet = False
        try:
            with self._queue.running(task):
                task.resume()
            was_quiet = isinstance(task.state, AwaitsPass) and task.state.was_quiet
        finally:
            task.process_state = self._switcher.take_out(was_quiet=was_quiet)
        return was_quiet

    def _look_for_changes(self, *, by_oldest: bool, may_put_off: bool) -> None:
        values = None if self._queue.abandoned else self._values
        if values and (reason := values.change(may_put_off=may_put_off)):
            self._queue.abandon_younger(reason)
        self._start_again(by_oldest=by_oldest)

    def _start_again(self, *, by_oldest: bool) -> None:
        """Only the oldest's changes stay. The others may also make more on their way out."""
        if not (tasks := self._queue.abandoned):
            return
        if self._values and by_oldest:
            self._values.accept()
        self._unwind(tasks)
        if self._values:
            self._values.restore()
        if not by_oldest:
            self._switcher.restore_options()
        for task in tasks:
            self._discard(task)
            task.output.release()  # A log handler that it has made still writes there.
        self._queue.pending.extendleft(task.evaluation for task in reversed(tasks))
        tasks.clear()

    def _discard(self, task: Task) -> None:
        task.output.forget()
        if self._effects:
            self._effects.undo(task)

    def _unwind(self, tasks: list[Task]) -> None:
        self._due = deque(task for task in self._due if task not in tasks)
        for task in tasks:
            if task.is_live:
                self._switch(task)
            self._scheduler.release(task)

    def _close(self, error: type[BaseException]) -> None:
        queue = self._queue
        tasks = list(queue.live())
        for task in tasks:
            task.state = Unwinding(error if task.has_trained else Abandoned)
        with self._taking_turns():
            self._start_again(by_oldest=True)
            self._unwind(tasks)
        queue.end()
