"""The fast path on JAX: from a model and its feeds to the request for each pass."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from tpu_magic.common.notices import inform
from tpu_magic.data.batches import Block
from tpu_magic.data.table import Batch
from tpu_magic.fitting.array_feeds import ArrayFeed
from tpu_magic.fitting.engine import MAX_STEPS_IN_A_CALL, Logs, Phase, Progress
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.on_jax.carrying import apart_from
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
    """How the steps of one batch size run over a resident table."""

    constants: Any
    frozen: tuple[int, ...]
    program: Program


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
        self.streamed: dict[Any, tuple[Program, Any, Variables, tuple[int, ...]]] = {}
        # Over a resident table:
        self.rows: ResidentRows | None = None
        self.resident: dict[int, _Plan] = {}
        self.moving = variables  # The state.
        self.frozen: tuple[int, ...] = ()  # The other variables that anything reads.

    def step(self, steps: Steps, batch: Any) -> Step:
        """Its outside variables join `variables`, at the end, so that all places stay."""
        known = len(self.outside)
        step = steps.step(self._phase, batch, self.outside)
        self.variables.groups[1].extend(self.outside[known:])
        return step

    def steps_for(
        self, steps: Steps, batch_of: Callable[[Any], Any], feed: ArrayFeed, device: Any
    ) -> dict[int, Step]:
        """For each of the feed's batch sizes. Where batches can be padded, all have one step."""
        sizes = [size for _, size in feed.shapes]
        spare = _SPARE_WORK[self._phase] * (1 if is_cpu(device) else _SPARE_ON_AN_ACCELERATOR)
        width = partial(width_for, max(sizes), feed.steps * feed.epochs, spare)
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

    def prepare(self, feeds: dict[Phase, Feed]) -> None:
        with self._executor.compiling():
            steps = Steps(self._model, self._placement)
        for phase, feed in feeds.items():
            traces = self._traces[phase] = _Traces(self._model, phase, steps.is_stock)
            if isinstance(feed, ArrayFeed):
                self._prepare_resident(steps, phase, feed)
            if not traces.resident:  # Trace now, so that a failure costs no batch of a stream.
                self._streamed_call(phase, feed.sample())
            self._executor.expect(plan.program for plan in traces.resident.values())

    def reload(self, phase: Phase, feed: Feed) -> None:
        """Look the table up again, since a callback may have changed its arrays in place."""
        if rows := self._traces[phase].rows:
            rows.refresh()

    def programs(self) -> list[Program]:
        """Those of the prepared passes over resident tables."""
        plans = (plan for traces in self._traces.values() for plan in traces.resident.values())
        return list(dict.fromkeys(plan.program for plan in plans))

    def run(self, phase: Phase, feed: Feed, progress: Progress | None) -> Logs:
        traces = self._traces[phase]
        # Keras's own metrics reset to the same values each time.
        if traces.blank_metrics is None or not traces.is_stock:
            self._model.reset_metrics()
            traces.blank_metrics = values_of(traces.variables.groups[-1])
        if traces.outside and all(plan.program.donates for plan in traces.resident.values()):
            apart_from(Variables(self._model, phase).read(), traces.outside)
        while True:
            with suppress(TablesDropped):
                return self._executor.run(self._request(phase, feed, progress))

    def _prepare_resident(self, steps: Steps, phase: Phase, feed: ArrayFeed) -> None:
        traces, placement = self._traces[phase], self._placement
        batch_of = Layout.of(feed.table.arrays, placement.device).batch
        with self._executor.compiling():
            whole = traces.whole = traces.steps_for(steps, batch_of, feed, placement.device)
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
            # Without these, a model validates in the same program whether or not it has dropout.
            idle = frozenset.intersection(*map(unused, whole.values()))
            frozen = traces.weights.if_many(frozen) | (idle if phase == "test" else frozenset())
            parts = {size: without(step, frozen) for size, step in whole.items()}
            traces.rows = ResidentRows(feed, placement)
        if layout := traces.rows.layout:
            traces.moving = traces.variables.without(frozen)
            traces.frozen = tuple(sorted({p for each in parts.values() for p in each.reads}))
            for sizes in [list(whole)] if traces.is_padded else [[size] for size in whole]:
                plan = self._plan(whole[sizes[0]], parts[sizes[0]], feed, layout, sizes)
                traces.resident |= dict.fromkeys(sizes, plan)

    def _frozen(self, traces: _Traces, steps: Iterable[Step]) -> Places:
        """Validation changes nothing, so it goes by what training does."""
        others = traces.variables.groups[1]
        for step in steps:
            self._changing.update(id(others[place]) for place in changed(step))
        return frozenset(p for p, other in enumerate(others) if id(other) not in self._changing)

    def _plan(
        self, step: Step, parts: Parts, feed: ArrayFeed, layout: Layout, sizes: list[int]
    ) -> _Plan:
        count = sum(steps for steps, size in feed.shapes if size in sizes)
        constants = jax.tree.map(shape_of, step.constants)
        program = Program(parts.rest, constants, layout, 1, count * feed.epochs)
        if (count > 1 or program.is_padded) and runs_in_a_loop(parts.rest, self._placement.device):
            # From the whole table, so that other folds and batch sizes share the program.
            size = min(max(sizes), _LEAST_USUAL_BATCH) if program.is_padded else sizes[0]
            stride = min(max(count, -(-layout.rows // size)), MAX_STEPS_IN_A_CALL)
            program = replace(program, stride=stride)
        return _Plan(step.constants, parts.frozen, program)

    def _request(self, phase: Phase, feed: Feed, progress: Progress | None) -> Request:
        traces = self._traces[phase]
        weights, plans = traces.weights, traces.resident
        assert traces.blank_metrics is not None
        request = partial(
            Request,
            phase,
            feed,
            blank_metrics=traces.blank_metrics,
            is_stock=traces.is_stock,
            progress=progress,
            changing=lambda: traces.variables.without(self._frozen(traces, ())),
        )
        rows = traces.rows
        table = rows.arrays() if rows and plans else None
        if rows is None or table is None or not isinstance(feed, ArrayFeed):
            return request(feed.batches(), lambda batch: [self._streamed_call(phase, batch)], [])
        digests = []
        if traces.frozen and self._executor.may_share:
            weights.hold_once(traces.frozen)
            self.borrowers.update((id(variable), variable) for variable in traces.outside)
            digests = [weights.digests(plan.frozen) for plan in plans.values()]
        blocks = list(_lines(plans, map(rows.row_numbers, feed.blocks())))

        def calls(table: Any) -> list[Call]:
            return [
                Call(p.program, p.constants, traces.moving, weights.arrays(p.frozen), table, lines)
                for p, lines in blocks
            ]

        return request([table], calls, self.programs(), table=rows.key, shared=frozenset(digests))

    def _streamed_call(self, phase: Phase, batch: Batch) -> Call:
        traces, batch = self._traces[phase], self._placement.put(batch)
        arrays, structure = jax.tree.flatten(batch)
        key = (structure, *((array.shape, array.dtype) for array in arrays))
        if key not in traces.streamed:
            with self._executor.compiling():
                step = None if traces.is_padded else traces.whole.get(len(arrays[0]))
                if step is None:
                    shapes = jax.tree.map(shape_of, batch)
                    step = traces.step(Steps(self._model, self._placement), shapes)
                frozen = traces.weights.if_many(self._frozen(traces, [step]))
                parts = without(step, frozen)
                constants = jax.tree.map(shape_of, step.constants)
                program = Program(parts.rest, constants, None, 1, math.inf)
                moving = traces.variables.without(frozen)
                traces.streamed[key] = program, step.constants, moving, parts.frozen
        program, constants, moving, places = traces.streamed[key]
        return Call(program, constants, moving, traces.weights.arrays(places), batch, None)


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
