"""Every kind of streamed input behind one interface that yields checked NumPy batches."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import as_arrays, count_rows, map_leaves, named_leaves
from tpu_magic.data.device_types import for_device
from tpu_magic.data.inspection import warn_of_nan
from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.data.table import PARTS, Batch, pack
from tpu_magic.upstream.keras_adapters import PyDatasetReader


class Stream:
    """A source of batches. This base class reads any Python iterable."""

    length: int | None = None  # Batches in a pass, where that is known.
    endless = False
    restartable = True
    bare = False  # Whether a batch is `x` alone, in no tuple. Known after `peek`.

    def __init__(self, source: Any, name: str) -> None:
        self.source = source
        self.name = name
        self._first: Batch | None = None

    def open(self) -> Iterator[Batch]:
        """A new pass."""
        return map(self._checked, self._items())

    def peek(self) -> Batch:
        """The first batch, which stays in the stream."""
        if self._first is None:
            item = self._first_item()
            if item is None:
                raise TpuMagicError(
                    f"`{self.name}` yields no batch. Check its filters and its batch size, and "
                    "remove drop_remainder=True if it has fewer rows than one batch."
                )
            self._first = self._checked(item)
            self.bare = not isinstance(item, tuple | list)
        return self._first

    @contextmanager
    def epoch(self) -> Iterator[None]:
        yield

    def rewind(self) -> None:
        """Prepare for a new pass in the middle of an epoch."""

    def close(self) -> None:
        """Stop any workers."""

    def _items(self) -> Iterator[Any]:
        return iter(self.source)

    def _first_item(self) -> Any:
        return next(self._items(), None)

    def _checked(self, item: Any) -> Batch:
        parts = keras.utils.unpack_x_y_sample_weight(item)
        named = {
            f"{label} in a batch of {self.name}": part
            for label, part in zip(PARTS, parts, strict=True)
        }
        # Only TensorFlow has layers that take text, and they take it as `x`.
        may_be_text = (keras.config.backend() == "tensorflow", False, False)
        named = {
            name: self._arrays(part, name, text)
            for (name, part), text in zip(named.items(), may_be_text, strict=True)
        }
        count_rows(named)
        ready = {}
        for nest_name, nest in named.items():
            for name, array in named_leaves(nest, nest_name):
                ready[id(array)] = for_device(array, name)
                warn_of_nan(ready[id(array)], self.name)
        return tuple(map_leaves(lambda array: ready[id(array)], pack(*named.values())))

    def _arrays(self, part: Any, name: str, text: bool) -> Any:
        # A copy, because a generator may refill one buffer while the device still reads it.
        return map_leaves(lambda array: array.copy(), as_arrays(part, name, text=text))


class IteratorStream(Stream):
    """A generator, or anything else that can be read only once."""

    restartable = False

    def _first_item(self) -> Any:
        item = next(self.source, None)
        self.source = itertools.chain([item], self.source)
        return item


class PyDatasetStream(Stream):
    def __init__(self, source: Any, name: str, shuffle: bool) -> None:
        super().__init__(source, name)
        self._reader = PyDatasetReader(source, shuffle)
        self.endless = self.length is None

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self._reader.length

    @contextmanager
    def epoch(self) -> Iterator[None]:
        self._reader.begin_epoch()
        try:
            yield
        finally:
            self._reader.end_epoch()

    def rewind(self) -> None:
        self._reader.end_epoch()
        self._reader.begin_epoch()

    def close(self) -> None:
        self._reader.stop()

    def _items(self) -> Iterator[Any]:
        return self._reader.items()

    def _first_item(self) -> Any:
        return None if self.length == 0 else self.source[0]


class DatasetStream(Stream):
    """A tf.data set, which prefetches by itself."""

    def __init__(self, source: Any, name: str) -> None:
        import tensorflow as tf

        super().__init__(source.prefetch(2), name)
        batches = int(source.cardinality())
        self.length = batches if batches >= 0 else None
        self.endless = batches == tf.data.INFINITE_CARDINALITY
        specs = tf.nest.flatten(source.element_spec)
        if any(isinstance(spec, tf.TensorSpec) and spec.shape.rank == 0 for spec in specs):
            raise TpuMagicError(f"`{name}` yields single values. End it with .batch(batch_size).")

    def _arrays(self, part: Any, name: str, text: bool) -> Any:
        import tensorflow as tf

        def convert(tensor: Any) -> Any:
            if isinstance(tensor, tf.SparseTensor):
                tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
            return as_arrays(tensor, name, text=keras.config.backend() == "tensorflow")

        return map_leaves(convert, part)


def open_stream(source: Any, name: str, *, shuffle: bool = False) -> Stream:
    if isinstance(source, keras.utils.PyDataset):
        return PyDatasetStream(source, name, shuffle)
    if is_tf_dataset(source):
        return DatasetStream(source, name)
    if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
        raise TpuMagicError(
            f"`{name}` is a {type(source).__name__}, which holds no batches. If it is a generator "
            "function, call it."
        )
    return IteratorStream(source, name) if isinstance(source, Iterator) else Stream(source, name)
