"""What ties a Keras variable, model or optimizer to the devices that it was made for."""

from collections.abc import Mapping
from typing import Any

from tpu_magic.upstream.names import PrivateName

_LAYOUT = PrivateName("keras.Variable", "_layout")
_INITIALIZE = PrivateName("keras.Variable", "_initialize")
_MODEL_STRATEGY = PrivateName("keras.Model", "_distribute_strategy")
_OPTIMIZER_STRATEGY = PrivateName("keras.Optimizer", "_distribution_strategy")
_KEY = PrivateName("keras.Optimizer", "_var_key")


def set_layout(variable: Any, sharding: Any) -> None:
    """On JAX, where each value that is assigned from now on goes."""
    _LAYOUT.set(variable, sharding)


def set_storage(variable: Any, tensorflow_variable: Any) -> None:
    _INITIALIZE.of(variable)(tensorflow_variable)


def set_model_strategy(model: Any, strategy: Any) -> None:
    _MODEL_STRATEGY.set(model, strategy)


def set_optimizer_strategy(optimizer: Any, strategy: Any) -> None:
    _OPTIMIZER_STRATEGY.set(optimizer, strategy)


def optimizer_key(optimizer: Any, tensorflow_variable: Any) -> Any:
    """By what the optimizer knows a variable. It changes with the variable's storage."""
    return _KEY.of(optimizer)(tensorflow_variable)


def rename_keys(optimizer: Any, new_keys: Mapping[Any, Any]) -> None:
    """In each of its dicts and sets: releases differ in which of them they keep by variable."""
    for table in vars(optimizer).values():
        if isinstance(table, dict):
            table.update({new_keys[old]: table.pop(old) for old in new_keys.keys() & table.keys()})
        elif isinstance(table, set):
            table.update([new_keys[old] for old in new_keys.keys() & table])
