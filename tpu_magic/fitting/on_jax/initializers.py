"""Keras's initialisers from a few programs, instead of one for each shape of weight.

With JAX's default generator, an element's value depends only on the seed and on its place. A
longer draw, cut to size, therefore gives exactly the weights that Keras would have drawn. Zeros
and ones are made on the host, which needs no program.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from tpu_magic.fitting.context import current_context
from tpu_magic.upstream.keras_variables import initializing_with

_LENGTHS = (1 << 13, 1 << 16, 1 << 19)


def sharing_programs() -> AbstractContextManager[None]:
    return initializing_with(_cut_from_longer, _filled_on_host)


def _filled_on_host(fill: Callable[..., Any], shape: Any, dtype: Any = None) -> Any:
    if not (_length_for(shape) and dtype in ("float32", "int32")):
        return fill(shape, dtype=dtype)
    return jax.device_put(getattr(np, fill.__name__)(shape, dtype))


def _cut_from_longer(draw: Callable[..., Any], shape: Any, **options: Any) -> Any:
    config, length = jax.config, _length_for(shape)
    by_place = config.jax_threefry_partitionable and config.jax_default_prng_impl == "threefry2x32"
    broadcasts = any(getattr(value, "ndim", 0) for name, value in options.items() if name != "seed")
    if not (length and by_place) or broadcasts:
        return draw(shape, **options)
    values = draw((length,), **options)
    try:
        return jax.device_put(np.asarray(values)[: math.prod(shape)].reshape(shape).copy())
    except jax.errors.TracerArrayConversionError:
        return values[: math.prod(shape)].reshape(shape)


def _length_for(shape: Any) -> int | None:
    """None for a weight that is left to Keras."""
    is_plain = isinstance(shape, tuple | list) and all(type(size) is int for size in shape)
    if not (current_context().fast and is_plain):
        return None
    return next((length for length in _LENGTHS if length >= math.prod(shape)), None)
