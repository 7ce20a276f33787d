"""Where Keras's initialisers get their random numbers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_RANDOM = PrivateName(
    "keras.src.initializers.random_initializers", "random", speeds_up="quick initialisers"
)


def drawing_from(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """For a block, the initialisers use `wrap(random)` in place of Keras's `random` module."""
    random = _RANDOM.get()
    if random is None:
        return nullcontext()
    return patched(import_module(_RANDOM.home), _RANDOM.name, wrap(random))
