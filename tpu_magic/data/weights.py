"""Telling whether a weight holds the same numbers as before, without keeping a copy of it."""

import math
import weakref
from typing import Any

import numpy as np
import xxhash

from tpu_magic.data.digest import digest_of

_FEW_NUMBERS = 1 << 14
# By the id of a JAX array. It never changes, so a frozen base is read once however often it is
# asked about.
_known: dict[int, str] = {}


def weight_digest(variable: Any) -> str:
    """A digest of a Keras variable's type, shape and every number, the same in any process."""
    return array_digest(variable.value) if is_large(variable) else _digest(on_host(variable))


def array_digest(array: Any) -> str:
    """The same for an array of NumPy or of a backend."""
    if not is_immutable(array):
        return _digest(on_host(array))
    if id(array) not in _known:
        import jax

        # From a passing copy, because JAX keeps the host's copy of an array as long as the array.
        passing = jax.device_put(array, may_alias=False) if is_large(array) else array
        _note(array, _digest(np.asarray(passing)))
    return _known[id(array)]


def copy_on_device(array: Any) -> Any:
    """Of one of JAX's arrays. Its digest goes with it, so that it need never leave the device."""
    import jax

    copy = jax.device_put(array, may_alias=False)
    if id(array) in _known:
        _note(copy, _known[id(array)])
    return copy


def _note(array: Any, digest: str) -> None:
    _known[id(array)] = digest
    weakref.finalize(array, _known.pop, id(array), None)


def on_host(array: Any) -> np.ndarray:
    """NumPy alone cannot read a TensorFlow variable that holds a single number."""
    return np.asarray(array.numpy() if hasattr(array, "numpy") else array)


def is_immutable(array: Any) -> bool:
    """Whether it is one of JAX's. Assigning to a variable then replaces it with another array."""
    return hasattr(type(array), "addressable_shards")


def is_large(weight: Any) -> bool:
    """Any other costs less to read or copy again than to keep track of."""
    return math.prod(weight.shape) >= _FEW_NUMBERS


def _digest(array: np.ndarray) -> str:
    return digest_of([(f"{array.dtype}{array.shape}", array)], xxhash.xxh3_128)
