"""The fast path of `predict` on JAX: many batches in a call, and one call ahead of the host.

Each row is read once, so no table is put on the devices and none is hashed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.process import cache
from tpu_magic.data.batches import MAX_STEPS_IN_A_CALL, Batches
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import MAX_BYTES_IN_A_CALL
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_jax.carrying import discovering, traced_step
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.cutting import changed, without
from tpu_magic.fitting.on_jax.on_cpu import runs_in_a_loop
from tpu_magic.fitting.on_jax.programs import Program, bytes_of, settings
from tpu_magic.fitting.on_jax.state import Placement, State, Variables, shape_of, with_types
from tpu_magic.fitting.on_jax.tracing import Key, Step, trace
from tpu_magic.upstream.keras_variables import set_values, values_of

# Few, so that inputs of different lengths share programs.
_STRIDES = (1, 16, MAX_STEPS_IN_A_CALL)

# As in Keras, a model's traces last until its `predict_function` is replaced.
_traces: WeakKeyDictionary[Any, dict[Key, tuple[Step, list[Any]]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Prediction:
    """A program with what it reads of one model. Its state is only the variables that change."""

    program: Program
    constants: Any
    changing: list[Any]
    frozen: list[Any]


def predictions(model: Any, placement: Placement, feed: Batches) -> Iterator[Any]:
    """The NumPy outputs of each batch, computed ahead of their turn. The model must be built."""
    ready: dict[Prediction, tuple[jax.stages.Compiled, Any]] = {}
    earlier: Iterator[Any] = iter(())
    for prediction, batches, count in _calls(model, placement, feed):
        program = prediction.program
        if prediction not in ready:
            ready[prediction] = (
                compiler().compiled(replace(program, steps=feed.steps or math.inf), placement),
                jax.device_put(with_types(prediction.constants), placement.replicated),
            )
        compiled, constants = ready[prediction]
        state: State = [], values_of(prediction.changing)
        data = with_types(batches), values_of(prediction.frozen)
        outputs, (_, after), _ = compiled(constants, state, [], data, None, np.int32(count))
        set_values(prediction.changing, after)
        jax.copy_to_host_async(outputs)
        yield from earlier
        earlier = _each_batch(outputs, count, is_stacked=program.stride > 1)
    yield from earlier


def prediction_for(model: Any, placement: Placement, batch: Batch, steps: int) -> Prediction:
    """For that many batches with the shapes and types of `batch`."""
    batch = jax.tree.map(shape_of, batch)
    step, outside = _step(model, placement, batch)
    variables, changing = list(Variables(model, "predict", outside)), changed(step)
    parts = without(step, frozenset(range(len(variables))).difference(changing))
    stride = 1
    if runs_in_a_loop(parts.rest, placement.device):
        enough = next((stride for stride in _STRIDES if stride >= steps), _STRIDES[-1])
        nbytes = bytes_of((batch, parts.rest.outputs[0]))
        stride = max(1, min(enough, MAX_BYTES_IN_A_CALL // max(1, nbytes)))
    return Prediction(
        Program(parts.rest, jax.tree.map(shape_of, step.constants), None, stride, steps),
        step.constants,
        [variables[place] for place in changing],
        [variables[place] for place in parts.frozen],
    )


def _calls(
    model: Any, placement: Placement, feed: Batches
) -> Iterator[tuple[Prediction, Any, int]]:
    """For each call: what runs, its batches, and how many of those count."""
    known: dict[Any, Prediction] = {}
    for table, block in feed.in_blocks():
        batch = table.take(block[0])
        if (key := _key_of(batch)) not in known:
            known[key] = prediction_for(model, placement, batch, len(block))
        stride = known[key].program.stride
        for start in range(0, len(block), stride):
            lines = block[start : start + stride]
            rows = np.resize(lines, (stride, lines.shape[1]))
            batches = table.take(rows.ravel())
            yield known[key], _in_lines(batches, rows.shape) if stride > 1 else batches, len(lines)


def _in_lines(batch: Batch, shape: tuple[int, ...]) -> Batch:
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), batch)


def _each_batch(outputs: Any, count: int, is_stacked: bool) -> Iterator[Any]:
    arrays, structure = jax.tree.flatten(outputs)
    lines = slice(count) if is_stacked else np.newaxis
    for parts in zip(*(np.asarray(array)[lines] for array in arrays), strict=True):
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
    """As a step that trains nothing, so that every variable counts among the others."""
    trainable, others = Variables(model, "predict", outside).shapes()

    def step(frozen: Any, weights: Any, metrics: Any, batch: Any) -> Any:
        fixed, before = weights[1][: len(trainable)], weights[1][len(trainable) :]
        outputs, (_, after) = traced_step(model, "predict", outside, (fixed, before), batch)
        # A loop needs the state back in the types that it came in.
        after = [jnp.asarray(new, old.dtype) for old, new in zip(before, after, strict=True)]
        return outputs, ([], [*fixed, *after]), []

    with doing(Activity.COMPILING):
        return trace(step, [], ([], [*trainable, *others]), [], batch)


def _key_of(nest: Any) -> Any:
    arrays, structure = jax.tree.flatten(nest)
    return structure, *((array.shape, array.dtype) for array in arrays)
