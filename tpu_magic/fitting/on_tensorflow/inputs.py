"""Batches as TensorFlow takes them."""

from typing import Any

import tensorflow as tf

from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.batches import Block
from tpu_magic.data.table import Batch, Table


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


def per_replica(strategy: Any, batch: Batch, split: bool) -> Any:
    """Each replica's equal share of the rows, or without `split` the batch as it is."""

    def shares_of(tensor: Any) -> Any:
        shares = tf.split(tensor, strategy.num_replicas_in_sync)
        return strategy.experimental_distribute_values_from_function(
            lambda context: shares[context.replica_id_in_sync_group]
        )

    return map_leaves(shares_of, batch) if split else batch
