"""Making several TensorFlow replicas compute what one device would.

A step's batch is either split or whole. Split, each replica is a small device of its own: its loss
is the loss of its rows, and gradients are averaged before the optimizer clips or accumulates them.
Whole, each replica computes all of the batch as if it were alone, and the first one counts.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any

import keras
import tensorflow as tf

from tpu_magic.common.notices import inform
from tpu_magic.common.patching import patched, setting, wrapped
from tpu_magic.data.arrays import map_leaves
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import final_logs
from tpu_magic.upstream import tf_replicas
from tpu_magic.upstream.keras_trainer import all_layers

_KERAS_PARTS = tuple(
    f"keras.src.{package}"
    for package in (
        *("activations", "applications", "backend", "layers", "losses", "metrics", "models"),
        *("ops", "trainers"),
    )
)
_MIXING = frozenset(
    {
        *("circle", "dice", "tversky"),
        *("CutMix", "Equalization", "Lambda", "MelSpectrogram", "MixUp", "Mosaic"),
        "TextVectorization",  # It pads to the longest row.
    }
)
_ARITHMETIC = frozenset({"Add", "Multiply", "Subtract", "TrueDivide"})

Patch = AbstractContextManager[None]

_SEED_STRIDE = 1_000_003
_lock = threading.RLock()  # The patches are the whole process's, so threads take turns.
_run_in_its_place: ContextVar[Callable[..., Any] | None] = ContextVar("run", default=None)


class Splitting:
    """Whether the replicas can split a built model's batches.

    That is known only of Keras's own layers, losses and metrics, and not of all of those.
    """

    def __init__(self, model: keras.Model, replicas: int) -> None:
        self._replicas = replicas
        self._obstacle = next(_mixing_parts(model), None) if replicas > 1 else None

    def splits(self, rows: int) -> bool:
        return self._replicas > 1 and self._obstacle is None and rows % self._replicas == 0

    def explain(self, batch_size: int) -> None:
        """Say why the devices do not split the batches, if they do not."""
        if self._obstacle:
            cause = f"{self._obstacle} may need all of its rows"
            cure = "JAX splits the batches of any model (`%env KERAS_BACKEND=jax` in a new kernel)"
        elif batch_size % self._replicas:
            cause = f"{self._replicas} does not divide the batch size"
            cure = f"A multiple of {self._replicas} is split among them"
        else:
            return
        inform(
            f"Each of TensorFlow's {self._replicas} devices computes the whole batch, because "
            f"{cause}. That is exact, but no faster than one device. {cure}."
        )


def _mixing_parts(model: keras.Model) -> Iterator[str]:
    yield from _mixing_among(model, set())
    layers = all_layers(model)
    if any(type(e) is keras.layers.InputLayer and e.batch_shape[0] for e in layers):
        yield "an `Input` with a fixed batch size"
    if any(len(output.shape) < 2 for output in getattr(model, "outputs", ())):
        yield "the loss of an output with one axis"  # Losses reduce the last axis.
    if any(type(each) is keras.layers.Masking or vars(each).get("mask_zero") for each in layers):
        # Keras does not synchronise masked statistics.
        yield from (f"`{e.name}`" for e in layers if type(e) is keras.layers.BatchNormalization)


def _mixing_among(value: Any, seen: set[int]) -> Iterator[str]:
    """Of `value`, and of the functions, layers, losses and metrics that it holds."""
    if id(value) in seen or isinstance(value, keras.Initializer | keras.constraints.Constraint):
        return
    seen.add(id(value))
    if isinstance(value, dict):
        if any(axis == 0 for axis in keras.tree.flatten(value.get("axis"))):
            yield "`axis=0`"
        # A penalty on weights never sees the rows.
        parts = [part for name, part in value.items() if not _is_weight_penalty(str(name))]
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif not callable(value):
        return
    elif _may_mix(value):
        yield f"`{_name_of(value)}`"
        return
    else:
        parts = [vars(value)]
    for part in parts:
        yield from _mixing_among(part, seen)


def _is_weight_penalty(name: str) -> bool:
    return name.endswith("_regularizer") and not name.endswith("activity_regularizer")


def _may_mix(part: Any) -> bool:
    module, name = str(getattr(part, "__module__", "")), _name_of(part)
    if not module.startswith(_KERAS_PARTS) or name in _MIXING:
        return True
    if isinstance(part, keras.layers.Attention):  # Without an axis of time, it attends to rows.
        return len(part.output.shape) < 3
    if isinstance(part, keras.Operation) and not isinstance(part, keras.Layer):
        # Broadcasting rows against rows shows as a second axis of unknown size.
        return name not in _ARITHMETIC or None in part.output.shape[1:]
    return bool(getattr(part, "stateful", False))


def _name_of(part: Any) -> str:
    return part.__name__ if isinstance(part, FunctionType) else type(part).__name__


def per_replica(strategy: Any, batch: Batch, split: bool) -> Any:
    """Each replica's equal share of the rows, or without `split` the batch as it is."""

    def shares_of(tensor: Any) -> Any:
        shares = tf.split(tensor, strategy.num_replicas_in_sync)
        return strategy.experimental_distribute_values_from_function(
            lambda context: shares[context.replica_id_in_sync_group]
        )

    return map_leaves(shares_of, batch) if split else batch


def run_step(
    model: keras.Model, strategy: Any, split: bool, step: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    """`strategy.run`, for one step of the model. Of a whole batch there is only one result."""
    run, count = partial(type(strategy).run, strategy), strategy.num_replicas_in_sync
    with _lock, ExitStack() as stack:
        if count > 1 or tf.distribute.has_strategy():
            stack.enter_context(tf_replicas.wrapping_optimizers_ops(_BranchingTogether))
        if count == 1:
            return run(step, args)
        for patch in _when_split(model, count) if split else _when_whole(model, strategy):
            stack.enter_context(patch)
        if split:
            return run(step, args)
        return strategy.experimental_local_results(run(partial(_alone, model, step), args))[0]


@contextmanager
def through_run_step(
    model: keras.Model, strategy: Any, split: bool, *, has_logs: bool
) -> Iterator[None]:
    """A block in which Keras's own step functions call `run_step` in place of `strategy.run`."""

    def run(step: Callable[..., Any], args: tuple[Any, ...] = ()) -> Any:
        outputs = run_step(model, strategy, split, step, args)
        # Keras would average the replicas' logs, which is right only for plain means.
        return final_logs(model, outputs) if split and has_logs else outputs

    def redirected(original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (_run_in_its_place.get() or original)(*args, **kwargs)

    with setting(_run_in_its_place, run), wrapped(strategy, "run", redirected):
        yield


def _alone(model: keras.Model, step: Callable[..., Any], *args: Any) -> Any:
    """A metric reads as the sum of its replicas. Each gets that sum, and the first keeps it."""
    context = tf.distribute.get_replica_context()
    for variable in _summed(model.metrics_variables):
        variable.assign(context.all_reduce("SUM", tf.identity(variable.value)))
    # A metric may return its variable, which is about to change.
    outputs = tf.nest.map_structure(_read, step(*args))
    for variable in _summed(model.metrics_variables):
        variable.assign(_only_on_first(variable.value))
    return outputs


def _read(value: Any) -> Any:
    is_variable = isinstance(value, tf.Variable | keras.Variable)
    return tf.convert_to_tensor(value) if is_variable else value


def _summed(variables: list[Any]) -> list[Any]:
    return [variable for variable in variables if variable.aggregation == "sum"]


def _only_on_first(value: Any) -> Any:
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    return tf.where(tf.equal(replica, 0), value, tf.zeros_like(value))


def _when_whole(model: keras.Model, strategy: Any) -> Iterator[Patch]:
    count = strategy.num_replicas_in_sync

    def replicas(_: Any) -> int:
        """Keras, TensorFlow's helpers and users' steps divide a loss by it."""
        is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
        return 1 if is_replica else count

    def from_first(assign: Any) -> Any:
        return lambda value: assign(_only_on_first(value))

    yield patched(type(strategy), "num_replicas_in_sync", property(replicas))
    yield from _weighing_gradients(lambda: _only_on_first(1.0))
    for weight in _summed(model.non_trainable_weights):
        if weight.synchronization != "on_read":  # TensorFlow adds up what the replicas assign.
            yield wrapped(weight, "assign", from_first)


def _when_split(model: keras.Model, count: int) -> Iterator[Patch]:
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.BatchNormalization):
            yield patched(layer, "synchronized", True)
    for scaling in tf_replicas.LOSS_SCALING, tf_replicas.LOSS_UNSCALING:
        yield tf_replicas.wrapping(scaling, lambda _: _unchanged)
    yield tf_replicas.wrapping(tf_replicas.LOSS_REDUCTION, _over_the_whole_batch)
    yield tf_replicas.wrapping(tf_replicas.LOSS_MASKING, _masking_the_whole_batch)
    yield wrapped(keras.random.SeedGenerator, "next", _by_replica)
    yield from _weighing_gradients(lambda: 1 / count)


def _weighing_gradients(weight: Callable[[], Any]) -> Iterator[Patch]:
    """Give the optimizer the replicas' weighted sum, so that all of them take the same step."""

    def summing_first(original: Any) -> Any:
        def apply(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
            if tf.distribute.has_strategy() and (context := tf.distribute.get_replica_context()):
                present = [
                    tf.scalar_mul(tf.cast(weight(), g.dtype), g) for g in grads if g is not None
                ]
                sums = iter(context.all_reduce("SUM", present) if present else ())
                grads = [None if grad is None else next(sums) for grad in grads]
            return original(optimizer, grads, trainable_variables)

        return apply

    def without_summing(_: Any) -> Any:
        return lambda optimizer, pairs: list(pairs)

    yield wrapped(keras.Optimizer, "apply", summing_first)
    # So that an overflow on any replica makes all of them skip the step.
    yield wrapped(keras.optimizers.LossScaleOptimizer, "apply", summing_first)
    yield tf_replicas.wrapping(tf_replicas.SUM_OF_GRADIENTS, without_summing, keras.Optimizer)


def _unchanged(loss: Any) -> Any:
    return loss


def _share_of(amount: Any, context: Any) -> Any:
    """This replica's amount over the replicas' mean amount."""
    return tf.math.divide_no_nan(amount, context.all_reduce("MEAN", tf.stop_gradient(amount)))


def _over_the_whole_batch(original: Any) -> Any:
    def reduce_values(values: Any, sample_weight: Any = None, reduction: Any = "mean") -> Any:
        loss = original(values, sample_weight, reduction)
        context = tf.distribute.get_replica_context()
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
        context = tf.distribute.get_replica_context()
        if context is None or mask is None or reduction not in ("mean", "sum_over_batch_size"):
            return weights
        return weights * _share_of(tf.reduce_sum(tf.cast(mask, weights.dtype)), context)

    return apply_mask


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
        if not is_replica or not tf_replicas.REPLICAS_MEET.of(context.strategy.extended)():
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
