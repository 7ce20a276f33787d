"""Many steps of a model as one TensorFlow function."""

from functools import partial
from typing import Any

import tensorflow as tf

from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import Phase
from tpu_magic.fitting.on_tensorflow.inputs import nested_like, spread
from tpu_magic.fitting.on_tensorflow.replicas import sharing_batches


def trace_pass(
    model: Any, strategy: Any, phase: Phase, data: Batch, size: int, lanes: int, alike: bool
) -> Any:
    """The concrete `(first, rows, batches, *data) -> logs`.

    `rows` has a line of `size` row numbers for each of `lanes` lanes in each round. Each replica
    reads its own lane, or with `alike` they all read the only one. The first `batches` lines
    count; the metrics of any replica beyond them stay as they were. `first` resets the metrics.
    """
    step = getattr(model, f"{phase}_step")
    if model.jit_compile:
        step = tf.function(step, jit_compile=True)
    may_idle = phase == "test" and lanes > 1

    def replica_step(batch: Batch, counts: Any) -> Any:
        if not may_idle:
            return step(batch)
        before = [tf.identity(variable.value) for variable in model.metrics_variables]
        logs = step(batch)
        for variable, value in zip(model.metrics_variables, before, strict=True):
            variable.assign(tf.where(counts, variable.value, value))
        return logs

    def one_round(number: Any, rows: Any, batches: Any, tensors: Batch) -> Any:
        lines = tf.unstack(tf.gather(rows, number), lanes)
        shares = [map_leaves(partial(tf.gather, indices=line), tensors) for line in lines]
        batch, counts = shares[0], True
        if lanes > 1:
            columns = zip(*map(leaves, shares), strict=True)
            batch = nested_like(data, [spread(strategy, column) for column in columns])
            counts = spread(strategy, [number * lanes + lane < batches for lane in range(lanes)])
        logs = strategy.experimental_local_results(strategy.run(replica_step, (batch, counts)))
        return tf.nest.map_structure(lambda *values: _mean(values), *logs)

    def run(first: Any, rows: Any, batches: Any, *flat: Any) -> Any:
        tensors = nested_like(data, flat)
        _reset_metrics_if(first, model, strategy)
        layout: list[Any] = []

        def body(number: Any, _: Any) -> Any:
            layout[:] = [one_round(number, rows, batches, tensors)]
            return number + 1, tf.raw_ops.OptionalFromValue(components=tf.nest.flatten(layout[0]))

        # The last step's logs leave the loop boxed, since their types are unknown before it.
        empty = tf.raw_ops.OptionalNone()
        _, boxed = tf.while_loop(
            lambda number, _: number < tf.shape(rows)[0], body, (0, empty), parallel_iterations=1
        )
        if alike:
            results = strategy.experimental_local_results(strategy.run(model.get_metrics_result))[0]
        else:
            results = model.get_metrics_result()
        return results if set(results) == set(layout[0]) else _unboxed(boxed, layout[0])

    signature = [
        tf.TensorSpec((), tf.bool),
        tf.TensorSpec((None, lanes, size), tf.int32),
        tf.TensorSpec((), tf.int32),
        *(tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in leaves(data)),
    ]
    with sharing_batches(phase == "train"):
        return tf.function(run, autograph=False).get_concrete_function(*signature)


def _reset_metrics_if(first: Any, model: Any, strategy: Any) -> None:
    def reset(first: Any) -> None:
        before = [tf.identity(variable.value) for variable in model.metrics_variables]
        model.reset_metrics()
        for variable, value in zip(model.metrics_variables, before, strict=True):
            variable.assign(tf.where(first, variable.value, value))

    strategy.run(reset, (first,))


def _mean(values: tuple[Any, ...]) -> Any:
    return tf.convert_to_tensor(values[0]) if len(values) == 1 else tf.reduce_mean(values, axis=0)


def _unboxed(boxed: Any, layout: Any) -> Any:
    tensors = tf.nest.flatten(layout)
    values = tf.raw_ops.OptionalGetValue(
        optional=boxed,
        output_types=[tensor.dtype for tensor in tensors],
        output_shapes=[tensor.shape for tensor in tensors],
    )
    return tf.nest.pack_sequence_as(layout, values)
