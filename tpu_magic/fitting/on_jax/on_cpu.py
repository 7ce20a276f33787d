"""What helps only a CPU: its budgets, its compiler's effort and its loops.

An accelerator needs none of this, and nothing else in the fast path asks for a CPU by name.
"""

import functools
from typing import Any

import jax
import numpy as np

from tpu_magic.fitting.on_jax.tracing import Computation
from tpu_magic.upstream.jax_internals import EXTRA_SWITCHES

# A CPU states no limit to its memory. It reads the host's arrays as fast as a copy of them, so
# only small tables are worth copying.
TABLE_BYTES = 256 << 20
GROUP_BYTES = 512 << 20
# In place of an accelerator's figures, which widths.py explains.
FULL_STEP = 30_000_000
WORK_OF_COMPILING = 5_000_000_000


def is_cpu(device: Any) -> bool:
    return bool(device.platform == "cpu")


# How hard the compiler should try, for a program that may run for less time than that takes.

# Unoptimised code takes about 0.4 ns longer for an element, and saves some 130 ms of compiling.
# Other trials may run the same program, so this is less than where the two meet.
_TINY_CALL_ELEMENTS = 100_000_000
# Up to here a call takes about a second, which full optimisation shortens by less than it costs.
_SHORT_CALL_ELEMENTS = 3_000_000_000
# From about ten seconds on, the time to compile no longer counts.
_LONG_CALL_ELEMENTS = 30_000_000_000
# Up to here, a step's time goes into starting its kernels, which no optimisation shortens.
_SMALL_STEP_ELEMENTS = 250_000


def compiler_options(computation: Computation, steps: float, device: Any) -> dict[str, Any]:
    """For a step that one call of `fit` runs `steps` times.

    The choice depends on the call alone, and never on a clock or on earlier calls: optimisation
    changes the last bit of a result, and a seeded trial must give the same numbers each time.
    """
    work, is_small = computation.elements * steps, computation.elements < _SMALL_STEP_ELEMENTS
    if not is_cpu(device) or (work >= _LONG_CALL_ELEMENTS and not is_small):
        return {}
    # Splitting a program among threads costs a third more, and other programs want those cores.
    options = {"xla_cpu_parallel_codegen_split_count": 1, **_plain_emitters(device)}
    if work < _TINY_CALL_ELEMENTS:
        options["xla_backend_optimization_level"] = 0
    elif work < _SHORT_CALL_ELEMENTS or is_small:
        options["xla_backend_optimization_level"] = 1
    # Unrolling takes a third of the time to compile, and makes an LSTM's step slower by half.
    if not computation.uses("conv_general_dilated"):
        options[EXTRA_SWITCHES] = (
            f"{options.get(EXTRA_SWITCHES, '')} xla_cpu_disable_loop_unrolling"
        )
    return options


@functools.cache
def _plain_emitters(device: Any) -> dict[str, Any]:
    """XLA's older code generator is several times quicker. Releases differ in how to ask for it."""
    option = {"xla_cpu_use_fusion_emitters": False}
    nothing = jax.jit(lambda value: value).lower(jax.device_put(np.int32(0), device))
    try:
        nothing.compile(option)
    except jax.errors.JaxRuntimeError:
        return {EXTRA_SWITCHES: "xla_cpu_disable_new_fusion_emitters"}
    return option


# Loops, in which a CPU runs some operations several times slower than when it is called for each.

# A step of this size takes over 10 ms, so a loop wins nothing, and only delays an interrupt.
_LARGEST_IN_A_LOOP = 50_000_000


def runs_in_a_loop(computation: Computation, device: Any) -> bool:
    """Whether a step runs in a loop on the device, or is called from Python for each batch."""
    is_light = computation.size < _LARGEST_IN_A_LOOP
    return not is_cpu(device) or (is_light and not computation.uses("conv_general_dilated"))
