"""Optimizers that were given Keras 2's `decay=`. Keras 3 drops it, and keeps no trace of it."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

import keras

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.common.patching import wrapped
from tpu_magic.common.spellings import IGNORED_DECAY

_given_decay: WeakSet[keras.Optimizer] = WeakSet()


def noted() -> AbstractContextManager[None]:
    return wrapped(keras.Optimizer, "__init__", _noting)


def refuse_among(values: Iterable[Any]) -> None:
    """A scan would rank settings that were never trained."""
    for value in values if _given_decay else ():
        is_wrapper = isinstance(value, keras.optimizers.LossScaleOptimizer)
        optimizer = value.inner_optimizer if is_wrapper else value
        if isinstance(optimizer, keras.Optimizer) and optimizer in _given_decay:
            raise UnsoundScan(f"The trials would train without their decay. {IGNORED_DECAY.cure}")


def _noting(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def initialise(optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if kwargs.get("decay"):
            _given_decay.add(optimizer)

    return initialise
