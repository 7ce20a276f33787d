"""The runner: it starts evaluations, lets them take turns, and hands their outcomes on."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tpu_magic.evaluation.runner import Evaluation, Listener, Outcome, Setup
from tpu_magic.evaluation.together.file_guard import FileGuard
from tpu_magic.evaluation.together.flight import Flight
from tpu_magic.evaluation.together.inside import Inside
from tpu_magic.evaluation.together.output import routing
from tpu_magic.evaluation.together.process_state import Switchboard
from tpu_magic.evaluation.together.room import Room
from tpu_magic.evaluation.together.scheduler import Scheduler
from tpu_magic.evaluation.together.task import Abandoned, Task
from tpu_magic.evaluation.together.value_guard import ValueGuard
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.stacks import Stacks
from tpu_magic.fitting.on_jax.state import Placement

# Until the older ones have ended, an evaluation may still have to start again. But a kill would
# lose its outcome, so that is held back for no longer than this.
_HOLDING_SECONDS = 20


class TogetherRunner:
    def __init__(self, setup: Setup, listener: Listener, device: str) -> None:
        self.device = device
        asked = None if setup.together == "auto" else setup.together
        placement = Placement()
        self._is_guarded = asked is None
        self._flight = Flight()
        self._stacks = Stacks(placement)
        self._scheduler = Scheduler(placement, self._stacks, asked)
        self._room = Room(placement, asked)
        self._files = FileGuard(self._flight) if self._is_guarded else None
        self._values = ValueGuard(setup, self._flight, watches_objects=self._is_guarded)
        self._inside = Inside(setup, listener, self._flight, self._scheduler, self._files)
        self._switchboard = Switchboard()
        self._queued: deque[Evaluation] = deque()  # Submitted, and to start one at a time.
        self._replies: deque[tuple[Task, Logs | None]] = deque()

    @contextmanager
    def opened(self) -> Iterator["TogetherRunner"]:
        with ExitStack() as stack:
            stack.enter_context(self._stacks.in_use())
            stack.enter_context(routing(self._flight.output))
            if self._files:
                stack.enter_context(self._files.watching())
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
        reason = self._flight.shared
        if self.together == 1:
            reason = reason or self._scheduler.reason or self._inside.obstacle
        if not reason or self._flight.started + len(self._queued) < 2:
            return ""
        which = "Trials" if self.together == 1 else "Some trials"
        return f"{which} ran one at a time, because {reason}."

    @property
    def has_room(self) -> bool:
        flight = self._flight
        if not flight.tasks and not self._queued:
            return True
        if flight.shared or self._queued or self._replies or self._deliverable():
            return False
        return not flight.tasks[0].waits_for_turn and self._room.admits(flight.unfinished())

    def submit(self, evaluation: Evaluation) -> None:
        with self._taking_turns():
            if self._flight.tasks and not self._flight.shared:
                self._values.admit(evaluation)
            if self._queued or (self._flight.tasks and self._flight.shared):
                self._queued.append(evaluation)
            else:
                self._start(evaluation)

    def wait(self) -> tuple[int, Outcome]:
        flight = self._flight
        with self._taking_turns():
            while (task := self._deliverable()) is None or task.outcome is None:
                if not flight.tasks:
                    self._start(self._queued.popleft())
                elif flight.tasks[0].waits_for_turn:
                    self._resume(flight.tasks[0])
                elif self._replies:
                    self._resume(*self._replies.popleft())
                else:
                    self._switchboard.install(self._outside)
                    self._replies.extend(self._scheduler.step())
                    self._room.training_went_on()
        flight.deliver(task)
        if not flight.tasks:
            self._room.training_went_on()
        return task.evaluation.key, task.outcome

    def _deliverable(self) -> Task | None:
        tasks, due = self._flight.tasks, time.monotonic() - _HOLDING_SECONDS
        for task in tasks:
            if task.outcome and (task is tasks[0] or not self._is_guarded or task.ended_at < due):
                return task
        return None

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        self._outside = self._switchboard.save()
        self._inside.streams = self._outside.streams
        try:
            yield
        finally:
            self._switchboard.install(self._outside)

    def _start(self, evaluation: Evaluation) -> None:
        self._switchboard.install(self._outside)
        task = self._flight.start(evaluation, self._inside.run)
        task.state = self._switchboard.fork(task.output.streams())
        if self._files:
            self._files.start(task)
        self._resume(task)

    def _resume(self, task: Task, reply: Logs | None = None) -> None:
        self._values.before(task)
        self._restart_doomed()
        if task.ending:
            return
        self._switchboard.install(task.state)
        try:
            with self._flight.running(task):
                task.resume(reply)
            self._values.after(task)
        finally:
            if not task.is_quiet:
                task.state = self._switchboard.save()
        if self._files and not task.is_quiet:
            self._files.take_in_imports()
        self._restart_doomed()
        if not task.is_paused:
            self._release(task)
            self._switchboard.install(self._outside)
            self._flight.show_output()

    def _restart_doomed(self) -> None:
        if doomed := self._flight.take_doomed():
            with self._values.undoing():
                self._unwind(doomed)
            self._queued.extendleft(task.evaluation for task in reversed(doomed))

    def _unwind(self, tasks: list[Task]) -> None:
        self._scheduler.drop(tasks)
        self._replies = deque(pair for pair in self._replies if pair[0] not in tasks)
        for task in tasks:
            if task.is_paused:
                self._switchboard.install(task.state)
                try:
                    with self._flight.running(task):
                        task.resume()
                finally:
                    self._switchboard.save()
            self._release(task)

    def _release(self, task: Task) -> None:
        while task.variables:
            self._stacks.release(list(task.variables.popitem()[1]))

    def _close(self, ending: type[BaseException]) -> None:
        tasks = self._flight.unfinished()
        for task in tasks:
            task.ending = task.ending or (ending if task.has_trained else Abandoned)
        with self._taking_turns():
            self._unwind(tasks)
        self._flight.end()
