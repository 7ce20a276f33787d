"""Keras's random initialisers from a few programs, instead of one for each shape of weight.

With JAX's default generator, an element's value depends only on the seed and on its place. A
longer draw, cut to size, therefore gives exactly the weights that Keras would have drawn.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from tpu_magic.fitting.context import current_context
from tpu_magic.upstream.keras_initializers import drawing_from

_LENGTHS = (1 << 13, 1 << 16, 1 << 19)
_DRAWS = ("uniform", "normal", "truncated_normal")


def sharing_programs() -> AbstractContextManager[None]:
    return drawing_from(_Random)


class _Random:
    """Stands in for Keras's `random` module, in the module of the initialisers alone."""

    def __init__(self, module: Any) -> None:
        self.module: Any = module.module if isinstance(module, _Random) else module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.module, name)
        return _cut_from_longer(member) if name in _DRAWS else member


def _cut_from_longer(draw: Callable[..., Any]) -> Callable[..., Any]:
    def cut(shape: Any, **options: Any) -> Any:
        length = _length_for(shape, options)
        if length is None:
            return draw(shape, **options)
        values = draw((length,), **options)
        try:
            return jax.device_put(np.asarray(values)[: math.prod(shape)].reshape(shape).copy())
        except jax.errors.TracerArrayConversionError:
            return values[: math.prod(shape)].reshape(shape)

    return cut


def _length_for(shape: Any, options: dict[str, Any]) -> int | None:
    config = jax.config
    by_place = config.jax_threefry_partitionable and config.jax_default_prng_impl == "threefry2x32"
    plain = isinstance(shape, tuple | list) and all(type(size) is int for size in shape)
    broadcasts = any(getattr(value, "ndim", 0) for name, value in options.items() if name != "seed")
    if not (current_context().fast and by_place and plain) or broadcasts:
        return None
    return next((length for length in _LENGTHS if length >= math.prod(shape)), None)
