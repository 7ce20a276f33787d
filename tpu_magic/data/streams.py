"""Every kind of streamed input behind one interface that yields NumPy batches."""

import itertools
import threading
from collections.abc import Iterator
from operator import methodcaller
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import keras

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import (
    as_arrays,
    count_rows,
    dense,
    is_tf_dataset,
    leaves,
    map_leaves,
    only_describes,
)
from tpu_magic.data.table import PARTS, Batch, pack
from tpu_magic.upstream.keras_trainer import ADAPTER, BEGIN_EPOCH, END_EPOCH, ITEMS
from tpu_magic.upstream.tf_pipelines import caches_in_a_file


class Stream:
    """A source of batches. This base class reads any Python iterable, such as a loader."""

    length: int | None = None  # Batches in a pass, where that is known.
    endless = False
    restartable = True
    shuffles = False  # Whether `fit` draws the order of its batches.
    is_python = True  # Whether the user's Python runs on the thread that reads it.
    bare = False  # Whether a batch is `x` alone, in no tuple. Known after `peek`.

    def __init__(self, given: Any, name: str) -> None:
        self.given = given
        self.name = name
        self.labels = tuple(f"{part} in a batch of {name}" for part in PARTS)
        self._first: Batch | None = None

    @property
    def is_exclusive(self) -> bool:
        """Whether a pass may change what another reads."""
        return not only_describes(self.given)

    def open(self) -> Iterator[Batch]:
        """A new pass, in the stream's own types and in arrays that nothing else writes to."""
        return map(self._arrays, self._items())

    def peek(self) -> Batch:
        """The first batch, which stays in the stream."""
        if self._first is None:
            item = self._first_item()
            if item is None:
                raise TpuMagicError(
                    f"`{self.name}` yields no batch. Check its filters and its batch size, and "
                    "remove drop_remainder=True if it has fewer rows than one batch."
                )
            self._first = self._arrays(item)
            self.bare = not isinstance(item, tuple | list)
        return self._first

    def begin_epoch(self) -> None:
        """Call its hook, and start its workers, if it has those."""

    def end_epoch(self) -> None:
        """Stop its workers, and call its hook."""

    def read_ahead(self, batches: int) -> None:
        """Let its own threads, if it has any, prepare that many from the next pass on."""

    def _items(self) -> Iterator[Any]:
        return iter(self.given)

    def _first_item(self) -> Any:
        return next(self._items(), None)

    def _arrays(self, item: Any) -> Batch:
        parts = keras.utils.unpack_x_y_sample_weight(item)
        # Only TensorFlow has layers that take text, and they take it as `x`.
        may_be_text = (keras.config.backend() == "tensorflow", False, False)
        named = {}
        for label, part, text in zip(self.labels, parts, may_be_text, strict=True):
            arrays = as_arrays(map_leaves(_readable, part), label, text=text)
            # A generator may refill one buffer while an earlier batch waits in a chunk.
            named[label] = map_leaves(lambda array: dense(array).copy(), arrays)
        count_rows(named)
        return pack(*named.values())


def _readable(value: Any) -> Any:
    """A sparse batch is made dense, since the devices need static shapes."""
    kind = type(value).__name__
    if kind == "SparseTensor":
        import tensorflow as tf

        return tf.sparse.to_dense(tf.sparse.reorder(value))
    if kind in ("BCOO", "BCSR"):
        return value.todense()
    if type(value).__module__.startswith("torch"):
        return value.detach().cpu().to_dense()
    return value


class IteratorStream(Stream):
    """A generator, or anything else that can be read only once."""

    restartable = False

    def __init__(self, given: Iterator[Any], name: str) -> None:
        super().__init__(given, name)
        self._rest = given

    def _items(self) -> Iterator[Any]:
        return self._rest

    def _first_item(self) -> Any:
        first = list(itertools.islice(self._rest, 1))
        self._rest = itertools.chain(first, self._rest)
        return next(iter(first), None)


class PyDatasetStream(Stream):
    """Keras's own adapter reads it, which has the workers, the shuffling and the epoch hooks."""

    def __init__(self, given: keras.utils.PyDataset, name: str, shuffle: bool) -> None:
        super().__init__(given, name)
        self._adapter = ADAPTER.get()(given, shuffle=shuffle)
        self.endless, self.shuffles = self.length is None, shuffle

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self.given.num_batches

    @property
    def is_exclusive(self) -> bool:
        plain = keras.utils.PyDataset.on_epoch_begin, keras.utils.PyDataset.on_epoch_end
        hooks = self.given.on_epoch_begin, self.given.on_epoch_end
        return any(getattr(hook, "__func__", None) not in plain for hook in hooks)

    def begin_epoch(self) -> None:
        BEGIN_EPOCH.of(self._adapter)()

    def end_epoch(self) -> None:
        END_EPOCH.of(self._adapter)()

    def _items(self) -> Iterator[Any]:
        return iter(ITEMS.of(self._adapter)())

    def _first_item(self) -> Any:
        return None if self.length == 0 else self.given[0]


# Making a first batch may fill a shuffle buffer, or need the lock of a cache that is being written.
_first_items: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class DatasetStream(Stream):
    """A tf.data set, which TensorFlow's own threads read."""

    is_python = False

    def __init__(self, given: Any, name: str) -> None:
        import tensorflow as tf

        super().__init__(given, name)
        self._holds_a_lock = caches_in_a_file(given)  # Until its iterator is gone.
        batches = int(given.cardinality())
        self.length = batches if batches >= 0 else None
        self.endless = batches == tf.data.INFINITE_CARDINALITY
        specs = tf.nest.flatten(given.element_spec)
        if any(isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 for spec in specs):
            raise TpuMagicError(f"`{name}` yields single values. End it with .batch(batch_size).")
        self._dataset = given
        self._has_one_shape = all(
            isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs
        )
        self._is_numbers = all(isinstance(s, tf.TensorSpec) and s.dtype.is_numeric for s in specs)

    @property
    def is_exclusive(self) -> bool:
        return self._holds_a_lock

    def read_ahead(self, batches: int) -> None:
        self._dataset = self.given.prefetch(batches)

    def _items(self) -> Iterator[Any]:
        held = [iter(self._dataset)]
        try:
            while (item := next(held[0], None)) is not None:
                yield item
        finally:
            # Its destructor often waits for the autotuner's next turn, up to a minute away.
            if self._holds_a_lock:
                held.clear()
            else:
                threading.Thread(target=held.clear, name="tpu_magic-close", daemon=True).start()

    def _first_item(self) -> Any:
        """An earlier call's serves, unless its rows may have another shape by now."""
        if _first_items.get(self.given) is None or not (self._has_one_shape or self._holds_a_lock):
            _first_items[self.given] = super()._first_item()
        return _first_items[self.given]

    def _arrays(self, item: Any) -> Batch:
        """Its types are fixed, and a small batch takes less time to make than to check."""
        if self._is_numbers and self._first is not None and type(item) is tuple:
            batch = map_leaves(methodcaller("numpy"), item)
            if len(batch) == len(self._first) and len(set(map(len, leaves(batch)))) == 1:
                return batch
        return super()._arrays(item)


# By the iterator's id. A trial that waits for its turn must take no batch from the one that reads.
_iterators: WeakValueDictionary[int, IteratorStream] = WeakValueDictionary()


def open_stream(given: Any, name: str, *, shuffle: bool = False) -> Stream:
    if isinstance(given, keras.utils.PyDataset):
        return PyDatasetStream(given, name, shuffle)
    if is_tf_dataset(given):
        return DatasetStream(given, name)
    if not hasattr(given, "__iter__") and not hasattr(given, "__getitem__"):
        raise TpuMagicError(
            f"`{name}` is a {type(given).__name__}, which holds no batches. If it is a generator "
            "function, call it."
        )
    if isinstance(given, Iterator):
        return _iterators.setdefault(id(given), IteratorStream(given, name))
    return Stream(given, name)
