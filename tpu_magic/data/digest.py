"""Hashes of whole arrays, and of single rows, by which those are known in any order and copy.

Stored runs hold them, so they must never change.
"""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import as_arrays, is_sparse, leaves, map_leaves, rows_of, slabs

_SAMPLED_ROWS = 16


def digest_of(
    labelled: Iterable[tuple[str, Any]], algorithm: Callable[[], Any] = hashlib.sha256
) -> str:
    """The hex digest of each label followed by its array's values, whatever their layout.

    A label says what the values alone do not, such as the shape and the type. An array is read in
    pieces, so windows, memory maps and HDF5 datasets are never in memory whole.
    """
    digest = algorithm()
    for label, array in labelled:
        digest.update(label.encode())
        for part in (array.data, array.indices, array.indptr) if is_sparse(array) else (array,):
            for slab in slabs(part if part.shape else np.atleast_1d(part)):
                if slab.dtype.hasobject:  # Its bytes are addresses.
                    digest.update(ascii(slab.tolist()).encode())
                else:
                    digest.update(np.ascontiguousarray(slab).reshape(-1).view(np.uint8).data)
    return str(digest.hexdigest())


def row_hashes(nest: Any, rows: int) -> np.ndarray:
    """Of the arrays in `nest` that have that many rows. Numbers count as float32."""
    hashes = np.zeros(rows, "uint64")
    for part in leaves(nest):
        if rows and part.shape[:1] == hashes.shape:
            hashes = pd.util.hash_array(hashes + np.concatenate(list(map(_sums, slabs(part)))))
    return hashes


def hashes_of(value: Any) -> np.ndarray:
    """Of whatever a scan or `fit` may be given as x or y. Empty for a stream, and for None."""
    if rows := rows_of(value):
        with suppress(TpuMagicError, TypeError):
            return row_hashes(map_leaves(_as_array, value), rows)
    return np.zeros(0, "uint64")


def sample_hash(value: Any) -> int:
    """One number for a few evenly spaced rows, at a cost that does not grow with the data."""
    if not (count := rows_of(value)):
        return 0
    rows = np.linspace(0, count - 1, min(count, _SAMPLED_ROWS), dtype=int)
    with suppress(AttributeError, IndexError, TypeError):  # Not rows that can be picked.
        hashes = hashes_of(map_leaves(lambda part: getattr(part, "iloc", part)[rows], value))
        return int(hashes.sum() >> np.uint64(16))
    return 0


def _as_array(part: Any) -> Any:
    try:
        return as_arrays(part, "", text=True)
    except TpuMagicError:  # A frame with text or dates, which the function encodes.
        return pd.util.hash_pandas_object(part, index=False).to_numpy()


def _sums(slab: np.ndarray) -> np.ndarray:
    """Of each row's bits, with a weight for each column."""
    if slab.dtype.hasobject:
        bits = pd.util.hash_array(slab.ravel()).astype("uint32")
    else:
        bits = np.ascontiguousarray(slab.real, "float32").view("uint32")
    bits = bits.reshape(len(slab), -1)
    weights = pd.util.hash_array(np.arange(1, bits.shape[1] + 1))
    return np.asarray(np.einsum("ij,j->i", bits, weights))
