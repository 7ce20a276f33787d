"""The fast path on JAX: from a model and its feeds to the request for each pass."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from tpu_magic.common.notices import inform
from tpu_magic.data.batches import MAX_STEPS_IN_A_CALL, Batches, Block, Chunk
from tpu_magic.fitting.engine import Logs, Phase, Progress
from tpu_magic.fitting.on_jax.carrying import apart_from
from tpu_magic.fitting.on_jax.chunk_tables import MOST_FEATURE_BYTES, table_of
from tpu_magic.fitting.on_jax.cutting import (
    Parts,
    Places,
    changed,
    cut,
    seeds_in_the_way,
    unused,
    without,
)
from tpu_magic.fitting.on_jax.features import Features, why_not_once
from tpu_magic.fitting.on_jax.frozen import FrozenWeights
from tpu_magic.fitting.on_jax.on_cpu import is_cpu, runs_in_a_loop
from tpu_magic.fitting.on_jax.padding import ROWS, width_for
from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.requests import Call, Request, TablesDropped, executor_type
from tpu_magic.fitting.on_jax.resident import Layout, ResidentRows
from tpu_magic.fitting.on_jax.state import Placement, Variables, shape_of
from tpu_magic.fitting.on_jax.steps import Steps
from tpu_magic.fitting.on_jax.tracing import Step
from tpu_magic.upstream.keras_variables import values_of

# The work that a `fit` may spend on padding in order to share a program. More trials have the same
# validation than the same training. An accelerator computes on whole tiles of rows anyway.
_SPARE_WORK = {"train": 5_000_000, "test": 30_000_000}
_SPARE_ON_AN_ACCELERATOR = 100
_LEAST_USUAL_BATCH = 16


@dataclass(eq=False)
class _Plan:
    """How the steps of one batch size run over a table."""

    constants: Any
    parts: Parts
    program: Program
    moving: Variables  # The state.
    features: Features | None = None  # To be computed for each chunk.


class _Traces:
    """A phase's steps, as the model was when it was last prepared."""

    def __init__(self, model: Any, phase: Phase, is_stock: bool) -> None:
        self._phase, self.is_stock = phase, is_stock
        self.variables = variables = Variables(model, phase)
        self.outside: list[Any] = []
        self.weights = FrozenWeights(variables.groups[1])
        self.blank_metrics: list[Any] | None = None
        self.whole: dict[int, Step] = {}  # For arrays, by batch size.
        self.is_padded = False  # Whether `whole` has one step for all sizes.
        self.chunked: dict[Layout, list[_Plan]] = {}
        self.may_have_features = True  # Until those of a chunk could not be had.
        # Over a resident table:
        self.rows: ResidentRows | None = None
        self.resident: dict[int, _Plan] = {}

    @property
    def plans(self) -> list[_Plan]:
        return [*self.resident.values(), *itertools.chain(*self.chunked.values())]

    def step(self, steps: Steps, batch: Any) -> Step:
        """Its outside variables join `variables`, at the end, so that all places stay."""
        known = len(self.outside)
        step = steps.step(self._phase, batch, self.outside)
        self.variables.groups[1].extend(self.outside[known:])
        return step

    def steps_for(
        self,
        steps: Steps,
        batch_of: Callable[[Any], Any],
        sizes: list[int],
        feed: Batches,
        device: Any,
    ) -> dict[int, Step]:
        """For each of these batch sizes. Where batches can be padded, all have one step."""
        spare = _SPARE_WORK[self._phase] * (1 if is_cpu(device) else _SPARE_ON_AN_ACCELERATOR)
        width = partial(width_for, max(sizes), feed.rows_to_read // max(sizes), spare)
        outside = list(self.outside)
        step = steps.padded(self._phase, batch_of(ROWS), outside, width)
        if step is None:
            return {size: self.step(steps, batch_of(size)) for size in sizes}
        self.variables.groups[1].extend(outside[len(self.outside) :])
        self.outside[:], self.is_padded = outside, True
        return dict.fromkeys(sizes, step)

    def other_step(self, steps: Steps, batch_of: Callable[[Any], Any], size: int) -> Step:
        """One that is only looked at, and adds no variables."""
        if self.is_padded and (
            step := steps.padded(self._phase, batch_of(ROWS), list(self.outside), lambda _: size)
        ):
            return step
        return steps.step(self._phase, batch_of(size), list(self.outside))


class JaxPasses:
    def __init__(self, model: Any, placement: Placement) -> None:
        self._model = model
        self._placement = placement
        self._executor = executor_type.get()(placement)
        self._traces: dict[Phase, _Traces] = {}
        self._changing: set[int] = set()  # The ids of non-trainable variables that steps change.
        self.borrowers: dict[int, Any] = {}  # Outside variables that may hold another's array.

    @property
    def compile_seconds(self) -> float:
        return self._executor.compile_seconds

    def prepare(self, feeds: dict[Phase, Batches]) -> None:
        with self._executor.compiling():
            steps = Steps(self._model, self._placement)
        for phase, feed in feeds.items():
            traces = self._traces[phase] = _Traces(self._model, phase, steps.is_stock)
            if feed.table:
                self._prepare_resident(steps, phase, feed)
            if not traces.resident:  # Trace now, so that a failure costs no batch of a stream.
                self._first_chunk_plan(phase, feed)
            self._executor.expect(plan.program for plan in traces.plans)

    def reload(self, phase: Phase, feed: Batches) -> None:
        """Look the table up again, since a callback may have changed its arrays in place."""
        if rows := self._traces[phase].rows:
            rows.refresh()

    def programs(self) -> list[Program]:
        """All that the passes are known to need."""
        plans = (plan for traces in self._traces.values() for plan in traces.plans)
        return list(dict.fromkeys(plan.program for plan in plans))

    def run(self, phase: Phase, feed: Batches, progress: Progress | None) -> Logs:
        traces = self._traces[phase]
        # Keras's own metrics reset to the same values each time.
        if traces.blank_metrics is None or not traces.is_stock:
            self._model.reset_metrics()
            traces.blank_metrics = values_of(traces.variables.groups[-1])
        if traces.outside and any(plan.program.donates for plan in traces.plans):
            apart_from(Variables(self._model, phase).read(), traces.outside)
        while True:
            with suppress(TablesDropped):
                return self._executor.run(self._request(phase, feed, progress))

    def _prepare_resident(self, steps: Steps, phase: Phase, feed: Batches) -> None:
        traces, placement = self._traces[phase], self._placement
        batch_of = Layout.of(feed.sample(), placement.device).batch
        sizes = [size for _, size in feed.shapes]
        with self._executor.compiling():
            whole = traces.whole = traces.steps_for(steps, batch_of, sizes, feed, placement.device)
            if len({len(step.computation.arguments[1][1]) for step in whole.values()}) > 1:
                whole.clear()  # A short batch reads further variables, so they share no state.
                return
            frozen = self._frozen(traces, whole.values())
            parts = cut(whole, frozen, partial(traces.other_step, steps, batch_of))
        if phase == "train" and (seeds := seeds_in_the_way(next(iter(whole.values())), frozen)):
            inform(why_not_once(self._model, (traces.variables.groups[1][p] for p in seeds)))
        if features := parts and Features.common(whole, parts, traces.weights, placement):
            traces.rows = ResidentRows(feed, placement, features)
        if not (traces.rows and traces.rows.layout):
            frozen = self._apart(traces, phase, list(whole.values()))
            parts = {size: without(step, frozen) for size, step in whole.items()}
            traces.rows = ResidentRows(feed, placement)
        if layout := traces.rows.layout:
            moving = traces.variables.without(frozen)
            for alike in [sizes] if traces.is_padded else [[size] for size in sizes]:
                step, part = whole[alike[0]], parts[alike[0]]
                program = self._program(step, part, feed, layout, alike)
                traces.resident |= dict.fromkeys(
                    alike, _Plan(step.constants, part, program, moving)
                )

    def _apart(self, traces: _Traces, phase: Phase, steps: list[Step]) -> Places:
        """The variables that a whole step's program keeps out of its state."""
        # Without these, a model validates in the same program whether or not it has dropout.
        idle = frozenset.intersection(*map(unused, steps)) if phase == "test" else frozenset()
        return traces.weights.if_many(self._frozen(traces, steps)) | idle

    def _frozen(self, traces: _Traces, steps: Iterable[Step]) -> Places:
        """Validation changes nothing, so it goes by what training does."""
        others = traces.variables.groups[1]
        for step in steps:
            self._changing.update(id(others[place]) for place in changed(step))
        return frozenset(p for p, other in enumerate(others) if id(other) not in self._changing)

    def _program(
        self, step: Step, parts: Parts, feed: Batches, layout: Layout, sizes: list[int]
    ) -> Program:
        count = sum(steps for steps, size in feed.shapes if size in sizes)
        constants = jax.tree.map(shape_of, step.constants)
        program = Program(parts.rest, constants, layout, 1, count * feed.epochs)
        if (count > 1 or program.is_padded) and runs_in_a_loop(parts.rest, self._placement.device):
            # From the whole table, so that other folds and batch sizes share the program.
            size = min(max(sizes), _LEAST_USUAL_BATCH) if program.is_padded else sizes[0]
            stride = min(max(count, -(-layout.rows // size)), MAX_STEPS_IN_A_CALL)
            program = replace(program, stride=stride)
        return program

    def _chunk_plan(self, phase: Phase, feed: Batches, layout: Layout, size: int) -> _Plan:
        """A stream shows its shapes only as it goes, so each is planned when it is met."""
        traces, device = self._traces[phase], self._placement.device
        plans = traces.chunked.setdefault(layout, [])
        for plan in plans:
            width = plan.program.batch_size
            if width == size or (plan.program.is_padded and width > size):
                return plan
        with self._executor.compiling():
            steps = Steps(self._model, self._placement)
            whole = {size: traces.whole[size]} if size in traces.whole else {}
            whole = whole or traces.steps_for(steps, layout.batch, [size], feed, device)
            step, features = whole[size], None
            frozen = self._frozen(traces, [step])
            # For one model alone, a front would run as often as it does inside the step.
            if self._executor.may_share and traces.may_have_features:
                parts = cut(whole, frozen, partial(traces.other_step, steps, layout.batch))
                features = (
                    Features.common(whole, parts, traces.weights, self._placement)
                    if parts
                    else None
                )
            stored = features and layout.with_x(features.shapes, device)
            if not stored or stored.nbytes > MOST_FEATURE_BYTES:
                frozen, features, stored = self._apart(traces, phase, [step]), None, layout
                parts = {size: without(step, frozen)}
        constants, rest = jax.tree.map(shape_of, step.constants), parts[size].rest
        program = Program(rest, constants, stored, 1, feed.rows_to_read // size)
        if (program.is_padded or size >= feed.shapes[0][1]) and runs_in_a_loop(rest, device):
            program = replace(program, stride=min(layout.rows // size, MAX_STEPS_IN_A_CALL))
        moving = traces.variables.without(frozen)
        plans.append(_Plan(step.constants, parts[size], program, moving, features))
        return plans[-1]

    def _request(self, phase: Phase, feed: Batches, progress: Progress | None) -> Request:
        traces = self._traces[phase]
        rows, weights = traces.rows, traces.weights
        table = rows.arrays() if rows and traces.resident else None
        chunks: Iterable[Any]
        if rows and table is not None:
            plans = list(traces.resident.values())
            lines = list(_lines(traces.resident, map(rows.row_numbers, feed.blocks())))
            chunks, calls = [table], partial(_calls, weights, lines)
            same = [plan.parts.frozen for plan in plans]
        else:
            plans = [self._first_chunk_plan(phase, feed)]
            chunks, calls = feed.chunks(), partial(self._chunk_calls, phase, feed)
            same = [plans[0].parts.reads]  # A later chunk's front may run inside its step.
        shared: frozenset[Hashable] = frozenset()
        reads = sorted({place for plan in plans for place in plan.parts.reads})
        if reads and self._executor.may_share:
            weights.hold_once(reads)
            self.borrowers.update((id(variable), variable) for variable in traces.outside)
            shared = frozenset(map(weights.digests, same))
        assert traces.blank_metrics is not None
        return Request(
            phase,
            feed,
            chunks,
            calls,
            self.programs(),
            traces.blank_metrics,
            traces.is_stock,
            progress,
            changing=lambda: traces.variables.without(self._frozen(traces, ())),
            table=rows.key if rows and table is not None else None,
            shared=shared,
        )

    def _first_chunk_plan(self, phase: Phase, feed: Batches) -> _Plan:
        size = feed.shapes[0][1]
        layout = Layout.of(feed.sample(), self._placement.device, feed.capacity)
        return self._chunk_plan(phase, feed, layout, size)

    def _chunk_calls(self, phase: Phase, feed: Batches, chunk: Chunk) -> list[Call]:
        traces = self._traces[phase]
        layout = Layout.of(chunk.table.arrays, self._placement.device, chunk.capacity)
        sizes = sorted({block.shape[1] for block in chunk.blocks}, reverse=True)
        plans = {size: self._chunk_plan(phase, feed, layout, size) for size in sizes}
        first = plans[sizes[0]]
        assert first.program.layout
        if len({plan.features and plan.features.key for plan in plans.values()}) == 1:
            table = table_of(chunk, first.program.layout, first.features)
            if table is not None:
                return _calls(traces.weights, _lines(plans, chunk.blocks), table)
        traces.may_have_features = False
        traces.chunked.clear()
        return self._chunk_calls(phase, feed, chunk)


def _calls(weights: FrozenWeights, lines: Iterable[tuple[_Plan, Block]], table: Any) -> list[Call]:
    return [
        Call(p.program, p.constants, p.moving, weights.arrays(p.parts.frozen), table, rows)
        for p, rows in lines
    ]


def _lines(plans: dict[int, _Plan], blocks: Iterable[Block]) -> Iterator[tuple[_Plan, Block]]:
    """Consecutive blocks of one plan as one, with -1 for each row that a line lacks."""
    for plan, group in itertools.groupby(blocks, lambda block: plans[block.shape[1]]):
        blocks = list(group)
        lines = np.full((sum(map(len, blocks)), plan.program.batch_size), -1, np.int32)
        start = 0
        for block in blocks:
            lines[start : start + len(block), : block.shape[1]] = block
            start += len(block)
        yield plan, lines
