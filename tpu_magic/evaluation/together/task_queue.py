"""The evaluations in flight, oldest first, and the rule that keeps them right.

The oldest sees what it would see one at a time, as long as the younger ones leave no trace. So at
the first sign that they share something, the younger ones are abandoned, and start again alone.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from tpu_magic.evaluation.runner import Evaluation, Outcome
from tpu_magic.evaluation.together.output import Output
from tpu_magic.evaluation.together.task import Abandoned, Finished, Task, Unwinding


class TaskQueue:
    """The tasks in the order in which they would run one at a time, and why they must, if so."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []  # Started, and their outcomes not yet handed on.
        self.abandoned: list[Task] = []  # The runner has yet to unwind them.
        self.pending: deque[Evaluation] = deque()  # Submitted, and to start one at a time.
        self._started = 0
        # Whether each evaluation that has fitted did so in a lane, by its key.
        self.in_lanes: dict[int, bool] = {}
        self.programs: set[object] = set()
        # The one that reads each stream that only one can, by the stream's id.
        self.readers: dict[int, WeakSet[Task]] = {}
        self.reason = ""  # Why they go one at a time from now on.
        self.obstacle = ""  # Why the first that had to train by itself did.
        self._current: Task | None = None
        self._unshown: deque[Task] = deque()  # The first one's output shows as it comes.

    def current(self) -> Task | None:
        """The task whose own code is running on this thread."""
        return self._current if self._current and self._current.is_current else None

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

    def live(self) -> Iterator[Task]:
        return (task for task in self.tasks if task.is_live)

    def is_oldest(self, task: Task) -> bool:
        return bool(self.tasks) and self.tasks[0] is task

    def is_alone(self, task: Task) -> bool:
        """Whether what it does can matter to no other that has run, nor to a retry of its own."""
        return self.tasks == [task] and not task.had_company

    def start(self, evaluation: Evaluation, run: Callable[[Task], Outcome]) -> Task:
        task = Task(self._started, evaluation, Output(), run)
        self._started += 1
        for other in self.live():
            other.had_company = task.had_company = True
        self.tasks.append(task)
        self._unshown.append(task)
        self.show_output()
        return task

    def retry_oldest(self, run: Callable[[Task], Outcome]) -> Task:
        failed = self.tasks[0]
        task = Task(failed.number, failed.evaluation, failed.output, run)
        self.tasks[0] = self._unshown[self._unshown.index(failed)] = task
        return task

    def go_one_at_a_time(self, reason: str) -> None:
        """Start no more side by side. Started tasks keep their work, and go on one by one."""
        self.reason = self.reason or reason

    def abandon_younger(self, reason: str) -> None:
        """Abandon all but the oldest. It never pauses: if called in a younger one, it raises."""
        self.go_one_at_a_time(reason)
        for task in self.tasks[1:]:
            task.state = Unwinding(Abandoned)
            self.abandoned.append(task)
        del self.tasks[1:]
        self._unshown = deque(task for task in self._unshown if task not in self.abandoned)
        for oldest in self.tasks:
            oldest.had_company = False
        if (current := self.current()) and not self.is_oldest(current):
            current.stop_if_unwinding()

    def show_output(self) -> None:
        while self._unshown:
            self._unshown[0].output.release()
            if not isinstance(self._unshown[0].state, Finished):
                return
            self._unshown.popleft()

    def note(self, schedulers_reason: str) -> str:
        """The summary's line on why evaluations ran one at a time. Empty if few did."""
        fitted, alone = len(self.in_lanes), list(self.in_lanes.values()).count(False)
        is_most = 2 * alone > fitted
        if self._started + len(self.pending) < 2 or not (is_most or (self.reason and fitted)):
            return ""
        reason = self.reason or schedulers_reason or self.obstacle
        if not reason and 2 * len(self.programs) > alone:
            reason = (
                "their architectures, optimizers or batch sizes differ. Trials go together if "
                "only rates, regularisation factors and epochs do"
            )
        too_few = "too few were ready at once to repay compiling a call for several"
        which = "Trials" if alone == fitted else "Most trials" if is_most else "Some trials"
        return f"{which} ran one at a time, because {reason or too_few}."

    def end(self) -> None:
        self.tasks.clear()
        while self._unshown:
            self._unshown.popleft().output.release()
