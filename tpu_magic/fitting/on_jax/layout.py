"""How a table is stored on the devices, and how a program reads rows from it.

A TPU holds arrays in tiles that are 128 elements wide. Given an array in its natural shape, the
compiler pads it, and each call of a program first copies all of it into an order that can be
gathered from, or converts all of it to bfloat16. Neither happens to lines of unsigned integers
that are whole tiles wide, so a large array is packed into those.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_magic.data.arrays import device_dtype, for_device, slabs
from tpu_magic.data.table import Batch

# Below this, copying the array once in a call is cheaper than unpacking rows in each step.
PACK_ABOVE_BYTES = 4 << 20
_LANES = 128
_TILE = 8 * _LANES
_MAX_PADDING = 1 / 8
# From this width on, the compiler gathers in place only if a line is a stack of tiles.
_WIDE_LINE = 8 * _TILE


@dataclass(frozen=True)
class Column:
    """One array as it is, and then blank rows up to `shape`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def stored(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def pack(self, array: Any) -> np.ndarray:
        """A new array: a device may go on sharing the memory that it is given."""
        packed = np.zeros(self.shape, self.dtype)
        start = 0
        for slab in slabs(array):
            packed[start : start + len(slab)] = for_device(slab, "data")
            start += len(slab)
        return packed

    def gather(self, stored: jax.Array, rows: jax.Array) -> jax.Array:
        return stored.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclass(frozen=True)
class Packed(Column):
    """The bits of `per_line` rows in each line. Rows of 10 values go 12 to a line of 128."""

    per_line: int

    @property
    def stored(self) -> jax.ShapeDtypeStruct:
        lines, used = -(-self.shape[0] // self.per_line), self.per_line * self._width
        is_wide = used > _WIDE_LINE
        line = (_round_up(used, _TILE) // _LANES, _LANES) if is_wide else (_round_up(used, _LANES),)
        return jax.ShapeDtypeStruct((lines, *line), np.dtype(f"u{self.dtype.itemsize}"))

    def pack(self, array: Any) -> np.ndarray:
        packed = np.zeros(self.stored.shape, self.stored.dtype)
        places = self._places(packed).view(self.dtype)
        start = 0
        for slab in slabs(array):
            lines, within = np.divmod(np.arange(start, start + len(slab)), self.per_line)
            places[lines, within] = for_device(slab, "data").reshape(len(slab), -1)
            start += len(slab)
        return packed

    def gather(self, stored: jax.Array, rows: jax.Array) -> jax.Array:
        places = self._places(super().gather(stored, rows // self.per_line))
        wanted = jnp.arange(self.per_line) == (rows % self.per_line)[:, None]
        bits = jnp.where(wanted[:, :, None], places, 0).max(axis=1)
        values = bits != 0 if self.dtype == bool else jax.lax.bitcast_convert_type(bits, self.dtype)
        return values.reshape(len(rows), *self.shape[1:])

    @property
    def _width(self) -> int:
        return math.prod(self.shape[1:])

    def _places(self, lines: Any) -> Any:
        """Lines without their padding, by line, row and value. In NumPy this is a view."""
        used = lines.reshape(len(lines), -1)[:, : self.per_line * self._width]
        return used.reshape(len(lines), self.per_line, self._width)


@dataclass(frozen=True)
class Layout:
    """How a table is stored. It holds no data, and is part of a program's key."""

    structure: Any
    columns: tuple[Column, ...]

    @classmethod
    def of(cls, batch: Batch, device: Any, rows: int | None = None) -> "Layout":
        """For a table on `device` with the shapes and types of `batch`, or with that many rows."""
        arrays, structure = jax.tree.flatten(batch)
        shapes = [((rows or a.shape[0], *a.shape[1:]), device_dtype(a.dtype)) for a in arrays]
        return cls(structure, tuple(column_for(*each, device.platform == "tpu") for each in shapes))

    @property
    def rows(self) -> int:
        return self.columns[0].shape[0]

    @property
    def nbytes(self) -> int:
        return sum(math.prod(each.stored.shape) * each.dtype.itemsize for each in self.columns)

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


def column_for(shape: tuple[int, ...], dtype: np.dtype[Any], on_tpu: bool) -> Column:
    width = math.prod(shape[1:])
    # Folds and samples differ by a few rows, and would each need a program for their length.
    rounded = 1 << (shape[0] - 1).bit_length()
    if rounded * width * dtype.itemsize <= PACK_ABOVE_BYTES:
        return Column((rounded, *shape[1:]), dtype)
    large = shape[0] * width * dtype.itemsize > PACK_ABOVE_BYTES
    # A TPU has no 64-bit words, and gathers from a vector in place.
    if not (on_tpu and large) or dtype.itemsize > 4 or len(shape) == 1:
        return Column(shape, dtype)
    # A step reads whole lines, so take the fewest rows that leave little padding.
    per_line = max(1, _LANES // width)
    while _round_up(per_line * width, _LANES) > per_line * width * (1 + _MAX_PADDING):
        per_line += 1
    return Packed(shape, dtype, per_line)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
