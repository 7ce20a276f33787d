"""The fast path of `predict` on TensorFlow: Keras's own function, in a loop inside one graph."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.batches import MAX_STEPS_IN_A_CALL, Block
from tpu_magic.data.table import Batch, Table
from tpu_magic.fitting.engine import MAX_BYTES_IN_A_CALL
from tpu_magic.fitting.on_tensorflow.inputs import nested_like

# Tracing the loop takes about as long as calling Keras's function this many times.
FEWEST_STEPS = 100


def predictions(step: Callable[[Batch], Any], table: Table, blocks: list[Block]) -> Iterator[Any]:
    """The outputs of each batch. `step` maps a batch of tensors to the model's outputs."""
    for block in blocks:
        batches = (map_leaves(tf.convert_to_tensor, table.take(line)) for line in block)
        # Outside the loop, because it may create variables. It also shows what the outputs are.
        first = step(batch := next(batches))
        yield map_leaves(np.asarray, first)
        if len(block) > 1 and all(isinstance(output, tf.Tensor) for output in leaves(first)):
            yield from _in_a_loop(_loop(step, batch, first), table, block[1:], batch, first)
        else:  # The loop cannot join ragged or sparse outputs.
            yield from (map_leaves(np.asarray, step(batch)) for batch in batches)


def _in_a_loop(loop: Any, table: Table, block: Block, batch: Batch, outputs: Any) -> Iterator[Any]:
    nbytes = sum(part.shape.num_elements() * part.dtype.size for part in leaves((batch, outputs)))
    stride = min(MAX_STEPS_IN_A_CALL, max(1, MAX_BYTES_IN_A_CALL // max(1, nbytes)))
    for start in range(0, len(block), stride):
        lines = block[start : start + stride]
        rows = leaves(table.take(lines.ravel()))
        joined = loop(*(array.reshape(*lines.shape, *array.shape[1:]) for array in rows))
        parts = (np.array_split(np.asarray(output), len(lines)) for output in joined)
        yield from (nested_like(outputs, each) for each in zip(*parts, strict=True))


def _loop(step: Callable[[Batch], Any], batch: Batch, outputs: Any) -> Any:
    """From stacked batches to the joined outputs, both flat."""

    def run(*stacks: Any) -> list[Any]:
        def body(number: Any, arrays: list[Any]) -> Any:
            results = leaves(step(nested_like(batch, (stack[number] for stack in stacks))))
            pairs = zip(arrays, results, strict=True)
            return number + 1, [array.write(number, result) for array, result in pairs]

        count = tf.shape(stacks[0])[0]
        empty = [tf.TensorArray(part.dtype, count, infer_shape=False) for part in leaves(outputs)]
        _, full = tf.while_loop(lambda n, _: n < count, body, (0, empty), parallel_iterations=1)
        return [array.concat() for array in full]

    signature = [tf.TensorSpec((None, *array.shape), array.dtype) for array in leaves(batch)]
    return tf.function(run, autograph=False).get_concrete_function(*signature)
