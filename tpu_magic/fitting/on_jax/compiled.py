"""The fast path on JAX: from a model and its feeds to the request for each pass."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from tpu_magic.data.table import Batch
from tpu_magic.fitting.array_feeds import ArrayFeed
from tpu_magic.fitting.device_memory import drop_tables, is_out_of_memory
from tpu_magic.fitting.engine import MAX_STEPS_IN_A_CALL, Logs, Phase, Progress
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.on_jax.on_cpu import LoopForm, loop_form
from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.requests import Alone, Call, Request, gatherer
from tpu_magic.fitting.on_jax.resident import Layout, ResidentRows
from tpu_magic.fitting.on_jax.state import Placement, Variables, shape_of
from tpu_magic.fitting.on_jax.steps import Steps
from tpu_magic.fitting.on_jax.tracing import Step
from tpu_magic.upstream.keras_variables import values_of


@dataclass
class _Plan:
    """How the steps of one batch size run over a resident table."""

    constants: Any
    form: LoopForm
    in_a_loop: Program
    singly: Program

    @property
    def program(self) -> Program:
        return self.in_a_loop if self.form.looped else self.singly


@dataclass
class _Traces:
    """A phase's steps, as the model was when it was last prepared."""

    variables: Variables
    is_stock: bool
    resident: dict[int, _Plan] = field(default_factory=dict)
    streamed: dict[Any, tuple[Program, Any]] = field(default_factory=dict)
    blank_metrics: list[Any] | None = None


class JaxPasses:
    def __init__(self, model: Any, placement: Placement) -> None:
        self._model = model
        self._placement = placement
        self._alone = Alone(placement)
        self._rows: dict[Phase, ResidentRows] = {}
        self._traces: dict[Phase, _Traces] = {}

    @property
    def compile_seconds(self) -> float:
        return self._alone.compile_seconds

    def prepare(self, feeds: dict[Phase, Feed]) -> None:
        with self._alone.compiling():
            steps = Steps(self._model, self._placement)
        for phase, feed in feeds.items():
            traces = self._traces[phase] = _Traces(steps.variables[phase], steps.is_stock)
            if isinstance(feed, ArrayFeed) and phase not in self._rows:
                self._rows[phase] = ResidentRows(feed, self._placement)
            if isinstance(feed, ArrayFeed) and (layout := self._rows[phase].layout):
                for size in dict.fromkeys(size for _, size in feed.shapes):
                    with self._alone.compiling():
                        step = steps.step(phase, layout.batch(size))
                        plan = traces.resident[size] = self._plan(step, phase, feed, layout, size)
                    if gatherer.get() is None:  # Else it is too early to know which form runs.
                        self._alone.announce([plan.program])
            else:  # Trace now, so that a failure costs no batch of a stream.
                self._streamed_call(phase, feed.sample())

    def reload(self, phase: Phase, feed: Feed) -> None:
        """Look the table up again, since a callback may have changed its arrays in place."""
        if phase in self._rows:
            self._rows[phase].refresh()

    def programs(self) -> list[Program]:
        """Those of the prepared passes over resident tables."""
        return [p.program for traces in self._traces.values() for p in traces.resident.values()]

    def run(self, phase: Phase, feed: Feed, progress: Progress | None) -> Logs:
        traces = self._traces[phase]
        # Keras's own metrics reset to the same values each time.
        if traces.blank_metrics is None or not traces.is_stock:
            self._model.reset_metrics()
            traces.blank_metrics = values_of(traces.variables.groups[-1])
        own = [plan.program for plan in traces.resident.values()]
        calls = self._resident_calls(phase, feed) or self._streamed(phase, feed)
        programs = list(dict.fromkeys([*own, *self.programs()])) if isinstance(calls, list) else []
        request = Request(
            phase,
            calls,
            programs,
            traces.variables,
            traces.blank_metrics,
            traces.is_stock,
            progress,
        )
        gather = gatherer.get()
        logs = gather(request) if gather else None
        if logs is not None:
            return logs
        if not isinstance(calls, list):
            return self._alone.run(request)
        before = traces.variables.read()
        try:
            return self._run_timed(request, calls[0])
        except Exception as error:
            is_intact = not any(array.is_deleted() for array in jax.tree.leaves(before))
            if not (is_out_of_memory(error) and is_intact and drop_tables()):
                raise
        calls.clear()  # They hold the table.
        traces.variables.write(before)
        return self._alone.run(replace(request, calls=self._streamed(phase, feed), programs=[]))

    def _resident_calls(self, phase: Phase, feed: Feed) -> list[Call]:
        plans = self._traces[phase].resident
        table = self._rows[phase].arrays() if plans else None
        if table is None or not isinstance(feed, ArrayFeed):
            return []
        calls = []
        for block in feed.blocks():
            plan = plans[block.shape[1]]
            rows = self._rows[phase].row_numbers(block)
            calls.append(Call(plan.program, plan.constants, table, rows))
        return calls

    def _run_timed(self, request: Request, first: Call) -> Logs:
        """Run a request alone, and tell an unsettled loop form how long its steps took."""
        form = self._traces[request.phase].resident[first.program.batch_size].form
        started = time.perf_counter() - self.compile_seconds
        logs = self._alone.run(request)
        seconds = time.perf_counter() - self.compile_seconds - started
        if not form.settled and first.rows is not None and len(first.rows) > 1:
            form.record(first.program.stride > 1, len(first.rows), seconds)
        return logs

    def _plan(self, step: Step, phase: Phase, feed: ArrayFeed, layout: Layout, size: int) -> _Plan:
        counts = [steps for steps, of_size in feed.shapes if of_size == size]
        state = self._state(phase, step)
        total = sum(counts) * feed.epochs
        singly = Program(step.computation, state, layout.batch(size), layout, 1, total)
        # From the whole table, so that folds of different lengths share a program.
        stride = min(max(*counts, layout.rows // size), MAX_STEPS_IN_A_CALL)
        in_a_loop = replace(singly, stride=stride) if max(counts) > 1 else singly
        form = loop_form(step.computation, self._placement.device)
        return _Plan(step.constants, form, in_a_loop, singly)

    def _streamed(self, phase: Phase, feed: Feed) -> Iterator[Call]:
        return (self._streamed_call(phase, batch) for batch in feed.batches())

    def _streamed_call(self, phase: Phase, batch: Batch) -> Call:
        known, batch = self._traces[phase].streamed, self._placement.put(batch)
        arrays, structure = jax.tree.flatten(batch)
        key = (structure, *((array.shape, array.dtype) for array in arrays))
        if key not in known:
            with self._alone.compiling():
                shapes = jax.tree.map(shape_of, batch)
                step = Steps(self._model, self._placement).step(phase, shapes)
                state = self._state(phase, step)
                program = Program(step.computation, state, shapes, None, 1, math.inf)
                known[key] = program, step.constants
        return Call(*known[key], batch, None)

    def _state(self, phase: Phase, step: Step) -> tuple[Any, Any, Any]:
        *weights, metrics = self._traces[phase].variables.shapes()
        return jax.tree.map(shape_of, step.constants), tuple(weights), metrics
