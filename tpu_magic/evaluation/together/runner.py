"""The runner: it starts evaluations, lets them take turns, and hands their outcomes on."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import replace

from tpu_magic.common.notices import muted
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.runner import Evaluation, Event, Listener, Outcome, Setup
from tpu_magic.evaluation.together.effects import EffectGuard
from tpu_magic.evaluation.together.flight import Flight
from tpu_magic.evaluation.together.inside import Inside
from tpu_magic.evaluation.together.output import routing
from tpu_magic.evaluation.together.process_state import Switchboard
from tpu_magic.evaluation.together.scheduler import Room, Scheduler
from tpu_magic.evaluation.together.task import (
    Abandoned,
    AwaitsPass,
    AwaitsRetry,
    AwaitsTurn,
    Finished,
    Task,
    Unwinding,
)
from tpu_magic.evaluation.together.values import Unwatchable, ValueGuard
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.requests import gatherer
from tpu_magic.fitting.on_jax.stacks import Stacks
from tpu_magic.fitting.on_jax.state import Placement


class TogetherRunner:
    def __init__(self, setup: Setup, listener: Listener, device: str) -> None:
        self.device = device
        self._setup, self._listener = setup, listener
        asked = None if setup.together == "auto" else setup.together
        placement = Placement()
        self._evaluator = evaluator = Evaluator(setup)
        self._flight = flight = Flight()
        self._stacks = Stacks(placement)
        self._scheduler = Scheduler(placement, self._stacks, asked)
        self._room = Room(placement, asked)
        self._effects = EffectGuard(flight) if asked is None else None
        self._values: ValueGuard | None = None
        self._switchboard = Switchboard(evaluator.shared_models, evaluator.shared_callbacks)
        self._outside = self._switchboard.save()  # That of the scan itself.
        self._replies: deque[tuple[Task, Logs | None]] = deque()

    @contextmanager
    def opened(self) -> Iterator["TogetherRunner"]:
        with ExitStack() as stack:
            stack.enter_context(self._stacks.in_use())
            stack.enter_context(routing(self._flight.output))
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
        return self._flight.note(self._scheduler.reason)

    @property
    def has_room(self) -> bool:
        flight = self._flight
        if not flight.tasks and not flight.pending:
            return True
        if flight.reason or self._replies or self._deliverable():
            return False
        is_training = isinstance(flight.tasks[0].state, AwaitsPass)
        return is_training and self._room.admits([task.state for task in flight.live()])

    def submit(self, evaluation: Evaluation) -> None:
        flight = self._flight
        with self._taking_turns():
            if flight.tasks and self._effects and not flight.reason:
                self._watch(evaluation)
            if flight.pending or (flight.tasks and flight.reason):
                flight.pending.append(evaluation)
            else:
                self._begin(flight.start(evaluation, self._run))

    def wait(self) -> tuple[int, Outcome]:
        with self._taking_turns():
            while (ready := self._deliverable()) is None:
                self._advance()
            task, outcome = ready
            # A global callback ends up as the last evaluation has left it.
            self._outside = replace(self._outside, callbacks=task.process_state.callbacks)
        self._flight.tasks.remove(task)
        if not self._flight.tasks:
            self._room.training_went_on()
        return task.evaluation.key, outcome

    def _deliverable(self) -> tuple[Task, Outcome] | None:
        """Under "auto", one may still have to start again until the older ones have ended."""
        for task in self._flight.tasks[: 1 if self._effects else None]:
            if isinstance(task.state, Finished):
                return task, task.state.outcome
        return None

    def _advance(self) -> None:
        first = next(self._flight.live(), None)
        if not self._flight.tasks:
            self._begin(self._flight.start(self._flight.pending.popleft(), self._run))
        elif first is None:
            self._begin(self._flight.retry_oldest(self._run_again))
        elif isinstance(first.state, AwaitsTurn):
            self._resume(first)
        elif self._replies:
            self._reply()
        else:
            self._switchboard.install(self._outside)
            self._replies.extend(self._scheduler.step())
            self._room.training_went_on()

    def _reply(self) -> None:
        """Hand out the logs of a pass, for as long as that only leads to the next pass."""
        while self._replies:
            task, logs = self._replies.popleft()
            self._resume(task, logs)
            if not isinstance(task.state, AwaitsPass):
                return

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        self._outside = self._switchboard.save()
        try:
            yield
        finally:
            self._switchboard.install(self._outside)

    def _tell(self, key: int, event: Event) -> bool:
        """What the listener shows and writes is the scan's, and not the evaluation's."""
        if task := self._flight.current():
            task.stop_if_unwinding()
        stdout, stderr = self._outside.streams
        with self._flight.running(None), redirect_stdout(stdout), redirect_stderr(stderr):
            return self._listener(key, event)

    def _watch(self, evaluation: Evaluation) -> None:
        """What the first has changed until now, the others would also find one at a time."""
        try:
            if self._values is None:
                self._values = ValueGuard(self._setup, self._evaluator.shared_models)
                self._values.watch(self._flight.tasks[0].evaluation)
            self._values.watch(evaluation)
        except Unwatchable as error:
            self._flight.take_turns(str(error))

    def _run(self, task: Task, *, may_pause: bool = True) -> Outcome:
        """The body of a task's greenlet."""
        flight = self._flight
        inside = Inside(task, flight, self._scheduler, self._switchboard, self._effects)
        if may_pause and not flight.reason:
            gatherer.set(inside.gather)
        # A younger one may start again. Its output is then dropped, but would count as said.
        with nullcontext() if flight.is_oldest(task) else muted():
            outcome = self._evaluator.run(task.evaluation, self._tell, inside)
        if reason := self._switchboard.changed_option():
            flight.separate(reason)
        flight.obstacle = flight.obstacle or outcome.result.ordinary_reason or ""
        return outcome

    def _run_again(self, task: Task) -> Outcome:
        outcome = self._run(task, may_pause=False)
        if outcome.result.status != "failed":
            self._flight.separate("one failed beside others, and not alone")
        return outcome

    def _begin(self, task: Task) -> None:
        self._switchboard.install(self._outside)
        task.process_state = self._switchboard.fork(task.output.streams())
        if self._effects:
            self._effects.begin(task)
        self._resume(task)

    def _resume(self, task: Task, reply: Logs | None = None) -> None:
        flight = self._flight
        is_oldest = flight.is_oldest(task)
        if is_oldest and self._values and self._values.is_overdue:
            self._look_for_changes(by_oldest=False, may_put_off=False)
        if flight.is_alone(task):
            self._values = None  # Alone, it may change what it likes.
        if not self._switch(task, reply):
            self._look_for_changes(by_oldest=is_oldest, may_put_off=not is_oldest)
        if isinstance(task.state, AwaitsPass):
            self._scheduler.add(task, task.state)
        elif isinstance(task.state, Finished):
            self._finish(task, task.state.outcome)

    def _finish(self, task: Task, outcome: Outcome) -> None:
        self._scheduler.release(task)
        self._switchboard.install(self._outside)
        if outcome.result.status == "failed" and self._effects and task.had_company:
            task.state = AwaitsRetry()
            self._discard(task)
        self._flight.show_output()

    def _switch(self, task: Task, reply: Logs | None = None) -> bool:
        """Let it run. Returns whether it was quiet."""
        self._switchboard.install(task.process_state)
        was_quiet = False
        try:
            with self._flight.running(task):
                task.resume(reply)
            was_quiet = isinstance(task.state, AwaitsPass) and task.state.was_quiet
        finally:
            task.process_state = self._switchboard.take_out(was_quiet=was_quiet)
        return was_quiet

    def _look_for_changes(self, *, by_oldest: bool, may_put_off: bool) -> None:
        values = None if self._flight.abandoned else self._values
        if values and (reason := values.change(may_put_off=may_put_off)):
            self._flight.separate(reason)
        self._start_again(by_oldest=by_oldest)

    def _start_again(self, *, by_oldest: bool) -> None:
        """Only the oldest's changes stay. The others may also make more on their way out."""
        if not (tasks := self._flight.abandoned):
            return
        if self._values and by_oldest:
            self._values.accept()
        self._unwind(tasks)
        if self._values:
            self._values.restore()
        if not by_oldest:
            self._switchboard.restore_options()
        for task in tasks:
            self._discard(task)
            task.output.release()  # A log handler that it has made still writes there.
        self._flight.pending.extendleft(task.evaluation for task in reversed(tasks))
        tasks.clear()

    def _discard(self, task: Task) -> None:
        task.output.forget()
        if self._effects:
            self._effects.undo(task)

    def _unwind(self, tasks: list[Task]) -> None:
        self._replies = deque(pair for pair in self._replies if pair[0] not in tasks)
        for task in tasks:
            if task.is_live:
                self._switch(task)
            self._scheduler.release(task)

    def _close(self, error: type[BaseException]) -> None:
        flight = self._flight
        tasks = list(flight.live())
        for task in tasks:
            task.state = Unwinding(error if self._scheduler.has_trained(task) else Abandoned)
        with self._taking_turns():
            self._start_again(by_oldest=True)
            self._unwind(tasks)
        flight.end()
