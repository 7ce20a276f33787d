"""Attributes and context variables that change for a block, and are then restored exactly."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_ABSENT = object()
_lock = threading.RLock()
# For each patched attribute: its original, then the value of each open block, by that block.
_layers: dict[tuple[int, str], dict[object, object]] = {}
# For each wrapped attribute: its wrapper, once for each open block.
_wrappers: dict[tuple[int, str], list[object]] = {}


@contextmanager
def setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` for a block. An attribute that was only inherited is removed again.

    Blocks of different threads may overlap: the newest open one decides the value.
    """
    attribute, block = (id(owner), name), object()
    with _lock:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        layers = _layers.setdefault(attribute, {None: original})
        layers[block] = value
    try:
        yield
    finally:
        with _lock:
            del layers[block]
            remaining = next(reversed(layers.values()))
            if len(layers) == 1:
                del _layers[attribute]
            if remaining is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, remaining)


@contextmanager
def wrapped(owner: object, name: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    """Set `owner.name` to `wrap(original)` for a block.

    Blocks that nest or overlap share the first one's wrapper, so that nothing is wrapped twice.
    """
    with ExitStack() as stack:
        with _lock:
            wrappers = _wrappers.setdefault((id(owner), name), [])
            wrapper = wrappers[0] if wrappers else wrap(getattr(owner, name))
            stack.enter_context(patched(owner, name, wrapper))
            wrappers.append(wrapper)
        try:
            yield
        finally:
            with _lock:
                wrappers.pop()
                stack.close()
