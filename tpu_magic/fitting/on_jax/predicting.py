"""The fast path of `predict` on JAX: many batches in a call, and one call ahead of the host.

Each row is read once, so no table is put on the devices and none is hashed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from tpu_magic.common.process import cache
from tpu_magic.data.table import Batch
from tpu_magic.fitting.array_feeds import ArrayFeed
from tpu_magic.fitting.engine import MAX_BYTES_IN_A_CALL, MAX_STEPS_IN_A_CALL
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_jax.carrying import discovering, traced_step
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.on_cpu import compiler_options, runs_in_a_loop
from tpu_magic.fitting.on_jax.programs import settings
from tpu_magic.fitting.on_jax.state import Placement, Variables, shape_of, with_types
from tpu_magic.fitting.on_jax.tracing import Key, Step, trace

# Few, so that inputs of different lengths share programs.
_STRIDES = (1, 16, MAX_STEPS_IN_A_CALL)

# As in Keras, a model's traces last until its `predict_function` is replaced.
_traces: WeakKeyDictionary[Any, dict[Key, tuple[Step, list[Any]]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class PredictProgram:
    """`(constants, trainable, others, batches, count) -> (outputs, changed)`.

    It runs the step on the first `count` of `stride` stacked batches, and stacks their outputs.
    Of the other variables it returns only those that change, by place, so a base is not copied.
    """

    step: Step
    batch: Any
    stride: int
    outside: Sequence[Any]  # The variables that follow the model's own among the others.
    steps: float = math.inf  # How often the call expects to run the step.
    layout = None

    def lower(self, placement: Placement) -> jax.stages.Lowered:
        computation = self.step.computation

        def run(constants: Any, trainable: Any, others: Any, batches: Any, count: Any) -> Any:
            def step(number: Any, carry: Any) -> Any:
                batch = placement.split(jax.tree.map(lambda array: array[number], batches))
                outputs, new = computation(constants, trainable, _updated(others, carry[1]), batch)
                return jax.tree.map(lambda a, out: a.at[number].set(out), carry[0], outputs), new

            stacked = self._stacked(computation.outputs[0])
            changing = {place: others[place] for place in computation.outputs[1]}
            carry = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), stacked), changing
            return step(0, carry) if self.stride == 1 else jax.lax.fori_loop(0, count, step, carry)

        options: dict[str, Any] = {}
        if everywhere := placement.replicated:
            inputs = (everywhere, everywhere, everywhere, self._sharding(placement), everywhere)
            options = {"in_shardings": inputs, "out_shardings": (None, everywhere)}
        constants = jax.tree.map(shape_of, self.step.constants)
        count = jax.ShapeDtypeStruct((), np.int32)
        return jax.jit(run, **options).lower(
            constants, *computation.arguments[:2], self._stacked(self.batch), count
        )

    @property
    def key(self) -> Key:
        return Key(self.step.computation.key, "predict", self.stride, settings())

    def options(self, device: Any, lanes: int = 1) -> dict[str, Any]:
        return compiler_options(self.step.computation.elements, self.steps, device)

    def _stacked(self, shapes: Any) -> Any:
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct((self.stride, *a.shape), a.dtype), shapes
        )

    def _sharding(self, placement: Placement) -> Sharding | None:
        mesh = placement.mesh
        if mesh is None or jax.tree.leaves(self.batch)[0].shape[0] % mesh.size:
            return placement.replicated
        return NamedSharding(mesh, PartitionSpec(None, mesh.axis_names))


def predictions(model: Any, placement: Placement, feed: Feed) -> Iterator[Any]:
    """The NumPy outputs of each batch, computed ahead of their turn. The model must be built."""
    ready: dict[PredictProgram, tuple[Any, Any, Variables]] = {}
    earlier: Iterator[Any] = iter(())
    for program, batches, count in _calls(model, placement, feed):
        if program not in ready:
            constants = jax.device_put(with_types(program.step.constants), placement.replicated)
            compiled = compiler().compiled(
                replace(program, steps=feed.steps or math.inf), placement
            )
            ready[program] = compiled, constants, Variables(model, "predict", program.outside)
        compiled, constants, variables = ready[program]
        (trainable, others), batches = variables.read(), with_types(batches)
        outputs, changed = compiled(constants, trainable, others, batches, np.int32(count))
        variables.write((trainable, _updated(others, changed)))
        jax.copy_to_host_async(outputs)
        yield from earlier
        earlier = _each_batch(outputs, count)
    yield from earlier


def program_for(model: Any, placement: Placement, batch: Batch, steps: int) -> PredictProgram:
    """For that many batches with the shapes and types of `batch`."""
    batch = jax.tree.map(shape_of, batch)
    step, outside = _step(model, placement, batch)
    arrays = jax.tree.leaves((batch, step.computation.outputs[0]))
    nbytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    stride = 1
    if runs_in_a_loop(step.computation, placement.device):
        enough = next((stride for stride in _STRIDES if stride >= steps), _STRIDES[-1])
        stride = max(1, min(enough, MAX_BYTES_IN_A_CALL // max(1, nbytes)))
    return PredictProgram(step, batch, stride, outside)


def _calls(
    model: Any, placement: Placement, feed: Feed
) -> Iterator[tuple[PredictProgram, Any, int]]:
    """Each call's program, its stacked batches, and how many of those count."""
    if isinstance(feed, ArrayFeed):
        for block in feed.blocks():
            program = program_for(model, placement, feed.table.take(block[0]), len(block))
            for start in range(0, len(block), program.stride):
                lines = block[start : start + program.stride]
                rows = np.resize(lines, (program.stride, lines.shape[1]))
                yield program, _in_lines(feed.table.take(rows.ravel()), rows.shape), len(lines)
        return
    programs: dict[Any, PredictProgram] = {}
    for batch in feed.batches():
        # A copy, because a generator may fill the same array again while the device reads it.
        stacked = jax.tree.map(lambda array: np.array(array)[None], batch)
        key = _key_of(stacked)
        if key not in programs:
            programs[key] = program_for(model, placement, batch, 1)
        yield programs[key], stacked, 1


def _updated(arrays: list[Any], changed: dict[int, Any]) -> list[Any]:
    return [changed.get(place, array) for place, array in enumerate(arrays)]


def _in_lines(batch: Batch, shape: tuple[int, ...]) -> Batch:
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), batch)


def _each_batch(outputs: Any, count: int) -> Iterator[Any]:
    arrays, structure = jax.tree.flatten(outputs)
    for parts in zip(*(np.asarray(array)[:count] for array in arrays), strict=True):
        yield jax.tree.unflatten(structure, parts)


def _step(model: Any, placement: Placement, batch: Any) -> tuple[Step, list[Any]]:
    """The step, and the outside variables that it takes."""
    weights = Variables(model, "predict").shapes()
    model.make_predict_function()
    own = _traces.setdefault(model.predict_function, {})
    key = Key("predict", _key_of((weights, batch)), placement.mesh, settings())
    if key not in own:
        optimizer = getattr(model, "optimizer", None)
        reachable = [*Variables(model, "test"), *getattr(optimizer, "variables", ())]
        of_model = model_key(model, reachable)
        shared = cache("JAX steps") if of_model is not None else {}
        of_equal_models = Key(of_model, key)
        outside: list[Any] = []  # A model that has some has no key.
        if of_equal_models not in shared:
            shared[of_equal_models] = discovering(outside, lambda: _trace(model, outside, batch))
        own[key] = shared[of_equal_models], outside
    return own[key]


def _trace(model: Any, outside: list[Any], batch: Any) -> Step:
    def step(trainable: Any, others: Any, batch: Any) -> Any:
        outputs, (_, after) = traced_step(model, "predict", outside, (trainable, others), batch)
        # A loop needs the state back in the types that it came in.
        pairs = enumerate(zip(others, after, strict=True))
        return outputs, {
            p: jnp.asarray(new, old.dtype) for p, (old, new) in pairs if new is not old
        }

    return trace(step, *Variables(model, "predict", outside).shapes(), batch)


def _key_of(nest: Any) -> Any:
    arrays, structure = jax.tree.flatten(nest)
    return structure, *((array.shape, array.dtype) for array in arrays)
