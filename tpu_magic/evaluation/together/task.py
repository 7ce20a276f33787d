"""An evaluation that can pause.

Greenlets stay on the cell's thread, which interrupts, a notebook's output and the scope all need.
"""

import contextvars
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from greenlet import getcurrent, greenlet

from tpu_magic.evaluation.runner import Evaluation, Outcome
from tpu_magic.evaluation.together.output import Output
from tpu_magic.evaluation.together.process_state import ProcessState
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.requests import Request
from tpu_magic.fitting.on_jax.state import Variables
from tpu_magic.fitting.on_jax.widths import Widths


class Abandoned(BaseException):
    """Unwinds an evaluation that will start again, or that the scan no longer needs."""


@dataclass
class Clock:
    """From the time that an evaluation took, to its share of the scan's time."""

    paused: float = 0.0
    paused_in_fit: float = 0.0
    training: float = 0.0  # Its shares of what was done for its groups while it was paused.
    compiling: float = 0.0

    def corrected(self, outcome: Outcome) -> Outcome:
        result = outcome.result
        result = replace(
            result,
            duration=result.duration - self.paused + self.training + self.compiling,
            train_seconds=max(result.train_seconds - self.paused_in_fit, 0) + self.training,
            compile_seconds=result.compile_seconds + self.compiling,
        )
        return replace(outcome, result=result)


class Task:
    state: ProcessState

    def __init__(
        self, number: int, evaluation: Evaluation, run: Callable[["Task"], Outcome]
    ) -> None:
        self.number = number  # In the order of starting.
        self.last_beside = number  # The last that started while it was in flight.
        self.evaluation = evaluation
        self.output = Output()
        self.clock = Clock()
        self.outcome: Outcome | None = None
        self.ended_at = 0.0
        # What it waits for: a pass, or else its turn, which comes when all older ones have ended.
        self.request: Request | None = None
        self.waits_for_turn = False
        self.waited_for: str | None = None  # The shared thing for which it has needed its turn.
        self.widths: Widths | None = None  # Those of the program that it last trained with.
        self.expected: Widths | None = None  # And of the one that it last asked for.
        self.lane = 0
        self.has_trained = False
        self.variables: dict[int, Variables] = {}  # Those that may be in a stack.
        self.is_in_fit = False
        self.asked_in_epoch = False  # If an epoch ends without, `fit` is on the ordinary path.
        self.has_own_callbacks = False
        # Whether only Keras's code and ours has run since it last went on.
        self.is_quiet = False
        self.ending: type[BaseException] | None = None
        self._run = run
        self._greenlet = greenlet(self._main)
        self._greenlet.gr_context = contextvars.copy_context()

    @property
    def is_paused(self) -> bool:
        return bool(self._greenlet)

    @property
    def is_running(self) -> bool:
        """False on another thread, too."""
        return getcurrent() is self._greenlet

    def resume(self, reply: Logs | None = None) -> None:
        """Start it or go on with it, until it pauses or ends."""
        self.request, self.waits_for_turn = None, False
        self._greenlet.switch(reply)

    def pause(self) -> Logs | None:
        """From inside. Returns what `resume` is given."""
        started = time.perf_counter()
        reply = None if self.ending else self._greenlet.parent.switch()
        seconds = time.perf_counter() - started
        self.clock.paused += seconds
        if self.is_in_fit:
            self.clock.paused_in_fit += seconds
        if self.ending:  # Also at each later pause, in case the function has caught it.
            raise self.ending
        return reply

    def _main(self, _: Any) -> None:
        try:
            outcome = self._run(self)
        except BaseException:
            if self.ending is None:
                raise
        else:
            self.outcome, self.ended_at = self.clock.corrected(outcome), time.monotonic()
        finally:
            self.is_quiet = False
