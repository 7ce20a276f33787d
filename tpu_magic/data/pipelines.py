"""Undoing old TPU advice in a user's tf.data pipeline. Imported only when there is one."""

from typing import Any

import tensorflow as tf

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify

_BATCHING = ("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset")
_MAPPING = ("_MapDataset", "_ParallelMapDataset")
# Steps that change neither which rows there are nor what they hold.
_NEUTRAL = ("_PrefetchDataset", "_OptionsDataset", "CacheDataset", "_ShuffleDataset")


def undistributed(dataset: Any, name: str) -> Any:
    """The plain dataset behind one that the user has already spread over the replicas."""
    if isinstance(dataset, tf.data.Dataset):
        return dataset
    original = getattr(dataset, "_original_dataset", None)
    if original is None:
        raise TpuMagicError(
            f"`{name}` is already distributed. Pass the tf.data set itself, batched with the "
            "global batch size."
        )
    return original


def with_all_rows(dataset: Any, steps: int | None, name: str) -> tuple[Any, int | None]:
    """The dataset and step count that score each row once, where a short batch was dropped."""
    batching = _dropping_step(dataset)
    if batching is None:
        return dataset, steps
    whole = _rebuilt(dataset, batching)
    if whole.cardinality() == tf.data.INFINITE_CARDINALITY:
        return dataset, steps
    if steps:
        # `rows // batch_size` belongs to the same advice. Fewer steps ask for a subset.
        rows = _rebuilt(batching._input_dataset, batching).take((steps + 1) * batching._batch_size)
        if (
            rows.reduce(tf.constant(0, tf.int64), lambda n, _: n + 1) // batching._batch_size
            > steps
        ):
            return dataset, steps
    notify(
        f"`{name}` ends in drop_remainder=True, which would leave rows out of the score. "
        "All of its rows are scored, once each."
    )
    return whole, None


def _dropping_step(dataset: Any) -> Any:
    """The pipeline's last batching step, if that drops a short batch."""
    while type(dataset).__name__ in (*_MAPPING, *_NEUTRAL, "_RepeatDataset"):
        dataset = dataset._input_dataset
    drops = type(dataset).__name__ in _BATCHING and bool(dataset._drop_remainder)
    return dataset if drops else None


def _rebuilt(step: Any, batching: Any) -> Any:
    """The pipeline up to `step`, with the short batch of `batching` kept and no endless repeat."""
    kind = type(step).__name__
    if step is batching:
        rows = _rebuilt(step._input_dataset, batching)
        if kind == "_PaddedBatchDataset":
            return rows.padded_batch(step._batch_size, step._padded_shapes, step._padding_values)
        return rows.batch(step._batch_size)
    if kind not in (*_MAPPING, *_NEUTRAL, "_RepeatDataset"):
        return step
    source = _rebuilt(step._input_dataset, batching)
    if kind == "_RepeatDataset":
        return source if step._count < 0 else source.repeat(step._count)
    if source is step._input_dataset:
        return step
    if kind in _MAPPING:
        return source.map(step._map_func._func, num_parallel_calls=tf.data.AUTOTUNE)
    return source
