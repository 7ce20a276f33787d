"""Showing the whole batch to losses and metrics that may mix its rows, on TensorFlow workers.

Each replica has a share of the batch. Most of Keras's own losses score each row by itself, and its
metrics keep sums, so shares will do for those. Of the user's own nothing is known.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import keras
import tensorflow as tf

from tpu_magic.common.patching import patched
from tpu_magic.fitting.on_tensorflow.replicas import by_itself
from tpu_magic.upstream.train_internals import keras_mask, set_keras_mask

_KERAS_OWN_THAT_MIX = ("dice", "tversky", "circle")


def may_mix_rows(scorer: Any) -> bool:
    """Of a loss, a metric, or the function that one of them wraps."""
    if not str(getattr(scorer, "__module__", "")).startswith("keras."):
        return True
    if isinstance(scorer, FunctionType):
        return scorer.__name__ in _KERAS_OWN_THAT_MIX
    return any(may_mix_rows(part) for part in vars(scorer).values() if callable(part))


def metrics_of(model: Any) -> list[Any]:
    """Those given to `compile` and those of layers, without Keras's container of the former."""
    return [one for metric in model.metrics for one in getattr(metric, "metrics", None) or [metric]]


class WholeBatches:
    """Every replica updates the metrics that need it with all rows, and so has their result."""

    def __init__(self, model: Any, strategy: Any) -> None:
        self._strategy = strategy
        self._is_split = strategy.num_replicas_in_sync > 1
        self._metrics = [m for m in metrics_of(model) if self._is_split and may_mix_rows(m)]
        self.has_all = False
        # From outside the replicas, a metric reads as their sum, and its start is divided up.
        self.reset_metrics = self._on_replicas(lambda metric: metric.reset_state())
        self.count_metrics_once = self._on_replicas(_leave_to_first_replica)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """A block in which the training step is traced."""
        with ExitStack() as stack:
            score = keras.Loss.__call__

            def scoring(loss: Any, *args: Any, **kwargs: Any) -> Any:
                if "call" not in vars(loss) and may_mix_rows(loss):
                    stack.enter_context(patched(loss, "call", self._own_rows_of(loss)))
                return score(loss, *args, **kwargs)

            if self._is_split:
                stack.enter_context(patched(keras.Loss, "__call__", scoring))
            for metric in self._metrics:
                update = self._on_all_rows(metric.update_state)
                stack.enter_context(patched(metric, "update_state", update))
            yield

    def _on_replicas(self, action: Callable[[Any], None]) -> Callable[[], None]:
        def on_each_metric() -> None:
            for metric in self._metrics:
                self._strategy.run(action, args=(metric,))

        return tf.function(on_each_metric, autograph=False)

    def _own_rows_of(self, loss: Any) -> Callable[[Any, Any], Any]:
        """Keras goes on to weigh, mask and reduce the values of this replica's rows."""
        on_all_rows = self._on_all_rows(loss.call)

        def call(y_true: Any, y_pred: Any) -> Any:
            values = on_all_rows(y_true, y_pred)
            if self.has_all or not tf.is_tensor(values) or not values.shape.rank:
                return values
            context = tf.distribute.get_replica_context()
            replicas, rows = context.num_replicas_in_sync, tf.nest.flatten(y_pred)[0].shape[0]
            if values.shape[0] != rows * replicas:  # Such as a value for each class.
                return values / replicas if loss.reduction == "sum" else values

            def own(whole: Any) -> Any:
                shares = tf.stack(tf.split(whole, replicas))
                return tf.gather(shares, context.replica_id_in_sync_group)

            return _with_mask(own, values)

        return call

    def _on_all_rows(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def on_all_rows(*args: Any, **kwargs: Any) -> Any:
            if self.has_all:  # One loss or metric calls another.
                return function(*args, **kwargs)
            args, kwargs = keras.tree.map_structure(
                lambda part: _with_mask(_of_all_replicas, part) if tf.is_tensor(part) else part,
                (args, kwargs),
            )
            with patched(self, "has_all", True), by_itself():
                return function(*args, **kwargs)

        return on_all_rows


def _leave_to_first_replica(metric: Any) -> None:
    is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
    for variable in metric.variables:
        if variable.aggregation == "sum":
            variable.assign(tf.where(is_first, variable.value, tf.zeros_like(variable.value)))


def _with_mask(change: Callable[[Any], Any], tensor: Any) -> Any:
    changed = change(tensor)
    if (mask := keras_mask(tensor)) is not None:
        set_keras_mask(changed, change(mask))
    return changed


def _of_all_replicas(share: Any) -> Any:
    context = tf.distribute.get_replica_context()
    # Workers exchange only a few types.
    wide = share if share.dtype in (tf.float32, tf.float64) else tf.cast(share, tf.float64)
    if share.shape.rank == 0:  # Such as the loss of these rows, for a metric to track.
        return tf.cast(context.all_reduce("MEAN", wide), share.dtype)
    # Each puts its rows in their place among zeros, since workers cannot trace `all_gather`.
    replicas = context.num_replicas_in_sync
    is_own = tf.equal(tf.range(replicas), tf.cast(context.replica_id_in_sync_group, tf.int32))
    placed = tf.where(tf.reshape(is_own, [replicas] + [1] * share.shape.rank), wide, 0)
    return tf.cast(
        tf.concat(tf.unstack(context.all_reduce("SUM", placed), replicas), 0), share.dtype
    )
