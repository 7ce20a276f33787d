"""A chunk's table as a program reads it, made once for all evaluations that share the chunk."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import jax
import xxhash
from cachetools import LRUCache

from tpu_magic.common.process import process_state
from tpu_magic.data.batches import CHUNK_BYTES, Chunk
from tpu_magic.data.digest import digest_of
from tpu_magic.fitting.on_jax.features import Features
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.resident import Layout

MOST_FEATURE_BYTES = 4 * CHUNK_BYTES  # Of one chunk, and of all that are kept.

_tables: WeakKeyDictionary[Chunk, dict[Hashable, Any]] = WeakKeyDictionary()


def table_of(chunk: Chunk, layout: Layout, features: Features | None) -> Any:
    """On the host, with any `features` in place of x. None if those cannot be had after all."""
    tables, key = _tables.setdefault(chunk, {}), (layout, features and features.key)
    if key not in tables:
        x, *others = chunk.table.arrays
        if features and (x := _features_of(chunk, features)) is None:
            return None
        tables[key] = layout.pack((x, *others))
    return tables[key]


def _features_of(chunk: Chunk, features: Features) -> Any:
    """The last few are kept, since validation reads the same rows in each epoch."""
    recent = process_state().setdefault("chunk features", LRUCache(MOST_FEATURE_BYTES, bytes_of))
    x, sizes = chunk.table.arrays[0], [block.shape for block in chunk.blocks]
    labelled = ((repr((array.shape, sizes)), array) for array in jax.tree.leaves(x))
    key = features.key, digest_of(labelled, xxhash.xxh3_128)
    if key not in recent and (made := features.of(x, chunk)) is not None:
        recent[key] = tuple(made)
    return recent.get(key)
