"""A number for each row of a table, by which it is known in any order and in any copy."""

from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.data.arrays import leaves, slabs


def row_hashes(nest: Any, rows: int) -> np.ndarray:
    """Of the arrays in `nest` that have that many rows. Numbers count as float32."""
    hashes = np.zeros(rows, "uint64")
    for part in leaves(nest):
        if rows and part.shape[:1] == hashes.shape:
            hashes = pd.util.hash_array(hashes + np.concatenate(list(map(_sums, slabs(part)))))
    return hashes


def _sums(slab: np.ndarray) -> np.ndarray:
    """Of each row's bits, with a weight for each column."""
    if slab.dtype.hasobject:
        bits = pd.util.hash_array(slab.ravel()).astype("uint32")
    else:
        bits = np.ascontiguousarray(slab.real, "float32").view("uint32")
    bits = bits.reshape(len(slab), -1)
    weights = pd.util.hash_array(np.arange(1, bits.shape[1] + 1))
    return np.asarray(np.einsum("ij,j->i", bits, weights))
