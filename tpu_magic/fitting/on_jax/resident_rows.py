"""A feed's table on the devices.

Tables are known by their content, so one is put there once however many trials read it, and one
that was changed in place is never mistaken for its old self. A fold is read from the table that
it was taken from, so all folds share one table and one program. In place of `x`, a table may hold
features that are derived from it, and then `x` itself need not fit on the devices.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache as once
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash
from numpy.typing import NDArray

from tpu_magic.common.process import cache
from tpu_magic.data.arrays import SLAB_BYTES, device_dtype, is_sparse, slabs
from tpu_magic.data.batches import Batches, Block
from tpu_magic.data.digest import digest_of
from tpu_magic.data.subsets import Origin, origins
from tpu_magic.fitting import device_memory
from tpu_magic.fitting.on_jax import on_cpu
from tpu_magic.fitting.on_jax.features import Features
from tpu_magic.fitting.on_jax.layout import Layout
from tpu_magic.fitting.on_jax.state import Placement, with_types


class _Content(NamedTuple):
    """One array of a table."""

    key: Hashable
    read: Callable[[], Any]  # Gives it on the host.


class ResidentRows:
    def __init__(
        self, feed: Batches, placement: Placement, features: Features | None = None
    ) -> None:
        assert feed.table
        self._placement, self._features = placement, features
        x, *others = feed.table.arrays
        self._arrays, self._inputs = jax.tree.leaves(feed.table.arrays), len(jax.tree.leaves(x))
        self._like = (features.shapes if features else x, *others)
        self._budget = placement.memory_limit // 2 or on_cpu.TABLE_BYTES  # For all tables.
        self._entry: device_memory.Entry | None = None
        self._rows: NDArray[np.int32] | None = None  # Of the feed, in its source.
        self._place: Hashable = None
        self.key: Hashable = None  # Equal for tables of the same content.
        self.layout: Layout | None = None  # None where the rows are better streamed.
        is_worth_it = 2 * feed.rows_to_read >= feed.table.rows and not device_memory.must_stream()
        if is_worth_it and not any(map(is_sparse, self._arrays)):
            self.layout = self._fitting_layout(feed.table.rows)
        if self.layout:
            digests = list(map(_digest, self._arrays))
            self._choose_source(digests)
            self._load(digests)

    def arrays(self) -> Any:
        """The table for the next pass, nested as the feed's is. None if that must be streamed."""
        entry = self._entry
        if entry is None or entry.dropped:
            return None
        is_pushed_out = device_memory.find(self.key) is not entry
        if is_pushed_out or (self._features and self._features.key != self._features_key):
            self.refresh()
        return self._entry and self._entry.arrays

    def refresh(self) -> None:
        """Follow any change that was made to the feed's arrays in place."""
        if self._entry is not None and not self._entry.dropped:
            self._load(list(map(_digest, self._arrays)))

    def row_numbers(self, block: Block) -> Block:
        """Where the feed's rows are in the table."""
        return block if self._rows is None else self._rows[block]

    def _fitting_layout(self, length: int) -> Layout | None:
        layout = Layout.of(self._like, self._placement.device, length)
        # Half, so that training and validation rows do not push each other out.
        return layout if layout.nbytes <= self._budget // 2 else None

    def _choose_source(self, digests: list[str]) -> None:
        """It is worth reading from a source only if the largest array comes from there."""
        array, digest = max(zip(self._arrays, digests, strict=True), key=lambda pair: pair[0].size)
        for origin in origins(len(array)):
            layout = self._fitting_layout(length := origin.source.shape[0])
            if layout and _from_source(array, digest, origin, may_recall=True):
                rows = np.arange(length, dtype=np.int32)[origin.rows]
                if np.bincount(rows).max() == 1:  # Or two rows could need one place.
                    self._rows, self._place, self.layout = rows, origin.place, layout
                return

    def _content(self, array: Any, digest: str, length: int, may_recall: bool) -> _Content:
        rows = self._rows
        if rows is None:
            return _Content(digest, lambda: array)
        for origin in (each for each in origins(len(rows)) if each.place == self._place):
            if content := _from_source(array, digest, origin, may_recall):
                return content

        def among_blank_rows() -> Any:
            """For what the model function made of a fold, such as one-hot targets or weights."""
            whole = np.zeros((length, *array.shape[1:]), array.dtype)
            whole[rows] = array
            return whole

        return _Content((digest, self._place), among_blank_rows)

    def _with_features(self, features: Features, contents: list[_Content]) -> list[_Content]:
        x, others = contents[: self._inputs], contents[self._inputs :]
        key = (self._features_key, *(each.key for each in x))
        computed = once(lambda: features.of([each.read() for each in x]))

        def content(place: int) -> _Content:
            return _Content((key, place), lambda: computed()[place])

        return [*map(content, range(len(features.shapes))), *others]

    def _load(self, digests: list[str]) -> None:
        layout, features = self.layout, self._features
        assert layout
        self._features_key = features and features.key
        for may_recall in (True, False):  # A source is read again only for a new table.
            pairs = zip(self._arrays, digests, strict=True)
            contents = [self._content(*pair, layout.rows, may_recall) for pair in pairs]
            contents = self._with_features(features, contents) if features else contents
            keys = [(content.key, self._placement.mesh) for content in contents]
            self.key = (layout.structure, *keys)
            self._entry = device_memory.find(self.key)
            if self._entry is not None:
                return
        shared = device_memory.shared_arrays()
        held = {key: shared.get(key) for key in keys}  # Before their tables are evicted.
        device_memory.make_room(layout.nbytes, self._budget)
        try:
            for key, content, column in zip(keys, contents, layout.columns, strict=True):
                if held[key] is None:
                    held[key] = shared[key] = _put(self._placement, column.pack(content.read()))
        except Exception as error:
            if not device_memory.is_out_of_memory(error):
                raise
            device_memory.drop_tables()
            self.layout = None
            return
        arrays = jax.tree.unflatten(layout.structure, map(held.get, keys))
        self._entry = device_memory.keep(self.key, arrays, layout.nbytes)


def _put(placement: Placement, packed: Any) -> jax.Array:
    # Wait, so that running out of memory shows here and not in some later step.
    return jax.block_until_ready(jax.device_put(with_types(packed), placement.replicated))


def _from_source(array: Any, digest: str, origin: Origin, may_recall: bool) -> _Content | None:
    """A recalled array has only its key: the source may have been changed since."""
    known = cache("sources of subsets")
    question = (digest, origin.place, id(origin.source))
    source = None
    if question not in known or (known[question] and not may_recall):
        source = origin.source_of(array)
        known[question] = None if source is None else _digest(source)
    return known[question] and _Content(known[question], lambda: source)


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
