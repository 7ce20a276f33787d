"""Batches as TensorFlow takes them."""

from typing import Any

import tensorflow as tf

from tpu_magic.data.arrays import map_leaves
from tpu_magic.data.table import Batch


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
