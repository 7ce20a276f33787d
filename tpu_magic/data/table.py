"""Row-aligned arrays of one call, checked once and read a batch at a time."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import (
    as_arrays,
    count_rows,
    dense,
    is_float,
    leaves,
    map_leaves,
    named_leaves,
)
from tpu_magic.data.inspection import refuse_wrapping, slabs, warn_of_nan

Batch = tuple[Any, ...]  # (x,), (x, y) or (x, y, sample_weight), each a nest of arrays.


@dataclass(frozen=True)
class Table:
    arrays: Batch
    rows: int

    @property
    def nbytes(self) -> int:
        """The size on a device."""
        return sum(math.prod(a.shape) * device_dtype(a.dtype).itemsize for a in leaves(self.arrays))

    def take(self, rows: NDArray[np.integer] | slice) -> Batch:
        """A batch of the given rows, in the device's types."""
        return tuple(map_leaves(lambda array: for_device(array[rows], "data"), self.arrays))

    def split(self, fraction: float) -> tuple["Table", "Table"]:
        """Training and validation rows, cut where Keras's `validation_split` cuts."""
        cut = math.floor(self.rows * (1.0 - fraction))
        if not 0 < cut < self.rows:
            raise TpuMagicError(
                f"`validation_split={fraction}` leaves no rows on one side: the data has "
                f"{self.rows}. Pass a fraction between 0 and 1 that leaves rows on both."
            )
        head = map_leaves(lambda array: array[:cut], self.arrays)
        tail = map_leaves(lambda array: array[cut:], self.arrays)
        return Table(head, cut), Table(tail, self.rows - cut)

    def digest(self) -> bytes:
        """A hash of the content. Identity would miss an array that was changed in place."""
        digest = hashlib.sha256(keras.config.floatx().encode())
        digest.update(repr(map_leaves(lambda a: (a.shape, a.dtype.name), self.arrays)).encode())
        for array in leaves(self.arrays):
            for slab in slabs(array):
                digest.update(np.ascontiguousarray(slab).view(np.uint8))
        return digest.digest()


def read_table(named: Mapping[str, Any]) -> Table:
    """Check x, y and the sample weights, given in that order under their arguments' names."""
    named = {name: as_arrays(value, name) for name, value in named.items()}
    rows = count_rows(named)
    for nest_name, nest in named.items():
        for name, array in named_leaves(nest, nest_name):
            refuse_wrapping(array, name, device_dtype(array.dtype))
            warn_of_nan(array, name)
    x, y, weights = named.values()
    if weights is not None and not keras.tree.is_nested(weights) and keras.tree.is_nested(y):
        shared = weights
        weights = map_leaves(lambda _: shared, y)
    return Table(tuple(_lists_as_tuples(pack(x, y, weights))), rows)


def refuse_narrow_inputs(model: Any, x: Any, name: str) -> None:
    """A graph model casts `x` to the types of its `keras.Input`s, without a look at the values."""
    inputs = {tensor.name: tensor for tensor in getattr(model, "inputs", None) or ()}
    if isinstance(x, Mapping) and inputs.keys() <= x.keys():
        x = [x[key] for key in inputs]
    arrays = keras.tree.flatten(x)
    if len(arrays) == len(inputs):
        for array, tensor in zip(arrays, inputs.values(), strict=True):
            if array is not None and "int" in tensor.dtype:
                refuse_wrapping(array, name, np.dtype(tensor.dtype), "model input")


def pack(x: Any, y: Any, weights: Any) -> Batch:
    if weights is not None:
        return x, y, weights
    return (x,) if y is None else (x, y)


def with_class_weights(batch: Batch, class_weight: Mapping[Any, float]) -> Batch:
    """`batch` with each row weighted by its class, which is read from y as Keras reads it."""
    x, y, weights = (*batch, None, None)[:3]
    if weights is not None:
        raise TpuMagicError("Both `class_weight` and sample weights are given. Pass one of them.")
    if len(leaves(y)) != 1:
        raise TpuMagicError("`class_weight` needs exactly one target. Pass `sample_weight`.")
    labels = dense(leaves(y)[0])
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
    classes, places = np.unique(np.round(labels.astype("float64")), return_inverse=True)
    by_class = np.array([class_weight.get(int(c), 1.0) for c in classes], keras.config.floatx())
    return x, y, by_class[places].reshape(labels.shape)


def device_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if is_float(dtype):
        return np.dtype(keras.config.floatx())
    if keras.config.backend() == "jax":
        import jax

        return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))
    return dtype.newbyteorder("=")


def for_device(array: Any, name: str) -> NDArray[Any]:
    array, target = dense(array), device_dtype(array.dtype)
    refuse_wrapping(array, name, target)
    return array.astype(target, copy=False)


def _lists_as_tuples(nest: Any) -> Any:
    # What Keras hands to a model on TensorFlow, where tf.data cannot hold lists.
    return keras.tree.lists_to_tuples(nest) if keras.config.backend() == "tensorflow" else nest
