"""Where Keras's initialisers get their numbers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

from tpu_magic.common.patching import wrapped
from tpu_magic.upstream.names import PrivateName

_SPEED_UP = "quick initialisers"
_RANDOM = PrivateName("keras.src.initializers.random_initializers", "random", _SPEED_UP)
_OPS = PrivateName("keras.src.initializers.constant_initializers", "ops", _SPEED_UP)
_FUNCTIONS = {_RANDOM: ("uniform", "normal", "truncated_normal"), _OPS: ("zeros", "ones")}


@contextmanager
def initializing_with(draw: Callable[..., Any], fill: Callable[..., Any]) -> Iterator[None]:
    """For a block, the initialisers alone call these, with Keras's own function first."""

    def stand_in(ours: Callable[..., Any], names: tuple[str, ...], module: ModuleType) -> object:
        functions = {name: partial(ours, getattr(module, name)) for name in names}
        return SimpleNamespace(**vars(module) | functions)

    with ExitStack() as stack:
        for private, ours in ((_RANDOM, draw), (_OPS, fill)):
            if private.get():
                wrap = partial(stand_in, ours, _FUNCTIONS[private])
                stack.enter_context(wrapped(import_module(private.home), private.name, wrap))
        yield
