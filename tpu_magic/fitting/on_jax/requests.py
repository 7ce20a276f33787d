"""A pass as a request: programs, state and rows. And running one by itself."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tpu_magic.data.batches import Block
from tpu_magic.fitting.engine import Logs, Phase, Progress
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.frozen import take_back
from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.state import Placement, Variables, with_types


@dataclass(frozen=True)
class Call:
    """Steps of one shape: a line of row numbers for each, or without `rows`, one batch."""

    program: Program
    constants: Any
    variables: Variables  # The program's state.
    frozen: list[jax.Array]
    data: Any
    rows: Block | None


@dataclass(frozen=True)
class Request:
    phase: Phase
    # Over a resident table, a list. Otherwise batches that are read as the pass goes.
    calls: list[Call] | Iterator[Call]
    programs: list[Program]  # All that its `fit` is known to need, this phase's main one first.
    variables: Variables  # Over a resident table, those of each call.
    blank_metrics: list[Any]
    is_stock: bool  # Whether the model has nothing but Keras's own parts.
    progress: Progress | None
    changing: Callable[[], Iterable[Any]]  # Gives the variables that are not frozen.
    table: Hashable = None  # Equal for resident tables of the same content.
    shared: Hashable = None  # Equal for frozen weights of the same content.
    frozen: Sequence[jax.Array] = ()  # All that its model holds apart from the state.


# Set by something that gathers the requests of several evaluations. It returns the logs once
# the pass has run, or None if the caller is to run the pass alone.
gatherer: ContextVar[Callable[[Request], Logs | None] | None] = ContextVar("gatherer", default=None)


class Alone:
    """Runs the requests of one model, on all devices."""

    def __init__(self, placement: Placement) -> None:
        self.compile_seconds = 0.0
        self._placement = placement
        self._announced: set[Program] = set()
        self._ready: dict[Program, tuple[jax.stages.Compiled, Any]] = {}

    def announce(self, programs: Iterable[Program]) -> None:
        """Start compiling these, side by side."""
        for program in programs:
            if program not in self._announced:
                self._announced.add(program)
                with self.compiling():
                    compiler().request(program, self._placement)

    def run(self, request: Request) -> Logs:
        """The logs of the finished pass. A device reports a failure only to one who waits."""
        self.announce(request.programs)
        weights: Any = ()
        metrics, progress = request.blank_metrics, request.progress
        done = 0
        logs: Logs = {}
        for call in request.calls:
            compiled, constants = self.ready(call)
            if call.program.donates:
                take_back(call.variables)
            *weights, _ = call.variables.read()
            for rows, count in _strides(call):
                earlier = logs
                logs, weights, metrics = compiled(
                    constants,
                    tuple(weights),
                    metrics,
                    (call.data, call.frozen),
                    rows,
                    np.int32(count),
                )
                call.variables.write((*weights, metrics))
                # Stay one call ahead of the device: enough to keep it fed, and to stop on request.
                jax.block_until_ready(earlier)
                if progress and done:
                    progress(done - 1, earlier)
                done += count
        jax.block_until_ready((logs, weights))
        if progress:
            progress(done - 1, logs)
        return logs

    def ready(self, call: Call) -> tuple[jax.stages.Compiled, Any]:
        """The call's compiled program, and its constants on the devices."""
        if call.program not in self._ready:
            with self.compiling():
                constants = jax.device_put(with_types(call.constants), self._placement.replicated)
                compiled = compiler().compiled(call.program, self._placement)
                self._ready[call.program] = compiled, constants
        return self._ready[call.program]

    @contextmanager
    def compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - started


def _strides(call: Call) -> Iterator[tuple[Block | None, int]]:
    """The rows for each run of the program, and how many of their lines count."""
    if call.rows is None:
        yield None, 1
        return
    stride = call.program.stride
    for start in range(0, len(call.rows), stride):
        lines = call.rows[start : start + stride]
        rows = np.zeros((stride, lines.shape[1]), np.int32)
        rows[: len(lines)] = lines
        yield rows, len(lines)
