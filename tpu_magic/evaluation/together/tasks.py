"""Evaluations that can pause, in the order in which they would run one at a time.

The oldest sees what it would see alone, as long as the younger ones leave no trace. So at the
first sign that they share something, the younger ones are abandoned, and start again alone.
The oldest one's output shows as it comes. Every other one's is kept until its turn.

Greenlets stay on the cell's thread, which interrupts, a notebook's output and the scope all need.
"""

import contextvars
import logging
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any, TextIO

from greenlet import getcurrent, greenlet

from tpu_magic.common.activity import Activity
from tpu_magic.common.notices import muted
from tpu_magic.common.patching import patched
from tpu_magic.evaluation.runner import Evaluation, Outcome
from tpu_magic.evaluation.together.process_state import ProcessState


class Abandoned(BaseException):
    """Unwinds an evaluation that will start again, or that the scan no longer needs."""


class Task:
    """An evaluation in a greenlet. `number` is its place in the order of one at a time.

    The runner switches to the greenlet, and goes on when that calls `pause` or ends:

        task.prepare(run)
        task.greenlet.switch()  # Runs the model function up to its first pass over the data.
        task.greenlet.switch()  # `pause` returns, and `fit` goes on to its next pass.

    One that has no attempt, as after it was abandoned, starts when all others have ended.
    """

    process_state: ProcessState  # Its own, as of its last turn. The runner sets it.

    def __init__(self, number: int, evaluation: Evaluation) -> None:
        self.number, self.evaluation = number, evaluation
        self.greenlet = greenlet()
        self.outcome: Outcome | None = None
        self.output: deque[Callable[[], object]] = deque()  # The calls that will show it.
        self.unwinds_with: type[BaseException] | None = None
        # Whether it is paused for a pass. Otherwise a paused one waits for all older ones to end.
        self.awaits_pass = False
        self.is_quiet = False  # Whether only Keras's code and ours has run since its last pass.
        self.had_company = False  # Whether one that is still needed has run beside this attempt.
        self.has_trained = self.has_had_a_lane = self.has_failed = False

    def prepare(self, run: Callable[["Task"], Outcome]) -> None:
        """Make the greenlet for an attempt."""
        self.greenlet = greenlet(partial(self._main, run))
        self.greenlet.gr_context = contextvars.copy_context()
        # The seconds that are its share of what was done for its groups while it was paused.
        self.shares: dict[Activity, float] = defaultdict(float)
        self._paused = self._paused_in_fit = 0.0

    @property
    def has_attempt(self) -> bool:
        return self.is_live or self.outcome is not None

    @property
    def is_live(self) -> bool:
        """Whether its function has been called, and has not ended."""
        return bool(self.greenlet)

    def pause(self, *, for_a_pass: bool, is_in_fit: bool) -> None:
        """Switch from the task's greenlet to the runner."""
        self.awaits_pass, started = for_a_pass, time.perf_counter()
        self.greenlet.parent.switch()
        self.awaits_pass, seconds = False, time.perf_counter() - started
        self._paused += seconds
        self._paused_in_fit += seconds if is_in_fit else 0
        self.stop_if_unwinding()

    def stop_if_unwinding(self) -> None:
        """Raise in the task's greenlet. Called often, because the function may catch the error."""
        if self.unwinds_with:
            raise self.unwinds_with

    def _main(self, run: Callable[["Task"], Outcome]) -> None:
        try:
            outcome = run(self)
            self.stop_if_unwinding()
            self.outcome = self._with_own_times(outcome)
        except BaseException:
            if not self.unwinds_with:
                raise

    def _with_own_times(self, outcome: Outcome) -> Outcome:
        """Turn the time that the evaluation took into its share of the scan's time."""
        training, compiling = self.shares[Activity.TRAINING], self.shares[Activity.COMPILING]
        result = outcome.result
        result = replace(
            result,
            duration=result.duration - self._paused + training + compiling,
            train_seconds=max(result.train_seconds - self._paused_in_fit, 0) + training,
            compile_seconds=result.compile_seconds + compiling,
        )
        return replace(outcome, result=result)


class TaskQueue:
    """The tasks in flight, oldest first, and why they must go one at a time, if so."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []  # Submitted, and their outcomes not yet handed on.
        self.submitted = 0
        self.reason = ""  # Why they go one at a time from now on.
        self.obstacle = ""  # Why the first that had to train by itself did.
        self.running: Task | None = None
        self._unshown: deque[Task] = deque()  # The first one's output shows as it comes.

    def current(self) -> Task | None:
        """The task whose own code is running. None on another thread."""
        return self.running if self.running and self.running.greenlet is getcurrent() else None

    def first_live(self) -> Task | None:
        return next((task for task in self.tasks if task.is_live), None)

    def is_oldest(self, task: Task) -> bool:
        return self.tasks[0] is task

    def is_alone(self, task: Task) -> bool:
        """Whether what it does can matter to no other that has run, nor to a retry of its own."""
        others = (other for other in self.tasks if other is not task)
        return not task.had_company and not any(other.has_attempt for other in others)

    def add(self, evaluation: Evaluation) -> Task:
        task = Task(self.submitted, evaluation)
        self.submitted += 1
        self.tasks.append(task)
        self._unshown.append(task)
        return task

    def go_one_at_a_time(self, reason: str) -> None:
        """Start no more side by side. Started tasks keep their work, and go on one by one."""
        self.reason = self.reason or reason

    def abandon_younger(self, reason: str) -> None:
        """Abandon all but the oldest. It never pauses: if called in a younger one, it raises."""
        self.go_one_at_a_time(reason)
        for task in self.tasks[1:]:
            task.outcome, task.unwinds_with = None, Abandoned
        self.tasks[0].had_company = False
        if (current := self.current()) and not self.is_oldest(current):
            current.stop_if_unwinding()

    @contextmanager
    def ordering_output(self) -> Iterator[None]:
        """For a block, keep what tasks log and display from showing out of turn."""
        ways: list[tuple[Any, str]] = [(logging.Logger, "callHandlers")]
        ipython = sys.modules.get("IPython")
        if ipython and (shell := ipython.get_ipython()):
            ways += [(shell.display_pub, "publish"), (shell.display_pub, "clear_output")]
        with ExitStack() as stack:
            stack.callback(self.show_output, is_over=True)
            for owner, name in ways:
                stack.enter_context(patched(owner, name, self._in_turn(getattr(owner, name))))
            yield

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """The block in which a younger task runs. Its prints wait for its turn.

        Its notices are only recorded: if it starts again they are dropped, but would count as said.
        """
        stdout, stderr = (_Stream(one, self._in_turn) for one in (sys.stdout, sys.stderr))
        with redirect_stdout(stdout), redirect_stderr(stderr), muted():
            yield

    def show_output(self, *, is_over: bool = False) -> None:
        """Show what was kept, up to and including the first task that has not ended."""
        while self._unshown:
            task = self._unshown[0]
            while task.output:
                task.output.popleft()()
            if not (task.outcome or is_over):
                return
            self._unshown.popleft()

    def _in_turn(self, show: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            task = self.current()
            if task is None or task is self._unshown[0]:
                return show(*args, **kwargs)
            task.output.append(partial(show, *args, **kwargs))
            return len(args[0]) if args and isinstance(args[0], str) else None  # As `write` does.

        return call


class _Stream:
    """Stands in for a text stream, and passes its writing through `wrap`."""

    def __init__(self, real: TextIO, wrap: Callable[[Any], Callable[..., Any]]) -> None:
        self._real = real
        self.write = wrap(real.write)
        self.writelines = lambda lines: self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
