"""The fast path on JAX: which programs run a model on its feeds, to train, score or predict."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

from tpu_magic.data.batches import MAX_STEPS_IN_A_CALL, Batches, Block, Chunk
from tpu_magic.data.table import Batch, Table
from tpu_magic.fitting.engine import Phase, StepListener, StepLogs
from tpu_magic.fitting.on_jax import frozen
from tpu_magic.fitting.on_jax.carrying import apart_from
from tpu_magic.fitting.on_jax.cutting import Indices, StepPart, changed, cut, unused, without
from tpu_magic.fitting.on_jax.features import (
    MOST_FEATURE_BYTES,
    Cuts,
    Features,
    explain_random_front,
    table_of,
)
from tpu_magic.fitting.on_jax.layout import Layout
from tpu_magic.fitting.on_jax.on_cpu import is_cpu, runs_in_a_loop
from tpu_magic.fitting.on_jax.padding import padded, replayed
from tpu_magic.fitting.on_jax.programs import Program, bytes_of, settings
from tpu_magic.fitting.on_jax.requests import (
    Call,
    Plan,
    Request,
    TablesDropped,
    executor_type,
    outputs_of,
)
from tpu_magic.fitting.on_jax.resident_rows import ResidentRows
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.steps import Step, Tracer, Traces
from tpu_magic.fitting.on_jax.tracing import Computation, Key, shapes_of
from tpu_magic.upstream.keras_variables import values_of

# The work that a `fit` may spend on padding in order to share a program. More trials have the same
# validation than the same training. An accelerator computes on whole tiles of rows anyway.
_SPARE_WORK = {"train": 5_000_000, "test": 30_000_000}
_SPARE_ON_AN_ACCELERATOR = 100
_LEAST_USUAL_BATCH = 16
_ROWS_OF_A_STREAM = 100_000  # So that all its chunks get one front, compiled for a long run.
# For `predict`. The strides are few, so that inputs of different lengths share programs.
_STRIDES = (1, 16, MAX_STEPS_IN_A_CALL)
_MAX_BYTES_IN_A_CALL = 32 << 20  # Of the batches and their outputs.

# As in Keras, a model's traces last until its `predict_function` is replaced.
_traces: WeakKeyDictionary[Any, dict[Key, Traces]] = WeakKeyDictionary()


class JaxPasses:
    def __init__(self, model: Any, placement: Placement) -> None:
        self.model, self.placement = model, placement
        self.executor = executor_type.get()(placement)
        self.tracer = Tracer(model, placement)
        # By id. Validation changes nothing, so what it takes for frozen goes by what training does.
        self.changing: dict[int, Any] = {}
        self._planners: dict[Phase, _Planner] = {}
        self.is_stock = False

    @property
    def compile_seconds(self) -> float:
        return self.executor.compile_seconds

    def prepare(self, feeds: dict[Phase, Batches]) -> None:
        with self.executor.compiling():
            self.tracer = Tracer(self.model, self.placement)
            self.is_stock = self.tracer.is_stock
        for phase, feed in feeds.items():
            self._planners[phase] = _Planner(self, phase, feed)
            self.executor.expect(self._planners[phase].programs())

    def reload(self, phase: Phase, feed: Batches) -> None:
        """Look the table up again, since a callback may have changed its arrays in place."""
        if rows := self._planners[phase].rows:
            rows.refresh()

    def programs(self) -> list[Program]:
        """All that the passes are known to need."""
        return [program for planner in self._planners.values() for program in planner.programs()]

    def run(self, phase: Phase, feed: Batches, progress: StepListener | None) -> StepLogs:
        self.tracer = Tracer(self.model, self.placement)  # A callback may have changed the model.
        while True:
            with suppress(TablesDropped):
                return self.executor.run(self._planners[phase].request(feed, progress))


class _Storage(NamedTuple):
    """How programs find their rows."""

    layout: Layout
    features: Features | None = None  # They stand in for x.


class _Planner:
    """Plans each shape of a phase's batches when it is met, as a stream shows them only then."""

    def __init__(self, passes: JaxPasses, phase: Phase, feed: Batches) -> None:
        self._passes, self._phase, self._device = passes, phase, passes.placement.device
        self._usual_size, self._epochs = feed.shapes[0][1], feed.epochs
        self._steps = feed.rows_to_read // self._usual_size
        self._traces, self._variables = Traces(phase), Variables.of(passes.model, phase)
        trainable, _, *others = self._variables.groups
        passes.changing.update((id(each), each) for each in itertools.chain(trainable, *others))
        self._plans: dict[_Storage, list[Plan]] = {}
        self._of_chunks: dict[Layout, _Storage] = {}
        self._blank_metrics: list[Any] | None = None
        self.rows: ResidentRows | None = None
        # Trace now, so that a failure costs no batch of a stream.
        if feed.table:
            self._make_resident(feed, feed.table.rows)
        if not self.rows:
            size = self._usual_size
            self._plan(self._chunk_storage(feed.sample(), feed.capacity, size), size)

    def programs(self) -> list[Program]:
        return [plan.program for plans in self._plans.values() for plan in plans]

    def request(self, feed: Batches, progress: StepListener | None) -> Request:
        passes, outside = self._passes, self._traces.outside
        # Keras's own metrics reset to the same values each time.
        if self._blank_metrics is None or not passes.is_stock:
            passes.model.reset_metrics()
            self._blank_metrics = values_of(self._variables.groups[-1])
        if outside and any(program.donates for program in passes.programs()):
            apart_from(self._variables.read(), outside)
        for (_, features), plans in self._plans.items() if passes.executor.may_share else ():
            for plan in [*plans, features.plan] if features else plans:
                frozen.hold_once(plan.frozen, but=set(map(id, outside)))
        chunks: Iterable[Any]
        calls: Callable[[Any], list[Call]]
        if self.rows and (table := self.rows.arrays()):
            blocks = list(map(self.rows.row_numbers, feed.blocks()))
            chunks, calls = [table], partial(self._calls, self._resident, blocks)
        else:
            self.rows = None  # It may have been dropped.
            chunks, calls = feed.chunks(), self._chunk_calls
        return Request(
            self._phase,
            feed,
            chunks,
            calls,
            passes.programs(),
            self._blank_metrics,
            passes.is_stock,
            progress,
            changing=passes.changing.values,
            table=self.rows and self.rows.key,
        )

    def _chunk_calls(self, chunk: Chunk) -> list[Call]:
        size = max(block.shape[1] for block in chunk.blocks)
        storage = self._chunk_storage(chunk.table.arrays, chunk.capacity, size)
        self._plan(storage, size)  # The widest first, which may serve for the others.
        return self._calls(storage, chunk.blocks, table_of(chunk, *storage))

    def _calls(self, storage: _Storage, blocks: list[Block], table: Any) -> list[Call]:
        """Consecutive blocks of one plan are one call."""
        groups = itertools.groupby(blocks, lambda block: self._plan(storage, block.shape[1]))
        return [Call(plan, table, _lines(each, plan.program.batch_size)) for plan, each in groups]

    def _make_resident(self, feed: Batches, count: int) -> None:
        """Put the rows' features on the devices, or else the rows, if they fit."""
        passes, layout = self._passes, Layout.of(feed.sample(), self._device)
        sizes, features = [size for _, size in feed.shapes], None
        with passes.executor.compiling():
            symbolic = passes.tracer.symbolic(self._traces, layout)
            step = symbolic or passes.tracer.step(self._traces, layout, sizes[0])
            places = self._frozen(step)
            if self._phase == "train":
                explain_random_front(passes.model, step, places)
            may_have_front = cut(step.computation, places) if symbolic else places
        if may_have_front:
            features = self._features(layout, sizes[0], count, [None])
            # Where a step must know its batch size, that is mostly for its loss, as in `len(y)`.
            features = features or self._features(layout, sizes[0], count, sizes)
        for x in (features, None) if features else (None,):
            rows = ResidentRows(feed, passes.placement, x)
            if rows.layout:
                self.rows, self._resident = rows, _Storage(rows.layout, x)
                for size in sizes:
                    self._plan(self._resident, size)
                return

    def _chunk_storage(self, like: Batch, capacity: int, size: int) -> _Storage:
        layout = Layout.of(like, self._device, capacity)
        if layout not in self._of_chunks:
            self._of_chunks[layout] = _Storage(layout)
            # For one model alone, a front would run as often as it does inside the step.
            may_share = self._passes.executor.may_share
            if may_share and (features := self._features(layout, size, _ROWS_OF_A_STREAM, [None])):
                stored = layout.with_x(features.shapes, self._device)
                if stored.nbytes <= MOST_FEATURE_BYTES:
                    self._of_chunks[layout] = _Storage(stored, features)
        return self._of_chunks[layout]

    def _features(
        self, layout: Layout, size: int, rows: int, scored: Iterable[int | None]
    ) -> Features | None:
        """None unless the steps for all of `scored` have one front that is worth cutting off."""
        cuts: Cuts = {}
        with self._passes.executor.compiling():
            for each in scored:
                step = self._passes.tracer.symbolic(self._traces, layout, each)
                parts = step and cut(step.computation, self._frozen(step))
                if not (step and parts and self._sized(parts.rest.computation, each or size)):
                    return None
                if any(other.front != parts.front for _, other in cuts.values()):
                    return None
                cuts[each], front = (step, parts), replayed(parts.front.computation, size)
            return Features(cuts, front, rows, self._passes.placement) if front else None

    def _plan(self, storage: _Storage, size: int) -> Plan:
        for plan in self._plans.get(storage, ()):
            width = plan.program.batch_size
            if width == size or (plan.program.computation.is_padded and width > size):
                return plan
        with self._passes.executor.compiling():
            step, part, computation = self._part(storage, size)
        stride, steps = 1, self._epochs  # For an epoch's short last batch.
        if computation.is_padded or size >= self._usual_size:
            steps = self._steps
            if runs_in_a_loop(computation, self._device):
                # From the whole table, so that other folds and batch sizes share the program.
                least = min(size, _LEAST_USUAL_BATCH) if computation.is_padded else size
                stride = min(-(-storage.layout.rows // least), MAX_STEPS_IN_A_CALL)
        program = Program(computation, storage.layout, stride, steps)
        self._plans.setdefault(storage, []).append(
            Plan(program, step, part, self._passes.placement)
        )
        return self._plans[storage][-1]

    def _part(self, storage: _Storage, size: int) -> tuple[Step, StepPart, Computation]:
        """What runs on the stored rows, and its computation for batches of that size."""
        (layout, features), tracer = storage, self._passes.tracer
        if features:
            whole, parts = features.cuts.get(size) or features.cuts[None]
            computation = self._sized(parts.rest.computation, size)
            assert computation
            return whole, parts.rest, computation
        if step := tracer.symbolic(self._traces, layout):
            # Without these, a model validates in the same program whether or not it has dropout.
            idle = unused(step.computation) if self._phase == "test" else frozenset()
            part = without(step.computation, self._frozen_if_many(step) | idle)
            if computation := self._padded(part.computation, size):
                return step, part, computation
        step = tracer.step(self._traces, layout, size)
        part = without(step.computation, self._frozen_if_many(step))
        return step, part, part.computation

    def _sized(self, step: Computation, size: int) -> Computation | None:
        return self._padded(step, size) or replayed(step, size)

    def _padded(self, step: Computation, size: int) -> Computation | None:
        spare = _SPARE_WORK[self._phase] * (1 if is_cpu(self._device) else _SPARE_ON_AN_ACCELERATOR)
        return padded(step, size, spare / self._steps)

    def _frozen(self, step: Step) -> Indices:
        changing = self._passes.changing
        changing.update((id(step.weights[p]), step.weights[p]) for p in changed(step.computation))
        return frozenset(p for p, weight in enumerate(step.weights) if id(weight) not in changing)

    def _frozen_if_many(self, step: Step) -> Indices:
        places = self._frozen(step)
        nbytes = bytes_of(values_of([step.weights[place] for place in places]))
        return places if nbytes >= frozen.MIN_BYTES else frozenset()


def predictions(model: Any, placement: Placement, feed: Batches) -> Iterator[Any]:
    """The NumPy outputs of each batch, computed ahead of their turn. The model must be built.

    Each row is read once, so no table stays on the devices and none is hashed.
    """
    prediction_for(model, placement, feed.sample(), 1)  # `Untraceable` must cost no batch.
    plans: dict[tuple[Layout, int], Plan] = {}

    def plan_for(table: Table, block: Block) -> Plan:
        batch = table.take(block[0])
        if (key := (Layout.of(batch, placement.device), block.shape[1])) not in plans:
            plans[key] = prediction_for(model, placement, batch, len(block), feed.steps or math.inf)
        return plans[key]

    return outputs_of((plan_for(table, block), table, block) for table, block in feed.in_blocks())


def prediction_for(
    model: Any, placement: Placement, batch: Batch, at_once: int, steps: float = 1
) -> Plan:
    """For `steps` batches like `batch`, of which that many are at hand at once."""
    model.make_predict_function()
    key = Key(*map(id, Variables.of(model, "predict")), placement.mesh, settings())
    traces = _traces.setdefault(model.predict_function, {}).setdefault(key, Traces("predict"))
    size, device = len(jax.tree.leaves(batch)[0]), placement.device
    step = Tracer(model, placement).step(traces, Layout.of(batch, device), size)
    fixed = frozenset(range(len(step.weights))).difference(changed(step.computation))
    part = without(step.computation, fixed)
    stride = 1
    if runs_in_a_loop(part.computation, device):
        enough = next((stride for stride in _STRIDES if stride >= at_once), _STRIDES[-1])
        nbytes = bytes_of((batch, shapes_of(part.computation.results.logs)))
        stride = max(1, min(enough, _MAX_BYTES_IN_A_CALL // max(1, nbytes)))
    layout = Layout.of(batch, device, stride * size)
    program = Program(part.computation, layout, stride, steps, collects=True)
    return Plan(program, step, part, placement)


def _lines(blocks: Iterable[Block], width: int) -> Block:
    """As one block, with -1 for each row that a line lacks."""
    wide = []
    for block in blocks:
        wide.append(np.full((len(block), width), -1, np.int32))
        wide[-1][:, : block.shape[1]] = block
    return np.concatenate(wide)
