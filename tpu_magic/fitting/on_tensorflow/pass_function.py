"""Many steps of a model as one TensorFlow function."""

from functools import partial
from typing import Any

import tensorflow as tf

from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import Phase
from tpu_magic.fitting.on_tensorflow.inputs import nested_like, per_replica
from tpu_magic.fitting.on_tensorflow.replicas import run_step


def trace_pass(
    model: Any, strategy: Any, phase: Phase, specs: Batch, size: int | None, split: bool
) -> Any:
    """The concrete `(first, rows, *data) -> logs`, for data with these `specs`.

    `rows` has a line of `size` row numbers for each step. `first` resets the metrics.
    """
    step = getattr(model, f"{phase}_step")
    if model.jit_compile:
        step = tf.function(step, jit_compile=True)

    def one_step(line: Any, tensors: Batch) -> Any:
        batch = per_replica(strategy, map_leaves(partial(tf.gather, indices=line), tensors), split)
        logs = run_step(model, strategy, split, step, (batch,))
        return map_leaves(tf.convert_to_tensor, strategy.experimental_local_results(logs)[0])

    def run(first: Any, rows: Any, *flat: Any) -> Any:
        tensors = nested_like(specs, flat)
        run_step(model, strategy, False, partial(_reset_metrics_if, model), (first,))
        layout: list[Any] = []

        def body(number: Any, _: Any) -> Any:
            layout[:] = [one_step(tf.gather(rows, number), tensors)]
            return number + 1, tf.raw_ops.OptionalFromValue(components=tf.nest.flatten(layout[0]))

        # The last step's logs leave the loop boxed, since their types are unknown before it.
        empty = tf.raw_ops.OptionalNone()
        _, boxed = tf.while_loop(
            lambda number, _: number < tf.shape(rows)[0], body, (0, empty), parallel_iterations=1
        )
        results = model.get_metrics_result()
        return results if set(results) == set(layout[0]) else _unboxed(boxed, layout[0])

    signature = [tf.TensorSpec((), tf.bool), tf.TensorSpec((None, size), tf.int32), *leaves(specs)]
    return tf.function(run, autograph=False).get_concrete_function(*signature)


def _reset_metrics_if(model: Any, first: Any) -> None:
    before = [tf.identity(variable.value) for variable in model.metrics_variables]
    model.reset_metrics()
    for variable, value in zip(model.metrics_variables, before, strict=True):
        variable.assign(tf.where(first, variable.value, value))


def _unboxed(boxed: Any, layout: Any) -> Any:
    tensors = tf.nest.flatten(layout)
    values = tf.raw_ops.OptionalGetValue(
        optional=boxed,
        output_types=[tensor.dtype for tensor in tensors],
        output_shapes=[tensor.shape for tensor in tensors],
    )
    return tf.nest.pack_sequence_as(layout, values)
