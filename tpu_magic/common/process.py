"""State that belongs to the process.

It lives in a module object without a file, which `%reload_ext`, `%autoreload` and `%reset` all
leave alone.
"""

import sys
from types import ModuleType
from typing import Any

from cachetools import LRUCache

MAX_CACHED = 128
_NAME = "_tpu_magic_process_state"


def process_state() -> dict[str, Any]:
    return vars(sys.modules.setdefault(_NAME, ModuleType(_NAME)))


def cache(name: str) -> LRUCache[Any, Any]:
    """The bounded cache of that name."""
    return process_state().setdefault(name, LRUCache(MAX_CACHED))
