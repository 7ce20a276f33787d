"""A program for several evaluations at once, each in a lane of its own.

Every input but the table and the count gets a first axis of lanes. Each device holds some lanes
and a whole table, so the devices exchange nothing.
"""

from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from tpu_magic.fitting.on_jax.compiler_options import compiler_options
from tpu_magic.fitting.on_jax.programs import Program, bytes_of, compile_once
from tpu_magic.fitting.on_jax.state import Placement


def lower_together(program: Program, placement: Placement, width: int) -> jax.stages.Lowered:
    """`(constants, weights, metrics, rows, active, data, count) -> (logs, weights, metrics)`.

    `width` is a multiple of the number of devices. A lane that is not active keeps its state.
    """
    alone = program.function(placement.device)

    def lane(
        constants: Any, weights: Any, metrics: Any, rows: Any, active: Any, data: Any, count: Any
    ) -> Any:
        logs, *state = alone(constants, weights, metrics, data, rows, count)
        kept = jax.tree.map(lambda new, old: jnp.where(active, new, old), state, [weights, metrics])
        return logs, *kept

    def on_a_device(*arguments: Any) -> Any:
        if width > placement.count:
            return jax.vmap(lane, in_axes=(0, 0, 0, 0, 0, None, None))(*arguments)
        # Under `vmap`, even one lane would turn a convolution into a slower, grouped one.
        own = jax.tree.map(lambda array: array[0], arguments[:5])
        return jax.tree.map(lambda array: array[None], lane(*own, *arguments[5:]))

    data, rows, count = program.inputs()
    own = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((width, *array.shape), array.dtype),
        (*program.state, rows, jax.ShapeDtypeStruct((), np.bool_)),
    )
    if placement.divided is None:
        return jax.jit(on_a_device).lower(*own, data, count)
    lanes, whole = placement.divided.spec, PartitionSpec()
    spread = jax.shard_map(
        on_a_device,
        mesh=placement.mesh,
        in_specs=(lanes, lanes, lanes, lanes, lanes, whole, whole),
        out_specs=lanes,
        check_vma=False,
    )
    inputs = (*[placement.divided] * 5, placement.replicated, placement.replicated)
    jitted = jax.jit(spread, in_shardings=inputs, out_shardings=placement.divided)
    return jitted.lower(*own, data, count)


def compile_together(
    program: Program, placement: Placement, width: int
) -> Future[jax.stages.Compiled]:
    steps = program.steps * width / placement.count
    options = compiler_options(program.computation.elements, steps, placement.device)
    key = (program.key, placement.mesh, width)
    return compile_once(key, lambda: lower_together(program, placement, width), options)


def lane_bytes(compiled: jax.stages.Compiled, program: Program, lanes: int) -> float:
    """By the compiler's figures, what each of a device's `lanes` needs beside the table."""
    memory = compiled.memory_analysis()
    if memory is None:
        return 2 * bytes_of(program.state)
    # The state that goes in is as large as the state that comes out.
    return (memory.temp_size_in_bytes + 2 * memory.output_size_in_bytes) / lanes
