"""The tables that the devices hold, and giving their memory back."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from tpu_magic.common.process import process_state

_MAX_TABLES = 512  # Each evaluation in flight may have its own, for training and for validation.
_streaming: ContextVar[bool] = ContextVar("streaming", default=False)


@dataclass(eq=False)
class Entry:
    """Whoever reads a table holds its entry, not its arrays, so that eviction frees them."""

    arrays: Any  # None once evicted.
    nbytes: int
    dropped: bool = False  # Evicted for lack of memory, so its readers must not put it back.


def find(key: Hashable) -> Entry | None:
    return _tables().get(key)


def make_room(nbytes: int, budget: int) -> None:
    """Evict the tables that were used longest ago, until one more of that size is in budget."""
    while len(_tables()) >= _MAX_TABLES or _used() > max(0, budget - nbytes):
        _tables().popitem()[1].arrays = None


def keep(key: Hashable, arrays: Any, nbytes: int) -> Entry:
    entry = _tables()[key] = Entry(arrays, max(1, nbytes))
    return entry


def shared_arrays() -> WeakValueDictionary[Hashable, Any]:
    """The arrays of all tables, by content. Tables that differ in one array share the others."""
    return process_state().setdefault("resident arrays", WeakValueDictionary())


def drop_tables(down_to: int = 0) -> bool:
    """Free memory: their readers stream from now on. False if there was nothing to drop."""
    before = _used()
    while _used() > max(0, down_to):
        _, entry = _tables().popitem()
        entry.arrays, entry.dropped = None, True
    return _used() < before


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device, or the compiler on its behalf, ran out of memory."""
    if type(error).__name__ == "ResourceExhaustedError":  # TensorFlow's.
        return True
    # JAX has one class for all errors of a device, and raises some of them as ValueError.
    return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)


@contextmanager
def streaming() -> Iterator[None]:
    """Put no table on the devices in this block."""
    token = _streaming.set(True)
    try:
        yield
    finally:
        _streaming.reset(token)


def must_stream() -> bool:
    return _streaming.get()


def _tables() -> LRUCache[Hashable, Entry]:
    return process_state().setdefault("resident tables", LRUCache(math.inf, lambda e: e.nbytes))


def _used() -> int:
    return int(_tables().currsize)
