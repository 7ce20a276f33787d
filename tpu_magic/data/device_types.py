"""The types in which a device holds arrays. Keras is imported only when one is asked for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpu_magic.data.arrays import dense, is_float
from tpu_magic.data.inspection import refuse_wrapping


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
