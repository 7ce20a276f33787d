"""Telling whether a weight holds the same numbers as before, without keeping a copy of it."""

import weakref
from typing import Any

import numpy as np
import xxhash

from tpu_magic.data.digest import digest_of

_FEW_NUMBERS = 1 << 14  # Reading these again costs less than remembering them.
# By the id of a JAX array. It never changes, so a frozen base is read once however often it is
# asked about.
_known: dict[int, str] = {}


def weight_digest(variable: Any) -> str:
    """A digest of a Keras variable's type, shape and every number, the same in any process."""
    array = variable.value
    if not is_immutable(array) or array.size < _FEW_NUMBERS:
        return _digest(np.asarray(array))
    if id(array) not in _known:
        import jax

        # From a passing copy, because JAX keeps the host's copy of an array as long as the array.
        _known[id(array)] = _digest(np.asarray(jax.device_put(array, may_alias=False)))
        weakref.finalize(array, _known.pop, id(array), None)
    return _known[id(array)]


def is_immutable(array: Any) -> bool:
    """Whether it is one of JAX's. Assigning to a variable then replaces it with another array."""
    return hasattr(array, "addressable_shards")


def _digest(array: np.ndarray) -> str:
    return digest_of([(f"{array.dtype}{array.shape}", array)], xxhash.xxh3_128)
