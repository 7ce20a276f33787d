"""A user's tf.data pipeline, and undoing old TPU advice in it. Imported only when there is one."""

from typing import Any

import tensorflow as tf

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.upstream import tf_pipelines
from tpu_magic.upstream.tf_pipelines import BATCH, INPUT, MAP, PADDED_BATCH, REPEAT, SHUFFLE

_KEEPING_BATCHES = (None, MAP, REPEAT, SHUFFLE)


def undistributed(dataset: Any, name: str) -> Any:
    """The plain dataset behind one that the user has already spread over the replicas."""
    if isinstance(dataset, tf.data.Dataset):
        return dataset
    if not isinstance(dataset, tf_pipelines.DISTRIBUTED.get()):  # It was made by a function.
        raise TpuMagicError(
            f"`{name}` is already distributed. Pass the tf.data set itself, batched with the "
            "global batch size."
        )
    return tf_pipelines.BEFORE_DISTRIBUTION.of(dataset)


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
        size = tf_pipelines.BATCH_SIZE.of(batching)
        rows = _rebuilt(INPUT.of(batching), batching).take((steps + 1) * size)
        if rows.reduce(tf.constant(0, tf.int64), lambda n, _: n + 1) // size > steps:
            return dataset, steps
    notify(
        f"`{name}` ends in drop_remainder=True, which would leave rows out of the score. "
        "All of its rows are scored, once each."
    )
    return whole, None


def _dropping_step(dataset: Any) -> Any:
    """The pipeline's last batching step, if that drops a short batch."""
    while (kind := tf_pipelines.name_of(dataset)) in _KEEPING_BATCHES:
        dataset = INPUT.of(dataset)
    drops = kind in (BATCH, PADDED_BATCH) and tf_pipelines.DROPS_REMAINDER.of(dataset)
    return dataset if drops else None


def _rebuilt(step: Any, batching: Any) -> Any:
    """The pipeline up to `step`, with the short batch of `batching` kept and no endless repeat."""
    kind = tf_pipelines.name_of(step)
    if step is not batching and kind not in _KEEPING_BATCHES:
        return step
    source = _rebuilt(INPUT.of(step), batching)
    if kind == PADDED_BATCH:
        padding = tf_pipelines.PADDED_SHAPES.of(step), tf_pipelines.PADDING.of(step)
        return source.padded_batch(tf_pipelines.BATCH_SIZE.of(step), *padding)
    if kind == BATCH:
        return source.batch(tf_pipelines.BATCH_SIZE.of(step))
    if kind == REPEAT:
        count = tf_pipelines.REPEAT_COUNT.of(step)
        return source if count < 0 else source.repeat(count)
    if source is INPUT.of(step):
        return step
    if kind == MAP:
        return source.map(tf_pipelines.mapped_function(step), num_parallel_calls=tf.data.AUTOTUNE)
    return source
