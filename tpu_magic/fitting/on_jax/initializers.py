"""Keras's initialisers from a few programs, instead of one for each shape of weight.

With JAX's default generator, an element's value depends only on the seed and on its place. A
longer draw, cut to size, therefore gives exactly the weights that Keras would have drawn. Zeros
and ones are made on the host, which needs no program.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from tpu_magic.fitting.context import current_context
from tpu_magic.upstream.keras_initializers import drawing_from, filling_from

_LENGTHS = (1 << 13, 1 << 16, 1 << 19)
_DRAWS = ("uniform", "normal", "truncated_normal")
_FILLS = ("zeros", "ones")


@contextmanager
def sharing_programs() -> Iterator[None]:
    with (
        drawing_from(lambda random: _StandIn(random, _DRAWS, _cut_from_longer)),
        filling_from(lambda ops: _StandIn(ops, _FILLS, _filled_on_host)),
    ):
        yield


class _StandIn:
    """For one of Keras's modules, in the initialisers alone, with some functions wrapped."""

    def __init__(self, module: Any, names: tuple[str, ...], wrap: Callable[[Any], Any]) -> None:
        self.module: Any = module.module if isinstance(module, _StandIn) else module
        vars(self).update({name: wrap(getattr(self.module, name)) for name in names})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def _filled_on_host(fill: Callable[..., Any]) -> Callable[..., Any]:
    def filled(shape: Any, dtype: Any = None) -> Any:
        is_small = _is_plain(shape) and math.prod(shape) <= _LENGTHS[-1]
        if not (current_context().fast and is_small and dtype in ("float32", "int32")):
            return fill(shape, dtype=dtype)
        return jax.device_put(getattr(np, fill.__name__)(shape, dtype))

    return filled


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
    broadcasts = any(getattr(value, "ndim", 0) for name, value in options.items() if name != "seed")
    if not (current_context().fast and by_place and _is_plain(shape)) or broadcasts:
        return None
    return next((length for length in _LENGTHS if length >= math.prod(shape)), None)


def _is_plain(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and all(type(size) is int for size in shape)
