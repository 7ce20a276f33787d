"""Making several TensorFlow replicas compute what one device would.

Left alone, Keras divides its own losses by the number of replicas and sums the gradients. A loss
that a custom step computes by hand is then counted once for each replica, one that it logs is too
small, and gradients are clipped before they are summed. Here each replica is instead a small
device of its own: its loss is the loss of its rows, and gradients are averaged before the
optimizer sees them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.losses import loss as keras_loss
from keras.src.optimizers import base_optimizer

from tpu_magic.common.patching import patched

_SEED_STRIDE = 1_000_003
_active: ContextVar[bool] = ContextVar("replicas act as one device", default=False)


class Replicas:
    """Whether the replicas now share the rows of a batch (training) or each have a whole one."""

    sharing = False


@contextmanager
def as_one_device(model: Any, count: int) -> Iterator[None]:
    """Patch Keras for the steps that this block traces or runs on `count` replicas."""
    with ExitStack() as stack:
        if count > 1:
            for layer in model._flatten_layers():
                if isinstance(layer, keras.layers.BatchNormalization):
                    stack.enter_context(patched(layer, "synchronized", True))
        if count > 1 and not _active.get():  # A callback may call `evaluate` during `fit`.
            stack.callback(_active.reset, _active.set(True))
            for owner, name, wrap in _patches(count):
                stack.enter_context(patched(owner, name, wrap(getattr(owner, name))))
        yield


@contextmanager
def sharing_batches(sharing: bool) -> Iterator[None]:
    # Not a context variable: MirroredStrategy runs each replica in a thread of its own.
    with patched(Replicas, "sharing", sharing):
        yield


def _patches(count: int) -> list[tuple[Any, str, Callable[[Any], Any]]]:
    def times_replicas(original: Any) -> Any:
        # TensorFlow's own helpers divide by the replicas, expecting a sum of gradients.
        return lambda *args, **kwargs: original(*args, **kwargs) * count

    return [
        (keras_loss, "scale_loss_for_distribution", _unchanged),
        (keras_loss, "unscale_loss_for_distribution", _unchanged),
        (keras_loss, "reduce_values", _over_the_whole_batch),
        (keras_loss, "apply_mask", _masking_the_whole_batch),
        (tf.nn, "compute_average_loss", times_replicas),
        (tf.nn, "scale_regularization_loss", times_replicas),
        (TFOptimizer, "apply", _averaging_first),
        # So that an overflow on any replica makes all of them skip the step.
        (keras.optimizers.LossScaleOptimizer, "apply", _averaging_first),
        # It reaches `cond` through `ops` in Keras 3.13, and through `backend.ops` in 3.16.
        (
            base_optimizer,
            "ops" if hasattr(base_optimizer, "ops") else "backend",
            _BranchingTogether,
        ),
        (TFOptimizer, "_all_reduce_sum_gradients", lambda _: lambda self, pairs: list(pairs)),
        (keras.random.SeedGenerator, "next", _by_replica),
    ]


def _unchanged(_: Any) -> Any:
    return lambda value: value


def _sharing_context() -> Any:
    return tf.distribute.get_replica_context() if Replicas.sharing else None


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
        if context is None or not context.strategy.extended._use_merge_call():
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
        if context is None:
            return seed
        replica = tf.cast(context.replica_id_in_sync_group, seed.dtype)
        return seed + tf.stack([replica * _SEED_STRIDE, tf.zeros_like(replica)])

    return next_seed
