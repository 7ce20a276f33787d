"""The rows of a training: checked, sent without unfolding windows, and dealt out in batches."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import (
    as_arrays,
    content,
    count_rows,
    is_float,
    is_sparse,
    leaves,
    map_leaves,
    named_leaves,
)
from tpu_magic.data.batches import BatchPlan


class Rows:
    """Row-aligned nests of arrays, given by name in Keras's order: x, y, sample weights."""

    def __init__(self, named: dict[str, Any]) -> None:
        arrays = {name: as_arrays(_in_memory(value, name), name) for name, value in named.items()}
        self.count = count_rows(arrays)
        self._arrays = arrays

    def take(self, rows: NDArray[np.integer] | slice, floatx: str) -> tuple[Any, ...]:
        """One batch, as `train_step` takes it. Only here are windows copied out of the series."""

        def cut(array: Any) -> NDArray[Any]:
            batch = array[rows].toarray() if is_sparse(array) else array[rows]
            return np.ascontiguousarray(batch, floatx if is_float(batch.dtype) else None)

        return tuple(map_leaves(cut, nest) for nest in self._arrays.values() if nest is not None)

    def digest(self) -> str:
        """A fingerprint of the values, whatever their layout in memory."""
        digest = hashlib.sha256()
        for array in leaves(self._arrays):
            digest.update(f"{array.shape}{array.dtype}".encode())
            for piece in content(array):
                digest.update(piece)
        return digest.hexdigest()

    def refuse_wide_integers(self) -> None:
        """JAX would wrap them to 32 bits without a word."""
        for nest_name, nest in self._arrays.items():
            for name, array in named_leaves(nest, nest_name):
                if array.dtype.kind in "iu" and array.dtype.itemsize > 4 and array.size:
                    limits = np.iinfo(f"{array.dtype.kind}4")
                    if array.min() < limits.min or array.max() > limits.max:
                        raise TpuMagicError(
                            f"`{name}` holds integers that do not fit in the 32 bits that JAX "
                            "computes with. Renumber them, or scale them and pass floats."
                        )

    def __getstate__(self) -> tuple[int, Any]:
        return self.count, map_leaves(_fold, self._arrays)

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self.count, self._arrays = state


def validation_rows(validation_data: Any) -> Rows | None:
    if validation_data is None:
        return None
    if not isinstance(validation_data, tuple | list) or len(validation_data) not in (2, 3):
        raise TpuMagicError(
            "`validation_data` must be `(x, y)` or `(x, y, sample_weight)`, each holding arrays."
        )
    if len(validation_data) == 3 and validation_data[1] is None:
        raise TpuMagicError("`validation_data` has sample weights and no targets. Pass both.")
    return Rows({f"validation_data[{i}]": part for i, part in enumerate(validation_data)})


def worker_batches(plan: BatchPlan, seed: int, epoch: int, worker: int) -> NDArray[np.integer]:
    """Row numbers, a line per step: the worker's own shard, shuffled with its own seed."""
    shuffler = np.random.default_rng([seed, epoch, worker])
    return plan.batches(shuffler.permutation(plan.shard(worker)))


def global_batches(plan: BatchPlan, seed: int, epoch: int) -> NDArray[np.integer]:
    return np.hstack([worker_batches(plan, seed, epoch, worker) for worker in range(plan.workers)])


def _in_memory(value: Any, name: str) -> Any:
    ancestry = {ancestor.__name__ for ancestor in type(value).__mro__}
    if isinstance(value, Iterator) or ancestry & {"PyDataset", "DatasetV2", "DataLoader"}:
        raise TpuMagicError(
            f"`{name}` is a {type(value).__name__}, and `train` shares out rows by their number. "
            "Pass arrays, or lists or dicts of arrays."
        )
    return value


class _Folded:
    """Pickles as a series, and unpickles as windows over it.

    NumPy would write every element, which makes `length` copies of the series.
    """

    def __init__(self, series: NDArray[Any], stride: int, shape: tuple[int, ...]) -> None:
        self.arguments = (series, stride, shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unfold, self.arguments


def _fold(array: Any) -> Any:
    """Windows, shaped (windows, length, ...), as the series that they are views of."""
    if not isinstance(array, np.ndarray) or array.ndim < 2 or not array.strides[1]:
        return array
    stride, rest = divmod(array.strides[0], array.strides[1])
    if rest or not 0 < stride < array.shape[1]:
        return array
    steps = (len(array) - 1) * stride + array.shape[1]
    series = as_strided(array, (steps, *array.shape[2:]), array.strides[1:], writeable=False)
    return _Folded(np.ascontiguousarray(series), stride, array.shape)


def _unfold(series: NDArray[Any], stride: int, shape: tuple[int, ...]) -> NDArray[Any]:
    return as_strided(series, shape, (stride * series.strides[0], *series.strides), writeable=False)
