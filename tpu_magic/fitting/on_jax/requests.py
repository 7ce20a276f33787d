"""Running programs on a model's variables: for their outputs, or as a pass's request."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from tpu_magic.common.activity import Activity, doing
from tpu_magic.data.batches import Batches, Block
from tpu_magic.data.table import Table
from tpu_magic.fitting.device_memory import drop_tables, is_out_of_memory
from tpu_magic.fitting.engine import Phase, StepListener, StepLogs
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.cutting import StepPart
from tpu_magic.fitting.on_jax.frozen import digests_of, take_back
from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.steps import Step
from tpu_magic.upstream.keras_variables import set_values, values_of


class Plan:
    """A program for a part of a step, with what it takes of one model."""

    def __init__(self, program: Program, step: Step, part: StepPart, placement: Placement) -> None:
        self.program, self.constants, self.placement = program, step.constants, placement
        self.variables = Variables([step.weights[place] for place in part.moving], step.metrics)
        self.frozen = [step.weights[place] for place in part.frozen]
        self.compiled: Callable[..., Any] | None = None

    def compile(self) -> Callable[..., Any]:
        """For this model alone, with its constants on the devices."""
        constants = self.placement.put_everywhere(self.constants)
        self.compiled = partial(compiler().compiled(self.program, self.placement), constants)
        return self.compiled

    def strides(self, rows: Block) -> list[Block]:
        """The lines for each run of the program."""
        stride = self.program.stride
        return [rows[start : start + stride] for start in range(0, len(rows), stride)]

    def start(self, table: Any, lines: Block) -> StepLogs:
        """One run. It sets the variables and gives the logs, which may still be under way."""
        rows = np.zeros((self.program.stride, lines.shape[1]), np.int32)
        rows[: len(lines)] = lines
        if self.program.donates:
            take_back(self.variables)
        run, data = self.compiled or self.compile(), (table, values_of(self.frozen))
        logs, *state = run(*self.variables.read(), data, rows, np.int32(len(lines)))
        self.variables.write(state)
        return logs


def outputs_of(blocks: Iterable[tuple[Plan, Table, Block]]) -> Iterator[Any]:
    """The NumPy outputs for each line of row numbers, from programs that collect them."""
    earlier: Iterator[Any] = iter(())
    for plan, table, block in blocks:
        for lines in plan.strides(block):
            rows = plan.program.layout.pack(table.take(lines.ravel()))
            in_order = np.arange(lines.size, dtype=np.int32).reshape(lines.shape)
            outputs = plan.start(plan.placement.put_everywhere(rows), in_order)
            jax.copy_to_host_async(outputs)
            yield from earlier
            earlier = _each_batch(outputs, len(lines))
    yield from earlier


def _each_batch(outputs: Any, count: int) -> Iterator[Any]:
    arrays, structure = jax.tree.flatten(outputs)
    for parts in zip(*(np.asarray(array)[:count] for array in arrays), strict=True):
        yield jax.tree.unflatten(structure, parts)


@dataclass(frozen=True)
class Call:
    """Steps of one shape: a line of row numbers for each."""

    plan: Plan
    data: Any  # A resident table, or a chunk's table on the host.
    rows: Block

    @property
    def program(self) -> Program:
        return self.plan.program

    @property
    def frozen(self) -> list[jax.Array]:
        return values_of(self.plan.frozen)


@dataclass(frozen=True)
class Request:
    """One pass of one model. A resident table is its only chunk."""

    phase: Phase
    batches: Batches
    chunks: Iterable[Any]  # Lazy: another evaluation's chunks may serve in their place.
    calls: Callable[[Any], list[Call]]  # For a chunk.
    programs: list[Program]  # All that its `fit` is known to need.
    blank_metrics: list[Any]
    is_stock: bool  # Whether the model has nothing but Keras's own parts.
    progress: StepListener | None
    changing: Callable[[], Iterable[Any]]  # Gives the variables that are not frozen.
    table: Hashable = None  # Equal for resident tables of the same content. None for others.


@dataclass(eq=False)
class Work:
    """The calls of one chunk of a request."""

    request: Request
    calls: list[Call]
    is_first: bool  # Whether the metrics start blank.

    @property
    def program(self) -> Program:
        return self.calls[0].program

    @property
    def variables(self) -> Variables:
        return self.calls[0].plan.variables

    @property
    def steps(self) -> int:
        return sum(len(call.rows) for call in self.calls)

    @property
    def table(self) -> Hashable:
        """Equal for those that read the same rows."""
        return self.request.table or id(self.calls[0].data)

    @cached_property
    def shared(self) -> Hashable:
        """Equal for those that read frozen weights of the same content, as lanes must."""
        return frozenset(digests_of(call.plan.frozen) for call in self.calls)


class TablesDropped(Exception):
    """The pass ran out of memory, and changed nothing. It may succeed on chunks."""


class Executor:
    """Runs the passes of one model, with each batch split among the devices.

    A scan puts a subclass in `executor_type`, which lets several models share the devices.

        executor = executor_type.get()(placement)
        executor.expect(programs)
        logs = executor.run(request)
    """

    may_share = False  # Whether a pass may run in a lane, beside those of other models.

    def __init__(self, placement: Placement) -> None:
        self.compile_seconds = 0.0
        self._placement = placement
        self._logs: StepLogs = {}  # Those of the last call, which may still be running.
        self._steps = 0

    def expect(self, programs: Iterable[Program]) -> None:
        """Start compiling these, side by side."""
        with self.compiling():
            for program in programs:
                compiler().request(program, self._placement)

    def run(self, request: Request) -> StepLogs:
        """The logs of the finished pass. A device reports a failure only to one who waits."""
        self._logs, self._steps = {}, 0
        for number, chunk in enumerate(self._chunks(request)):
            self._run_chunk(Work(request, request.calls(chunk), is_first=number == 0))
        jax.block_until_ready(self._logs)
        if request.progress:
            request.progress(self._steps - 1, self._logs)
        return self._logs

    @contextmanager
    def compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        with doing(Activity.COMPILING):
            yield
        self.compile_seconds += time.perf_counter() - started

    def _chunks(self, request: Request) -> Iterable[Any]:
        return request.chunks

    def _run_chunk(self, work: Work) -> None:
        if work.request.table is None:  # It runs on while the next chunk is read.
            self._start(work)
            return
        before = work.variables.read()
        try:
            jax.block_until_ready(self._start(work))
        except Exception as error:
            is_intact = not any(array.is_deleted() for array in jax.tree.leaves(before))
            if not (is_out_of_memory(error) and is_intact and drop_tables()):
                raise
            work.variables.write(before)
            raise TablesDropped from error

    def _start(self, work: Work) -> Any:
        """Returns the logs and the state, which the devices may still be computing."""
        request, table = work.request, work.calls[0].data
        if request.table is None:
            table = self._placement.put_everywhere(table)
        if work.is_first:
            set_values(work.variables.groups[-1], request.blank_metrics)
        for call in work.calls:
            if not call.plan.compiled:
                Executor.expect(self, [call.program, *request.programs])
                with self.compiling():
                    call.plan.compile()
            for lines in call.plan.strides(call.rows):
                earlier, self._logs = self._logs, call.plan.start(table, lines)
                # Stay one call ahead of the device: enough to keep it fed, and to stop on request.
                jax.block_until_ready(earlier)
                if request.progress and self._steps:
                    request.progress(self._steps - 1, earlier)
                self._steps += len(lines)
        return self._logs, work.variables.read()


executor_type: ContextVar[Callable[[Placement], Executor]] = ContextVar(
    "executor type", default=Executor
)
