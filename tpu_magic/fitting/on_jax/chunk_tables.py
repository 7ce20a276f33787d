"""A chunk's table as a program reads it, made once for all evaluations that share the chunk."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from tpu_magic.data.batches import Chunk
from tpu_magic.fitting.on_jax.features import Features
from tpu_magic.fitting.on_jax.resident import Layout

_tables: WeakKeyDictionary[Chunk, dict[Hashable, Any]] = WeakKeyDictionary()


def table_of(chunk: Chunk, layout: Layout, features: Features | None) -> Any:
    """On the host, with any `features` in place of x. None if those cannot be had after all."""
    tables, key = _tables.setdefault(chunk, {}), (layout, features and features.key)
    if key not in tables:
        x, *others = chunk.table.arrays
        if features and (x := features.of(x)) is None:
            return None
        tables[key] = layout.pack((x, *others))
    return tables[key]
