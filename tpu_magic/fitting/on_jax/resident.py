"""A table that stays on the devices, from which programs gather their batches."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from tpu_magic.data.batches import Batches
from tpu_magic.data.device_types import device_dtype
from tpu_magic.data.table import Batch
from tpu_magic.fitting import device_memory
from tpu_magic.fitting.on_jax import on_cpu
from tpu_magic.fitting.on_jax.columns import Column, column_for
from tpu_magic.fitting.on_jax.state import Placement, with_types
from tpu_magic.fitting.resident_table import Derived, ResidentTable, Store

# The rest is for what no program's figures show: other models, code, and gaps between arrays.
_USABLE_MEMORY = 0.9


@dataclass(frozen=True)
class Layout:
    """How a table is stored. It holds no data, and is part of a program's key."""

    structure: Any
    columns: tuple[Column, ...]

    @classmethod
    def of(cls, batch: Batch, device: Any, rows: int | None = None) -> "Layout":
        """For a table on `device` with the shapes and types of `batch`, or with that many rows."""
        arrays, structure = jax.tree.flatten(batch)
        return cls(structure, tuple(_column(device, rows or a.shape[0], a) for a in arrays))

    @property
    def rows(self) -> int:
        return self.columns[0].shape[0]

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self.columns))

    def stored(self) -> Any:
        """The shapes and types of the arrays on the devices."""
        return jax.tree.unflatten(self.structure, [column.stored for column in self.columns])

    def with_x(self, x: Any, device: Any) -> "Layout":
        """With arrays like these in place of its inputs."""
        return Layout.of((x, *self.batch(1)[1:]), device, self.rows)

    def pack(self, arrays: Batch) -> Any:
        """A table of at most its rows, on the host as the devices store it."""
        pairs = zip(self.columns, jax.tree.leaves(arrays), strict=True)
        return jax.tree.unflatten(self.structure, [column.pack(array) for column, array in pairs])

    def batch(self, size: Any) -> Batch:
        """The shapes and types of a batch of that many rows, which may be a symbol."""
        shapes = (jax.ShapeDtypeStruct((size, *c.shape[1:]), c.dtype) for c in self.columns)
        return jax.tree.unflatten(self.structure, shapes)

    def gather(self, arrays: Any, rows: jax.Array) -> Batch:
        """Inside a program, the batch with these row numbers. It must work under `vmap`."""
        pairs = zip(self.columns, jax.tree.leaves(arrays), strict=True)
        return jax.tree.unflatten(self.structure, [c.gather(array, rows) for c, array in pairs])


class ResidentRows(ResidentTable):
    """One feed's rows on the devices."""

    def __init__(self, feed: Batches, placement: Placement, x: Derived | None = None) -> None:
        device = placement.device
        limit = _memory_limit(device)
        store = Store(
            placement.mesh,
            budget=limit // 2 if limit else on_cpu.TABLE_BYTES,
            put=partial(_put, placement),
            size=lambda rows, array: _nbytes(_column(device, rows, array)),
        )
        super().__init__(feed, store, x)
        # None where the rows are better streamed.
        self.layout = self.arrays() and Layout.of(self.like, device, self.length)


def leave_room_for(compiled: jax.stages.Compiled, layout: Layout | None, device: Any) -> None:
    """Drop as many tables as the compiler's figures say that this program needs gone."""
    limit = _memory_limit(device)
    if limit and (memory := compiled.memory_analysis()):
        arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes
        needed = arrays - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        own_table = layout.nbytes if layout else 0
        device_memory.drop_tables(down_to=int(limit * _USABLE_MEMORY) - needed + own_table)


def _memory_limit(device: Any) -> int | None:
    """A CPU states none."""
    return (device.memory_stats() or {}).get("bytes_limit")


def _column(device: Any, rows: int, array: Any) -> Column:
    return column_for((rows, *array.shape[1:]), device_dtype(array.dtype), device.platform == "tpu")


def _nbytes(column: Column) -> int:
    return math.prod(column.stored.shape) * column.dtype.itemsize


def _put(placement: Placement, array: Any) -> jax.Array:
    packed = _column(placement.device, array.shape[0], array).pack(array)
    # Wait, so that running out of memory shows here and not in some later step.
    return jax.block_until_ready(jax.device_put(with_types(packed), placement.replicated))
