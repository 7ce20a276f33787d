"""Copies of some rows that remember their source, so that folds can share one table.

A subset is recognised by its values, not by its identity: `fit` gets a frame as an array, and the
model function may have copied it, or changed it in place.
"""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import (
    as_arrays,
    device_dtype,
    for_device,
    is_sparse,
    refuse_wrapping,
    slabs,
)
from tpu_magic.data.digest import digest_of


@dataclass(frozen=True, eq=False)
class Origin:
    source: Any
    rows: NDArray[np.integer]

    @cached_property
    def place(self) -> Hashable:
        """Equal for the same rows of sources that are equally long."""
        return self.source.shape[0], digest_of([(self.rows.dtype.str, self.rows)])

    def source_of(self, array: Any) -> NDArray[Any] | None:
        """The whole source, shaped like `array`, if on a device `array` equals these rows of it."""
        row = array.shape[1:]
        if math.prod(self.source.shape[1:]) != math.prod(row):
            return None
        try:
            # The first row turns most candidates down, before a whole frame is converted.
            first = as_arrays(rows_from(self.source, self.rows[:1]), "source")
            if not _same(first.reshape(1, *row), array[:1]):
                return None
            source = as_arrays(self.source, "source").reshape(self.source.shape[0], *row)
            refuse_wrapping(source, "source", device_dtype(source.dtype))
            start = 0
            for slab in slabs(array):
                if not _same(source[self.rows[start : start + len(slab)]], slab):
                    return None
                start += len(slab)
        except TpuMagicError:  # It holds what no device can, such as text that was encoded since.
            return None
        return source


# Of the subsets that are still alive.
_origins: dict[int, Origin] = {}


def take_rows(source: Any, rows: NDArray[np.integer]) -> Any:
    """A copy of the rows of an array, a sparse matrix or a pandas object."""
    subset = rows_from(source, rows)
    if not is_sparse(source):
        _origins[id(subset)] = Origin(source, rows)
        weakref.finalize(subset, _origins.pop, id(subset), None)
    return subset


def origins(length: int | None = None) -> list[Origin]:
    """Where an array with that many rows, or with any number, may have been taken from."""
    return [origin for origin in list(_origins.values()) if length in (None, len(origin.rows))]


def rows_from(source: Any, rows: NDArray[np.integer]) -> Any:
    return source.iloc[rows] if hasattr(source, "iloc") else source[rows]


def _same(ours: Any, theirs: Any) -> bool:
    ours, theirs = for_device(ours, "source"), for_device(theirs, "data")
    return ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()
