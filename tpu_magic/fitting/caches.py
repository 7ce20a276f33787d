"""The bounded caches of the fast path. They belong to the process, like the connection."""

from typing import Any

from cachetools import LRUCache

from tpu_magic.common.process import process_state

MAX_ENTRIES = 128
# A CPU reads the host's arrays as fast as a copy of them, so only small ones are worth copying.
CPU_DATA_BYTES = 256 << 20


def cache(name: str) -> LRUCache[Any, Any]:
    return process_state().setdefault(name, LRUCache(MAX_ENTRIES))
