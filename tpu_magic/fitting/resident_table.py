"""A feed's table on the devices, on either backend.

Tables are known by their content, so one is put there once however many trials read it, and one
that was changed in place is never mistaken for its old self. A fold is read from the table that
it was taken from, so all folds share one table and one program. In place of `x`, a table may hold
features that are derived from it, and then `x` itself need not fit on the devices.
"""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache as once
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from tpu_magic.common.process import cache
from tpu_magic.data.arrays import SLAB_BYTES, is_sparse, leaves, map_leaves, nested_like, slabs
from tpu_magic.data.batches import Batches, Block
from tpu_magic.data.device_types import device_dtype
from tpu_magic.data.digest import digest_of
from tpu_magic.data.subsets import Origin, origins
from tpu_magic.fitting import device_memory


@dataclass(frozen=True)
class Store:
    """How a backend keeps arrays on its devices."""

    place: Hashable  # Stands for the devices.
    budget: int  # In bytes, for all tables on each device.
    put: Callable[[Any], Any]  # Copies an array there, in the device's type. Never an alias.
    size: Callable[[int, Any], int] | None = None  # Of that many rows of an array, if padded.


class Derived(Protocol):
    """Arrays whose every row follows from that row of `x` alone."""

    @property
    def shapes(self) -> Sequence[Any]:
        """Each has the `shape` and `dtype` of some rows."""

    @property
    def key(self) -> Hashable:
        """Equal for as long as the same `x` gives the same arrays."""

    def of(self, x: Any) -> Sequence[NDArray[Any]] | None:
        """None if they cannot be had after all."""


class _Column(NamedTuple):
    key: Hashable
    read: Callable[[], Any]  # Gives it on the host, or None if it cannot be had.


class ResidentTable:
    def __init__(self, feed: Batches, store: Store, derived: Derived | None = None) -> None:
        assert feed.table
        self._table = feed.table
        self._store = store
        self._derived = derived
        x, *others = feed.table.arrays
        # Arrays with the nesting, the types and the shapes of rows that the devices get.
        self.like = (tuple(derived.shapes) if derived else x, *others)
        self._arrays = leaves(feed.table.arrays)
        self._entry: device_memory.Entry | None = None
        self._rows: NDArray[np.int32] | None = None  # Of the feed, in its source.
        self._place: Hashable = None
        self.key: Hashable = None  # Equal for tables of the same content.
        self.length = feed.table.rows  # Of the table on the devices.
        if 2 * feed.rows_to_read < self.length or not self._fits(self.length):
            return
        if device_memory.must_stream() or not all(map(_is_dense_numbers, self._arrays)):
            return
        digests = list(map(_digest, self._arrays))
        self._choose_source(digests)
        self._load(digests)

    def arrays(self) -> Any:
        """The table for the next pass, nested as the feed's is. None if that must be streamed."""
        entry = self._entry
        if entry is None or entry.dropped:
            return None
        is_pushed_out = device_memory.find(self.key) is not entry
        if is_pushed_out or (self._derived and self._derived.key != self._derived_key):
            self.refresh()
        return self._entry and self._entry.arrays

    def refresh(self) -> None:
        """Follow any change that was made to the feed's arrays in place."""
        if self._entry is not None and not self._entry.dropped:
            self._load(list(map(_digest, self._arrays)))

    def row_numbers(self, block: Block) -> Block:
        """Where the feed's rows are in the table."""
        return block if self._rows is None else self._rows[block]

    def _fits(self, length: int) -> bool:
        # Half, so that training and validation rows do not push each other out.
        return self._size(length) <= self._store.budget // 2

    def _size(self, length: int) -> int:
        if self._store.size is None:
            return self._table.nbytes * length // self._table.rows
        return sum(self._store.size(length, array) for array in leaves(self.like))

    def _choose_source(self, digests: list[str]) -> None:
        """It is worth reading from a source only if the largest array comes from there."""
        array, digest = max(zip(self._arrays, digests, strict=True), key=lambda pair: pair[0].size)
        for origin in origins(self._table.rows):
            length = origin.source.shape[0]
            if self._fits(length) and _from_source(array, digest, origin, may_recall=True):
                rows = np.arange(length, dtype=np.int32)[origin.rows]
                if np.bincount(rows).max() == 1:  # Or two rows could need one place.
                    self._rows, self._place, self.length = rows, origin.place, length
                return

    def _column(self, array: Any, digest: str, may_recall: bool) -> _Column:
        if self._rows is None:
            return _Column(digest, lambda: array)
        rows = self._rows
        for origin in origins(len(rows)):
            if origin.place == self._place and (
                column := _from_source(array, digest, origin, may_recall)
            ):
                return column

        def among_blank_rows() -> Any:
            """For what the model function made of a fold, such as one-hot targets or weights."""
            whole = np.zeros((self.length, *array.shape[1:]), array.dtype)
            whole[rows] = array
            return whole

        return _Column((digest, self._place), among_blank_rows)

    def _columns(self, digests: list[str], may_recall: bool) -> list[_Column]:
        pairs = zip(self._arrays, digests, strict=True)
        columns = [self._column(array, digest, may_recall) for array, digest in pairs]
        if (derived := self._derived) is None:
            return columns
        x = self._table.arrays[0]
        of_x, others = columns[: len(leaves(x))], columns[len(leaves(x)) :]
        key: Hashable = (self._derived_key, _nesting(x), *(column.key for column in of_x))

        arrays = once(lambda: derived.of(nested_like(x, [column.read() for column in of_x])))

        def column(place: int) -> _Column:
            return _Column((key, place), lambda: (made := arrays()) and made[place])

        return [*map(column, range(len(derived.shapes))), *others]

    def _load(self, digests: list[str]) -> None:
        self._derived_key = self._derived.key if self._derived else None
        for may_recall in (True, False):  # A source is read again only for a new table.
            columns = self._columns(digests, may_recall)
            keys = [(column.key, self._store.place) for column in columns]
            self.key = (_nesting(self.like), *keys)
            self._entry = device_memory.find(self.key)
            if self._entry is not None:
                return
        shared = device_memory.shared_arrays()
        held = {key: shared.get(key) for key in keys}  # Before their tables are evicted.
        size = self._size(self.length)
        device_memory.make_room(size, self._store.budget)
        try:
            for key, column in zip(keys, columns, strict=True):
                if held[key] is None:
                    if (array := column.read()) is None:
                        return
                    held[key] = shared[key] = self._store.put(array)
        except Exception as error:
            if not device_memory.is_out_of_memory(error):
                raise
            device_memory.drop_tables()
            return
        self._entry = device_memory.keep(
            self.key, nested_like(self.like, map(held.get, keys)), size
        )


def _from_source(array: Any, digest: str, origin: Origin, may_recall: bool) -> _Column | None:
    """A recalled column has only its key: the source may have been changed since."""
    known = cache("sources of subsets")
    question = (digest, origin.place, id(origin.source))
    source = None
    if question not in known or (known[question] and not may_recall):
        source = origin.source_of(array)
        known[question] = None if source is None else _digest(source)
    return known[question] and _Column(known[question], lambda: source)


def _nesting(nest: Any) -> str:
    return repr(map_leaves(lambda _: 0, nest))


def _is_dense_numbers(array: Any) -> bool:
    return not is_sparse(array) and array.dtype.kind not in "OSU"


def _digest(array: Any) -> str:
    """A hash of all the values, at about the speed at which memory can be read."""
    # A frame's array is stored by columns, and reading it by rows would be far slower.
    by_columns = isinstance(array, np.ndarray) and np.isfortran(array)
    label = repr((array.shape, array.dtype, device_dtype(array.dtype), by_columns))
    values = array.T.reshape(-1) if by_columns else array

    def of_part(part: Any) -> str:
        return digest_of([(label, part)], xxhash.xxh3_128)

    if values.size * values.dtype.itemsize <= SLAB_BYTES or not isinstance(values, np.ndarray):
        return of_part(values)
    with ThreadPoolExecutor() as threads:  # xxhash releases the GIL.
        return xxhash.xxh3_128_hexdigest("".join(threads.map(of_part, slabs(values))).encode())
