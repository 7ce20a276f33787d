"""A table that stays on the devices, from which programs gather their batches."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from tpu_magic.data.device_types import device_dtype
from tpu_magic.data.table import Batch
from tpu_magic.fitting import device_memory
from tpu_magic.fitting.on_jax.columns import Column, column_for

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


def leave_room_for(compiled: jax.stages.Compiled, layout: Layout | None, device: Any) -> None:
    """Drop as many tables as the compiler's figures say that this program needs gone."""
    limit = memory_limit(device)
    if limit and (memory := compiled.memory_analysis()):
        arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes
        needed = arrays - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        own_table = layout.nbytes if layout else 0
        device_memory.drop_tables(down_to=int(limit * _USABLE_MEMORY) - needed + own_table)


def memory_limit(device: Any) -> int | None:
    """A CPU states none."""
    return (device.memory_stats() or {}).get("bytes_limit")


def _column(device: Any, rows: int, array: Any) -> Column:
    return column_for((rows, *array.shape[1:]), device_dtype(array.dtype), device.platform == "tpu")


def _nbytes(column: Column) -> int:
    return math.prod(column.stored.shape) * column.dtype.itemsize
