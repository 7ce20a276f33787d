"""The evaluations in flight, oldest first, and the rules of precedence among them.

The oldest is always right, as long as the younger ones leave no trace. So a younger one waits for
its turn before it does what cannot be undone. When the oldest changes something that the younger
ones may have seen, they start again.
"""

import os
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax

from tpu_magic.common.notices import notify
from tpu_magic.evaluation.runner import Evaluation, Outcome
from tpu_magic.evaluation.together.output import Output
from tpu_magic.evaluation.together.task import Abandoned, Task

_JAX_CODE = os.path.dirname(jax.__file__) + os.sep


class Flight:
    def __init__(self) -> None:
        self.tasks: list[Task] = []  # Those whose outcomes have not been handed on.
        self.started = 0
        self.shared = ""  # Once this says what they share, new ones start only when alone.
        self.on_restart: Callable[[Task], None] = lambda task: None
        self._current: Task | None = None
        self._doomed: list[Task] = []
        self._unshown: deque[Task] = deque()  # The first one's output shows as it comes.
        self._last_delivered = -1

    def current(self) -> Task | None:
        """The one whose own code is running on this thread."""
        return self._current if self._current and self._current.is_running else None

    def output(self) -> Output | None:
        task = self.current()
        return task.output if task else None

    @contextmanager
    def running(self, task: Task | None) -> Iterator[None]:
        before, self._current = self._current, task
        try:
            yield
        finally:
            self._current = before

    def unfinished(self) -> list[Task]:
        return [task for task in self.tasks if task.outcome is None]

    def start(self, evaluation: Evaluation, run: Callable[[Task], Outcome]) -> Task:
        task = Task(self.started, evaluation, run)
        self.started += 1
        self.tasks.append(task)
        for other in self.tasks:
            other.last_beside = task.number
        self._unshown.append(task)
        if len(self._unshown) == 1:
            task.output.release()
        return task

    def deliver(self, task: Task) -> None:
        self.tasks.remove(task)
        self._last_delivered = max(self._last_delivered, task.number)

    def is_oldest(self, task: Task) -> bool:
        return bool(self.tasks) and self.tasks[0] is task

    def wait_for_turn(self, task: Task, shared: str | None = None) -> None:
        """From inside `task`: go on once all older ones have ended."""
        if task.ending is Abandoned:
            raise Abandoned
        if self.is_oldest(task):
            return
        if _is_tracing():  # The others would find themselves inside its trace.
            self.separate(f"they share {shared}", restart=True)
            raise Abandoned
        task.waits_for_turn, task.is_quiet = True, False
        task.waited_for = task.waited_for or shared
        task.pause()

    def separate(self, reason: str, *, restart: bool = False) -> None:
        """Start no more side by side. With `restart`, all but the oldest start again."""
        self.shared = self.shared or reason
        if not restart:
            return
        if self.tasks and self._last_delivered > self.tasks[0].number:
            self._last_delivered = -1
            notify(
                f"Some trials ended before trial {self.tasks[0].evaluation.trial}, although "
                f"{reason}. If their order matters, scan with `together=1, fresh=True`."
            )
        for task in self.tasks[1:]:
            task.ending = Abandoned
            self._doomed.append(task)
            self._unshown.remove(task)
            self.on_restart(task)
        del self.tasks[1:]

    def take_doomed(self) -> list[Task]:
        doomed, self._doomed = self._doomed, []
        return doomed

    def show_output(self) -> None:
        while self._unshown and self._unshown[0].outcome is not None:
            self._unshown.popleft()
            if self._unshown:
                self._unshown[0].output.release()

    def end(self) -> None:
        self.tasks.clear()
        while self._unshown:
            self._unshown.popleft().output.release()


def _is_tracing() -> bool:
    return any(f.f_code.co_filename.startswith(_JAX_CODE) for f, _ in traceback.walk_stack(None))
