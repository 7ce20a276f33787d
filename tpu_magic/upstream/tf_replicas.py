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
_MEETS = PrivateName("tensorflow.distribute.StrategyExtended", "_use_merge_call")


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


def replicas_meet(strategy: Any) -> bool:
    """Whether the replicas are threads that meet for each update, as mirrored ones are."""
    return bool(_MEETS.of(strategy.extended)())
