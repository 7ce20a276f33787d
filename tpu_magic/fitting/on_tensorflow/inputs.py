"""Batches as TensorFlow takes them."""

from typing import Any

import tensorflow as tf

from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.table import Batch, Table
from tpu_magic.fitting.array_feeds import Block


def dataset_of(table: Table, block: Block) -> Any:
    """A prefetching dataset with one static shape. Only the row numbers are in its graph."""
    sample = table.take(block[0])
    arrays = leaves(sample)

    def read(rows: Any) -> Any:
        types = [tf.as_dtype(array.dtype) for array in arrays]
        tensors = tf.numpy_function(lambda line: leaves(table.take(line)), [rows], types)
        pairs = zip(tf.nest.flatten(tensors), arrays, strict=True)
        return tuple(tf.ensure_shape(tensor, array.shape) for tensor, array in pairs)

    dataset = tf.data.Dataset.from_tensor_slices(block)
    flat = dataset.map(tf.autograph.experimental.do_not_convert(read)).prefetch(2)
    return (nested_like(sample, tensors) for tensors in flat)


def nested_like(nest: Any, flat: Any) -> Any:
    items = iter(flat)
    return map_leaves(lambda _: next(items), nest)


def per_replica(strategy: Any, batch: Batch, split: bool = True) -> Any:
    """Each replica's equal share of the rows, or with `split=False` the whole batch for each."""
    count = strategy.num_replicas_in_sync
    if count == 1:
        return batch
    return map_leaves(
        lambda tensor: spread(strategy, tf.split(tensor, count) if split else [tensor] * count),
        batch,
    )


def spread(strategy: Any, values: Any) -> Any:
    """One value for each replica."""
    return strategy.experimental_distribute_values_from_function(
        lambda context: values[context.replica_id_in_sync_group]
    )
