"""A table that stays on the devices, from which programs gather their batches."""

from dataclasses import dataclass
from typing import Any

import jax

from tpu_magic.data.table import Batch
from tpu_magic.fitting.array_feeds import ArrayFeed, Block
from tpu_magic.fitting.caches import CPU_DATA_BYTES, resident
from tpu_magic.fitting.on_jax.state import Placement


@dataclass(frozen=True)
class Layout:
    """How a table is stored. It holds no data, and is part of a program's key."""

    structure: Any
    columns: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, batch: Batch) -> "Layout":
        """The layout of a table with the shapes and types of `batch`."""
        arrays, structure = jax.tree.flatten(batch)
        return cls(structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays))

    @property
    def rows(self) -> int:
        return self.columns[0].shape[0]

    def stored(self) -> Any:
        """The shapes and types of the arrays on the devices."""
        return jax.tree.unflatten(self.structure, self.columns)

    def batch(self, size: int) -> Batch:
        """The shapes and types of a batch of that many rows."""
        shapes = (jax.ShapeDtypeStruct((size, *c.shape[1:]), c.dtype) for c in self.columns)
        return jax.tree.unflatten(self.structure, shapes)

    def gather(self, arrays: Any, rows: jax.Array) -> Batch:
        """Inside a program, the batch with these row numbers. It must work under `vmap`."""
        return jax.tree.map(
            lambda array: array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False),
            arrays,
        )


class ResidentRows:
    """One feed's rows on the devices."""

    def __init__(self, feed: ArrayFeed, placement: Placement) -> None:
        self._placement = placement
        self._arrays = resident(feed, placement.mesh, self._budget(), self._put)
        # None where the rows are better streamed.
        self.layout = None if self._arrays is None else Layout.of(self._arrays)

    def arrays(self) -> Any:
        """The table for the next pass, or None if that must be streamed.

        Evaluations train together only while they get the very same object.
        """
        return self._arrays

    def row_numbers(self, block: Block) -> Block:
        """Where the feed's rows are in the table."""
        return block

    def _put(self, arrays: Batch) -> Any:
        # Never an alias: the user may change the array while the cache still holds it.
        return jax.device_put(arrays, self._placement.replicated, may_alias=False)

    def _budget(self) -> int:
        memory = self._placement.device.memory_stats() or {}
        return int(memory.get("bytes_limit", 0)) // 4 or CPU_DATA_BYTES
