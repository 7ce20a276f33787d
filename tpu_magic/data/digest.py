"""Hashing the values of arrays. Stored runs hold these digests, so they must never change."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tpu_magic.data.arrays import is_sparse, slabs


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
