"""Making several TensorFlow replicas compute what one device would.

Left alone, Keras divides its own losses by the number of replicas and sums the gradients. A loss
that a custom step computes by hand is then counted once for each replica, one that it logs is too
small, and gradients are clipped before they are summed. Here each replica is instead a small
device of its own: its loss is the loss of its rows, and gradients are averaged before the
optimizer sees them.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal

import keras
import tensorflow as tf

from tpu_magic.common.patching import patched, wrapped
from tpu_magic.upstream import tf_replicas
from tpu_magic.upstream.keras_trainer import all_layers

_SEED_STRIDE = 1_000_003
Rows = Literal["a share of one batch", "a batch of its own", "the same batch"]


class _Replicas:
    """What each replica has. No context variable will do: each runs in a thread of its own."""

    rows: Rows = "a batch of its own"
    lock = threading.RLock()  # So threads that have a scope each take turns.


@contextmanager
def as_one_device(model: Any, count: int) -> Iterator[None]:
    """Patch Keras for the steps that this block traces or runs on `count` replicas.

    The patches are the whole process's, and change nothing for a thread without a strategy.
    """
    with ExitStack() as stack:
        if count > 1 or tf.distribute.has_strategy():
            stack.enter_context(tf_replicas.wrapping_optimizers_ops(_BranchingTogether))
        if count > 1:
            for layer in all_layers(model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    stack.enter_context(patched(layer, "synchronized", True))
            for patch in _patches():
                stack.enter_context(patch)
        yield


def sharing_batches(sharing: bool) -> AbstractContextManager[None]:
    return _having("a share of one batch" if sharing else "a batch of its own")


def same_batch() -> AbstractContextManager[None]:
    return _having("the same batch")


def by_itself() -> AbstractContextManager[None]:
    """Within a replica's step, a part in which it has all rows and meets no other replica."""
    return patched(_Replicas, "rows", "the same batch")  # The step's caller holds the lock.


@contextmanager
def _having(rows: Rows) -> Iterator[None]:
    with _Replicas.lock, patched(_Replicas, "rows", rows):
        yield


def _patches() -> list[AbstractContextManager[None]]:
    return [
        tf_replicas.wrapping(tf_replicas.LOSS_SCALING, _unchanged),
        tf_replicas.wrapping(tf_replicas.LOSS_UNSCALING, _unchanged),
        tf_replicas.wrapping(tf_replicas.LOSS_REDUCTION, _over_the_whole_batch),
        tf_replicas.wrapping(tf_replicas.LOSS_MASKING, _masking_the_whole_batch),
        wrapped(tf.nn, "compute_average_loss", _times_replicas),
        wrapped(tf.nn, "scale_regularization_loss", _times_replicas),
        wrapped(keras.Optimizer, "apply", _averaging_first),
        # So that an overflow on any replica makes all of them skip the step.
        wrapped(keras.optimizers.LossScaleOptimizer, "apply", _averaging_first),
        tf_replicas.wrapping_sum_of_gradients(keras.Optimizer, _without_summing),
        wrapped(keras.random.SeedGenerator, "next", _by_replica),
    ]


def _times_replicas(original: Any) -> Any:
    """TensorFlow's own helpers divide by the replicas, expecting a sum of gradients."""
    return lambda *args, **kwargs: (
        original(*args, **kwargs) * tf.distribute.get_strategy().num_replicas_in_sync
    )


def _without_summing(_: Any) -> Any:
    return lambda optimizer, pairs: list(pairs)


def _unchanged(_: Any) -> Any:
    return lambda value: value


def _sharing_context() -> Any:
    return tf.distribute.get_replica_context() if _Replicas.rows == "a share of one batch" else None


def _share_of(amount: Any, context: Any) -> Any:
    """This replica's amount over the replicas' mean amount."""
    return tf.math.divide_no_nan(amount, context.all_reduce("MEAN", tf.stop_gradient(amount)))


def _over_the_whole_batch(original: Any) -> Any:
    def reduce_values(values: Any, sample_weight: Any = None, reduction: Any = "mean") -> Any:
        loss = original(values, sample_weight, reduction)
        context = _sharing_context()
        if context is None or values.shape.rank == 0:
            return loss
        if reduction == "sum":
            return loss * context.num_replicas_in_sync
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            return loss * _share_of(tf.cast(tf.reduce_sum(sample_weight), loss.dtype), context)
        return loss

    return reduce_values


def _masking_the_whole_batch(original: Any) -> Any:
    def apply_mask(sample_weight: Any, mask: Any, dtype: Any, reduction: Any) -> Any:
        weights = original(sample_weight, mask, dtype, reduction)
        context = _sharing_context()
        if context is None or mask is None or reduction not in ("mean", "sum_over_batch_size"):
            return weights
        return weights * _share_of(tf.reduce_sum(tf.cast(mask, weights.dtype)), context)

    return apply_mask


def _averaging_first(original: Any) -> Any:
    def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        if context := tf.distribute.get_replica_context():
            present = [grad for grad in grads if grad is not None]
            sums = iter(context.all_reduce("SUM", present) if present else ())
            share = 1 / context.num_replicas_in_sync
            grads = [None if grad is None else tf.scalar_mul(share, next(sums)) for grad in grads]
        return original(optimizer, grads, trainable_variables)

    return apply


class _BranchingTogether:
    """Stands in for `keras.ops` in the optimizer, which accumulates gradients in a `cond`.

    Mirrored replicas cannot meet for an update inside a branch, so they meet before it.
    """

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._module, name)
        return _BranchingTogether(member) if name == "ops" else member

    def cond(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        context = tf.distribute.get_replica_context()
        is_replica = context is not None and tf.distribute.has_strategy()
        if not is_replica or not tf_replicas.replicas_meet(context.strategy):
            return self._module.cond(condition, if_true, if_false)

        def together(strategy: Any, conditions: Any, if_true: Any, if_false: Any) -> None:
            def take(branches: Any) -> None:
                strategy.extended.call_for_each_replica(lambda branch: branch(), (branches,))

            condition = strategy.experimental_local_results(conditions)[0]
            tf.cond(condition, lambda: take(if_true), lambda: take(if_false))

        return context.merge_call(together, (condition, if_true, if_false))


def _by_replica(original: Any) -> Any:
    def next_seed(generator: Any, *args: Any, **kwargs: Any) -> Any:
        seed = original(generator, *args, **kwargs)
        context = tf.distribute.get_replica_context()
        if context is None or _Replicas.rows == "the same batch":
            return seed
        replica = tf.cast(context.replica_id_in_sync_group, seed.dtype)
        return seed + tf.stack([replica * _SEED_STRIDE, tf.zeros_like(replica)])

    return next_seed
