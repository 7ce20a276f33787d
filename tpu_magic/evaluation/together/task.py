"""An evaluation that can pause, and the states that it goes through.

Greenlets stay on the cell's thread, which interrupts, a notebook's output and the scope all need.
"""

import contextvars
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from greenlet import getcurrent, greenlet

from tpu_magic.common.activity import Activity
from tpu_magic.evaluation.runner import Evaluation, Outcome
from tpu_magic.evaluation.together.output import Output
from tpu_magic.evaluation.together.process_state import ProcessState
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.requests import Work
from tpu_magic.fitting.on_jax.widths import Widths


class Abandoned(BaseException):
    """Unwinds an evaluation that will start again, or that the scan no longer needs."""


class Executing:
    pass


class Position(NamedTuple):
    """How far an evaluation is in a stream that others may read too."""

    stream: int  # The id of the one that it trains on.
    chunk: int  # In the order in which all chunks were read.


@dataclass(slots=True)
class AwaitsPass:
    work: Work
    widths: Widths  # Of its training program, on all devices.
    was_quiet: bool  # Whether only Keras's code and ours has run since its last pass.
    position: Position | None
    logs: Logs | None = None  # The scheduler sets them, if it runs the work in a lane.


class AwaitsTurn:
    """The task has to train by itself, and does so once the older ones have ended."""


class AwaitsRetry:
    """The task has failed beside others, and runs once more when none of them is left."""


@dataclass(frozen=True)
class Finished:
    outcome: Outcome


@dataclass(frozen=True)
class Unwinding:
    error: type[BaseException]


TaskState = Executing | AwaitsPass | AwaitsTurn | AwaitsRetry | Finished | Unwinding


@dataclass
class Clock:
    """The corrections that turn the time an evaluation took into its share of the scan's time."""

    paused: float = 0.0
    paused_in_fit: float = 0.0
    # The seconds that are its share of what was done for its groups while it was paused.
    shares: dict[Activity, float] = field(default_factory=lambda: defaultdict(float))

    def corrected(self, outcome: Outcome) -> Outcome:
        training, compiling = self.shares[Activity.TRAINING], self.shares[Activity.COMPILING]
        result = outcome.result
        result = replace(
            result,
            duration=result.duration - self.paused + training + compiling,
            train_seconds=max(result.train_seconds - self.paused_in_fit, 0) + training,
            compile_seconds=result.compile_seconds + compiling,
        )
        return replace(outcome, result=result)


class Task:
    """One attempt at an evaluation. `number` is its place in the order of one at a time.

    The runner calls `resume`, which returns when the task's greenlet calls `pause` or ends:

        task.resume()  # Runs the model function up to its first pass: the state is AwaitsPass.
        task.resume()  # `pause` returns, and `fit` goes on to its next pass.
    """

    process_state: ProcessState  # Its own, as of its last turn. The runner sets it.

    def __init__(
        self, number: int, evaluation: Evaluation, output: Output, run: Callable[["Task"], Outcome]
    ) -> None:
        self.number, self.evaluation, self.output = number, evaluation, output
        self.state: TaskState = Executing()
        self.clock = Clock()
        self.had_company = False  # Whether one that is still needed has run beside it.
        self.has_trained = False
        self._run = run
        self._greenlet = greenlet(self._main)
        self._greenlet.gr_context = contextvars.copy_context()

    @property
    def is_live(self) -> bool:
        """Whether its function has been called, and has not ended."""
        return bool(self._greenlet)

    @property
    def is_current(self) -> bool:
        """False on another thread, too."""
        return getcurrent() is self._greenlet

    def resume(self) -> None:
        """Start it or go on with it, until it pauses or ends."""
        self._greenlet.switch()

    def pause(self, state: AwaitsPass | AwaitsTurn, *, is_in_fit: bool) -> None:
        """Switch from the task's greenlet to the runner."""
        self.stop_if_unwinding()
        self.state, started = state, time.perf_counter()
        self._greenlet.parent.switch()
        seconds = time.perf_counter() - started
        self.clock.paused += seconds
        self.clock.paused_in_fit += seconds if is_in_fit else 0
        self.stop_if_unwinding()
        self.state = Executing()

    def stop_if_unwinding(self) -> None:
        """Raise in the task's greenlet. Called often, because the function may catch the error."""
        if isinstance(self.state, Unwinding):
            raise self.state.error

    def _main(self) -> None:
        try:
            outcome = self._run(self)
            self.stop_if_unwinding()
            self.state = Finished(self.clock.corrected(outcome))
        except BaseException:
            if not isinstance(self.state, Unwinding):
                raise
