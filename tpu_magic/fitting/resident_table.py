"""A feed's table on the devices, on either backend.

Tables are known by their content, so one is put there once however many trials read it, and one
that was changed in place is never mistaken for its old self. A fold is read from the table that
it was taken from, so all folds share one table and one program.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tpu_magic.common.process import cache
from tpu_magic.data.arrays import SLAB_BYTES, is_sparse, leaves, map_leaves, slabs
from tpu_magic.data.device_types import device_dtype
from tpu_magic.data.digest import digest_of
from tpu_magic.data.subsets import Origin, origins
from tpu_magic.fitting import device_memory
from tpu_magic.fitting.array_feeds import ArrayFeed, Block


@dataclass(frozen=True)
class Store:
    """How a backend keeps arrays on its devices."""

    place: Hashable  # Stands for the devices.
    budget: int  # In bytes, for all tables on each device.
    put: Callable[[Any], Any]  # Copies an array there, in the device's type. Never an alias.
    size: Callable[[int, Any], int] | None = None  # Of that many rows of an array, if padded.


class _Column(NamedTuple):
    key: Hashable
    read: Callable[[], Any]


class ResidentTable:
    def __init__(self, feed: ArrayFeed, store: Store) -> None:
        self._table = feed.table
        self._store = store
        self._arrays = leaves(feed.table.arrays)
        self._entry: device_memory.Entry | None = None
        self._rows: NDArray[np.int32] | None = None  # Of the feed, in its source.
        self._place: Hashable = None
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
        if device_memory.find(self._key) is not entry:  # Other tables have pushed it out.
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
        return sum(self._store.size(length, array) for array in self._arrays)

    def _choose_source(self, digests: list[str]) -> None:
        """It is worth reading from a source only if the largest array comes from there."""
        array, digest = max(zip(self._arrays, digests, strict=True), key=lambda pair: pair[0].size)
        for origin in origins(self._table.rows):
            length = origin.source.shape[0]
            if self._fits(length) and self._from_source(array, digest, origin):
                rows = np.arange(length, dtype=np.int32)[origin.rows]
                if np.bincount(rows).max() == 1:  # Or two rows could need one place.
                    self._rows, self._place, self.length = rows, origin.place, length
                return

    def _from_source(self, array: Any, digest: str, origin: Origin) -> _Column | None:
        known = cache("sources of subsets")
        question = (digest, origin.place, id(origin.source))
        if question in known:
            if known[question] is None:
                return None
            held = device_memory.shared_arrays().get((known[question], self._store.place))
            if held is not None:
                return _Column(known[question], lambda: held)
        source = origin.source_of(array)
        if source is None:
            known[question] = None
            return None
        known[question] = _digest(source)
        return _Column(known[question], partial(self._store.put, source))

    def _column(self, array: Any, digest: str) -> _Column:
        if self._rows is None:
            return _Column(digest, partial(self._store.put, array))
        rows = self._rows
        for origin in origins(len(rows)):
            if origin.place == self._place and (column := self._from_source(array, digest, origin)):
                return column

        def among_blank_rows() -> Any:
            """For what the model function made of a fold, such as one-hot targets or weights."""
            whole = np.zeros((self.length, *array.shape[1:]), array.dtype)
            whole[rows] = array
            return self._store.put(whole)

        return _Column((digest, self._place), among_blank_rows)

    def _load(self, digests: list[str]) -> None:
        columns = list(map(self._column, self._arrays, digests))
        keys = [(column.key, self._store.place) for column in columns]
        self._key = (repr(map_leaves(lambda _: 0, self._table.arrays)), *keys)
        self._entry = device_memory.find(self._key)
        if self._entry is not None:
            return
        shared = device_memory.shared_arrays()
        held = {key: shared.get(key) for key in keys}  # Before their tables are evicted.
        size = self._size(self.length)
        device_memory.make_room(size, self._store.budget)
        try:
            for key, column in zip(keys, columns, strict=True):
                if held[key] is None:
                    held[key] = shared[key] = column.read()
        except Exception as error:
            if not device_memory.is_out_of_memory(error):
                raise
            device_memory.drop_tables()
            return
        flat = iter(keys)
        arrays = map_leaves(lambda _: held[next(flat)], self._table.arrays)
        self._entry = device_memory.keep(self._key, arrays, size)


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
