"""The bounded caches of the fast path. They belong to the process, like the connection."""

from collections.abc import Callable
from typing import Any

from cachetools import LRUCache

from tpu_magic.common.process import process_state
from tpu_magic.data.arrays import is_sparse, leaves
from tpu_magic.fitting.array_feeds import ArrayFeed

MAX_ENTRIES = 128
# A CPU reads the host's arrays as fast as a copy of them, so only small ones are worth copying.
CPU_DATA_BYTES = 256 << 20


def cache(name: str) -> LRUCache[Any, Any]:
    return process_state().setdefault(name, LRUCache(MAX_ENTRIES))


def resident(feed: ArrayFeed, place: object, budget: int, put: Callable[[Any], Any]) -> Any:
    """The feed's table on the devices, or None if it is better streamed.

    `put` moves a batch to the devices that `place` stands for. `budget` is the bytes on each.
    """
    table = feed.table
    # Half, so that training and validation rows do not push each other out.
    if table.nbytes > budget // 2 or any(map(is_sparse, leaves(table.arrays))):
        return None
    if 2 * feed.rows_to_read < table.rows:
        return None
    tables = process_state().get("resident tables")
    if tables is None or tables.maxsize != budget:
        tables = process_state()["resident tables"] = LRUCache(budget, lambda entry: entry[0])
    key = (table.digest(), place)
    if key not in tables:
        # Each counts as at least a share of the budget, which also bounds their number.
        size = max(table.nbytes, budget // 16)
        while tables.currsize + size > budget:  # Make room on the device first.
            tables.popitem()
        tables[key] = (size, put(table.take(slice(None))))
    return tables[key][1]
