"""How hard XLA's CPU compiler should try, for a program that may run for less time than that.

The choice depends on the call alone, and never on a clock or on earlier calls: optimisation
changes the last bit of a result, and a seeded trial must give the same numbers each time.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np

from tpu_magic.upstream.xla_options import EXTRA_SWITCH, compile_with

# Unoptimised code takes about 2 ns for an element, so this is some 20 ms for a whole call.
_TINY_CALL_ELEMENTS = 10_000_000
# From about a minute on, the time to compile no longer counts.
_LONG_CALL_ELEMENTS = 100_000_000_000
# Up to here, a step's time goes into starting its kernels, which no optimisation shortens.
_SMALL_STEP_ELEMENTS = 250_000


def compiler_options(elements: float, steps: float, device: Any) -> dict[str, Any]:
    """For a step of that many elements, which one call of `fit` runs `steps` times."""
    if device.platform != "cpu":
        return {}
    if elements * steps < _TINY_CALL_ELEMENTS:
        return {"xla_backend_optimization_level": 0, **_plain_emitters(device)}
    if elements < _SMALL_STEP_ELEMENTS:
        return {"xla_backend_optimization_level": 1, **_plain_emitters(device)}
    return _plain_emitters(device) if elements * steps < _LONG_CALL_ELEMENTS else {}


@cache
def _plain_emitters(device: Any) -> dict[str, Any]:
    """XLA's older code generator is several times quicker. Releases differ in how to ask for it."""
    for option in (
        {"xla_cpu_use_fusion_emitters": False},
        {EXTRA_SWITCH: "xla_cpu_disable_new_fusion_emitters"},
    ):
        nothing = jax.jit(lambda value: value).lower(jax.device_put(np.int32(0), device))
        with suppress(jax.errors.JaxRuntimeError, AttributeError, TypeError):
            compile_with(nothing, option)
            return option
    return {}
