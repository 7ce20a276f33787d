"""Row-aligned arrays, checked once and read a batch at a time. Imports no framework."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.data.arrays import (
    as_arrays,
    count_rows,
    dense,
    device_dtype,
    for_device,
    has_nan,
    leaves,
    map_leaves,
    named_leaves,
    nested_like,
)

Batch = tuple[Any, ...]  # (x,), (x, y) or (x, y, sample_weight), each a nest of arrays.
PARTS = ("x", "y", "sample_weight")


@dataclass(frozen=True)
class Table:
    arrays: Batch
    rows: int
    names: tuple[str, ...] = PARTS  # What messages call the parts.

    @classmethod
    def read(cls, named: Mapping[str, Any], *, text: bool = False) -> "Table":
        """Check x, y and the sample weights, given in that order under their arguments' names.

        With `text`, x may hold strings.
        """
        named = {
            name: as_arrays(value, name, text=text and place == 0)
            for place, (name, value) in enumerate(named.items())
        }
        table = cls(pack(*named.values()), count_rows(named), tuple(named))
        table.warn_of_nan()
        return table

    def warn_of_nan(self) -> None:
        for name, array in self.named_arrays():
            if has_nan(array):
                notify(
                    f"`{name}` contains NaN, which makes the loss NaN unless the model masks it. "
                    "Fill in or remove those values."
                )

    def named_arrays(self) -> Iterator[tuple[str, Any]]:
        """Each array, with the expression that selects it."""
        for name, nest in zip(self.names, self.arrays, strict=False):
            yield from named_leaves(nest, name)

    def take(self, rows: NDArray[np.integer] | slice) -> Batch:
        """A batch of the given rows, in the device's types."""
        taken = (for_device(array[rows], name) for name, array in self.named_arrays())
        return nested_like(self.arrays, taken)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (map_leaves(_folded, self.arrays), self.rows, self.names)


def pack(x: Any, y: Any = None, weights: Any = None) -> Batch:
    if weights is not None:
        return x, y, weights
    return (x,) if y is None else (x, y)


def validation_parts(validation_data: Any) -> tuple[Any, ...]:
    """x, y and the sample weights, untouched."""
    parts = validation_data if isinstance(validation_data, list | tuple) else (validation_data,)
    if not 1 <= len(parts) <= 3:
        raise TpuMagicError(
            f"`validation_data` has {len(parts)} parts. Pass (x, y) or (x, y, sample_weight)."
        )
    return (*parts, None, None)[:3]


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
    by_class = np.array(
        [class_weight.get(int(c), 1.0) for c in classes], device_dtype(np.dtype(float))
    )
    return x, y, by_class[places].reshape(labels.shape)


def _folded(array: Any) -> Any:
    """For pickling: windows, shaped (windows, length, ...), as the series that they are views of.

    NumPy would write every element, which makes `length` copies of the series.
    """
    if not isinstance(array, np.ndarray) or array.ndim < 2 or not array.strides[1]:
        return array
    stride, rest = divmod(array.strides[0], array.strides[1])
    return array if rest or not 0 < stride < array.shape[1] else _Windows(array, stride)


@dataclass
class _Windows:
    array: NDArray[Any]
    stride: int

    def __reduce__(self) -> tuple[Any, ...]:
        count, length, *step = self.array.shape
        shape = ((count - 1) * self.stride + length, *step)
        series = as_strided(self.array, shape, self.array.strides[1:]).copy()
        strides = (self.stride * series.strides[0], *series.strides)
        return partial(as_strided, writeable=False), (series, self.array.shape, strides)
