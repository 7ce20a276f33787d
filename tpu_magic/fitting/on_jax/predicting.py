"""The fast path of `predict` on JAX: many batches in a call, and one call ahead of the host.

Each row is read once, so no table stays on the devices and none is hashed.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from tpu_magic.data.batches import MAX_STEPS_IN_A_CALL, Batches, Block
from tpu_magic.data.table import Batch, Table
from tpu_magic.fitting.on_jax.cutting import changed, without
from tpu_magic.fitting.on_jax.layout import Layout
from tpu_magic.fitting.on_jax.on_cpu import runs_in_a_loop
from tpu_magic.fitting.on_jax.programs import Program, bytes_of, settings
from tpu_magic.fitting.on_jax.requests import Plan
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.steps import Tracer, Traces
from tpu_magic.fitting.on_jax.tracing import Key, shapes_of

# Few, so that inputs of different lengths share programs.
_STRIDES = (1, 16, MAX_STEPS_IN_A_CALL)
_MAX_BYTES_IN_A_CALL = 32 << 20  # Of the batches and their outputs.

# As in Keras, a model's traces last until its `predict_function` is replaced.
_traces: WeakKeyDictionary[Any, dict[Key, Traces]] = WeakKeyDictionary()


def predictions(model: Any, placement: Placement, feed: Batches) -> Iterator[Any]:
    """The NumPy outputs of each batch, computed ahead of their turn. The model must be built."""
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
