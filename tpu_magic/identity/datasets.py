"""A dataset by its source, its steps and its length, without running it."""

import math
import os
from contextlib import suppress
from typing import Any

import numpy as np

from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.identity.objects import is_keras
from tpu_magic.identity.provenance import PLAIN
from tpu_magic.upstream import tf_data_steps

_MOST_BYTES_READ = 1 << 28
_SAMPLED_ROWS = 64


class Pipeline:
    """A tf.data set as plain values, arrays and the user's functions."""

    def __init__(self, dataset: Any) -> None:
        self.reads_files = False
        is_whole = hasattr(dataset, "cardinality")  # One that is spread over replicas has none.
        length = int(dataset.cardinality()) if is_whole else None
        self.description = [length, repr(dataset.element_spec), self._step(dataset, False)]

    def _step(self, step: Any, is_listing: bool) -> Any:
        # Keras's `*_dataset_from_directory` shuffle the list of files, anew unless they are seeded.
        files = sorted(map(str, getattr(step, "file_paths", ())))
        is_listing = is_listing or bool(files)
        arguments = tf_data_steps.arguments(step)
        arguments.pop("file_paths", None)
        kind = tf_data_steps.kind_of(step)
        if kind is None:
            inner = next(filter(is_tf_dataset, arguments.values()))
            found = self._step(inner, is_listing)
        else:
            values = {name: self._value(value, is_listing) for name, value in arguments.items()}
            found = [kind, {name: value for name, value in values.items() if value is not None}]
        self.reads_files |= bool(files)
        return [files, getattr(step, "class_names", None), found] if files else found

    def _value(self, value: Any, is_listing: bool) -> Any:
        """None for TensorFlow's own bookkeeping."""
        if is_tf_dataset(value):
            return self._step(value, is_listing)
        if isinstance(value, list | tuple):
            items = [self._value(item, is_listing) for item in value]
            return items if any(item is not None for item in items) else None
        if isinstance(value, dict):
            return self._value(sorted(value.items(), key=lambda pair: str(pair[0])), is_listing)
        if hasattr(value, "numpy"):
            is_handle = value.dtype.name in ("variant", "resource")
            return None if is_handle else self._array(np.asarray(value), is_listing)
        return value if isinstance(value, (*PLAIN, np.ndarray)) or callable(value) else None

    def _array(self, array: np.ndarray, is_listing: bool) -> np.ndarray:
        if array.dtype.kind in "OS" and array.size and isinstance(first := array.flat[0], bytes):
            self.reads_files |= os.path.isfile(first)
        return np.sort(array, axis=0) if is_listing and array.ndim else array


def length_of(value: Any) -> int | None:
    """The batches of a PyDataset or of PyTorch's loader. None for any other object."""
    with suppress(TypeError, NotImplementedError):  # It is endless.
        if is_keras(value, "utils.PyDataset") or hasattr(value, "batch_sampler"):
            return len(value)
    return None


def sample_of(array: Any) -> list[Any] | None:
    """Evenly spaced rows of an array on disk. None if it is small enough to read through."""
    if math.prod(array.shape) * array.dtype.itemsize <= _MOST_BYTES_READ:
        return None
    rows = np.unique(np.linspace(0, array.shape[0] - 1, _SAMPLED_ROWS).astype(int))
    return rows.tolist()
