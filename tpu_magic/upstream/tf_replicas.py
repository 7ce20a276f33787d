"""Where Keras and TensorFlow treat the replicas of a strategy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from tpu_magic.common.patching import wrapped
from tpu_magic.upstream.names import PrivateName

Wrap = Callable[[Any], Any]

_LOSS = "keras.src.losses.loss"
LOSS_SCALING = PrivateName(_LOSS, "scale_loss_for_distribution")
LOSS_UNSCALING = PrivateName(_LOSS, "unscale_loss_for_distribution")
LOSS_REDUCTION = PrivateName(_LOSS, "reduce_values")
LOSS_MASKING = PrivateName(_LOSS, "apply_mask")
SUM_OF_GRADIENTS = PrivateName("keras.Optimizer", "_all_reduce_sum_gradients")
_OPTIMIZERS = "keras.src.optimizers.base_optimizer"
_OPTIMIZERS_BACKEND = PrivateName(_OPTIMIZERS, "backend")
# Tells whether the replicas are threads that meet for each update, as mirrored ones are.
REPLICAS_MEET = PrivateName("tensorflow.distribute.StrategyExtended", "_use_merge_call")

# What ties a variable, a model or an optimizer to the devices that it was made for.
SET_STORAGE = PrivateName("keras.Variable", "_initialize")
MODEL_STRATEGY = PrivateName("keras.Model", "_distribute_strategy")
OPTIMIZER_STRATEGY = PrivateName("keras.Optimizer", "_distribution_strategy")
_KEY = PrivateName("keras.Optimizer", "_var_key")


def wrapping(function: PrivateName, wrap: Wrap, owner: Any = None) -> AbstractContextManager[None]:
    """Wrap one of the functions above for a block. A method needs its class as `owner`."""
    owner = owner or import_module(function.home)
    function.of(owner)
    return wrapped(owner, function.name, wrap)


def wrapping_optimizers_ops(wrap: Wrap) -> AbstractContextManager[None]:
    """Wrap the module through which optimizers reach `cond`: `ops`, or later `backend`."""
    _OPTIMIZERS_BACKEND.get()
    module = import_module(_OPTIMIZERS)
    return wrapped(module, "ops" if hasattr(module, "ops") else _OPTIMIZERS_BACKEND.name, wrap)


def rename_variables(optimizer: Any, moves: list[tuple[Any, Any]]) -> None:
    """An optimizer knows a variable by its storage. `moves` pairs each old one with its new."""
    key = _KEY.of(optimizer)
    new_keys = {key(old): key(new) for old, new in moves}
    for table in vars(optimizer).values():  # Releases differ in which they keep by variable.
        if isinstance(table, dict):
            table.update({new_keys[old]: table.pop(old) for old in new_keys.keys() & table.keys()})
        elif isinstance(table, set):
            table.update([new_keys[old] for old in new_keys.keys() & table])
