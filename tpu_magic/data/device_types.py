"""The types in which a device holds arrays, and the values that it could not compute with.

Keras is imported only when a type is asked for.
"""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import SLAB_BYTES, dense, is_float, is_sparse, slabs

# Large arrays that have passed a check, so that a scan reads them once and not in each trial.
_passed: WeakValueDictionary[tuple[int, Hashable], Any] = WeakValueDictionary()


def device_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    import keras

    if is_float(dtype):
        return np.dtype(keras.config.floatx())
    if keras.config.backend() == "jax" and not keeps_64_bits():
        import jax

        return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))
    return dtype.newbyteorder("=")


def keeps_64_bits() -> bool:
    """Whether Keras is in its mode "explicit_x64", which older releases lack."""
    import keras

    return hasattr(keras.config, "x64_mode") and keras.config.x64_mode() == "explicit_x64"


def for_device(array: Any, name: str) -> NDArray[Any]:
    array, target = dense(array), device_dtype(array.dtype)
    refuse_wrapping(array, name, target)
    return array.astype(target, copy=False)


def has_nan(array: Any) -> bool:
    return is_float(array.dtype) and _first_fault(array, "NaN", np.isnan) is not None


def refuse_wrapping(array: Any, name: str, target: np.dtype[Any], owner: str = "device") -> None:
    integers = array.dtype.kind in "iu" and target.kind in "iu"
    if not integers or np.can_cast(array.dtype, target):
        return
    limits = np.iinfo(target)
    value = _first_fault(array, target, lambda slab: (slab < limits.min) | (slab > limits.max))
    if value is not None:
        raise TpuMagicError(
            f"`{name}` holds {value}, which would wrap around in the {owner}'s {target}. "
            "Scale the values and convert them to floats, or number the distinct ones from 0."
        )


def _first_fault(array: Any, check: Hashable, is_fault: Callable[[Any], Any]) -> Any:
    """The first value that `is_fault` marks, or None."""
    if (id(array), check) in _passed:
        return None
    values = array.data if is_sparse(array) else array
    for slab in slabs(values):
        if (faults := is_fault(slab)).any():
            return slab[faults][0]
    if values.nbytes > SLAB_BYTES:
        _passed[id(array), check] = array
    return None
