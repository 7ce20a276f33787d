"""Where Keras's initialisers get their numbers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_SPEED_UP = "quick initialisers"
_RANDOM = PrivateName("keras.src.initializers.random_initializers", "random", _SPEED_UP)
_OPS = PrivateName("keras.src.initializers.constant_initializers", "ops", _SPEED_UP)

Wrap = Callable[[Any], Any]


def drawing_from(wrap: Wrap) -> AbstractContextManager[None]:
    """For a block, the random initialisers use `wrap(random)` for Keras's `random` module."""
    return _wrapped(_RANDOM, wrap)


def filling_from(wrap: Wrap) -> AbstractContextManager[None]:
    """For a block, the constant initialisers use `wrap(ops)` for Keras's `ops` module."""
    return _wrapped(_OPS, wrap)


def _wrapped(name: PrivateName, wrap: Wrap) -> AbstractContextManager[None]:
    module = name.get()
    if module is None:
        return nullcontext()
    return patched(import_module(name.home), name.name, wrap(module))
