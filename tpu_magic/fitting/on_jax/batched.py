"""A program for several evaluations at once, each in a lane of its own.

Every input but the frozen weights and the count gets a first axis of lanes, and the table does if
the lanes have tables of their own. Each device holds some lanes and the rest whole, so the devices
exchange nothing.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.sharding import PartitionSpec

from tpu_magic.fitting.on_jax.programs import Program, bytes_of
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import inner_jaxprs


class Lanes(NamedTuple):
    on_a_device: int
    own_tables: bool = False


def lower_together(program: Program, placement: Placement, form: Lanes) -> jax.stages.Lowered:
    """`(constants, weights, metrics, rows, active, data, count) -> (logs, weights, metrics)`.

    A lane that is not active keeps its state.
    """
    lanes, own_tables = form
    width = lanes * placement.count

    def on_a_device(
        constants: Any, weights: Any, metrics: Any, rows: Any, active: Any, data: Any, count: Any
    ) -> Any:
        own = (constants, weights, metrics, rows)
        if lanes > 1:
            function = program.function(lanes=lanes, own_tables=own_tables)
            results = function(*own[:3], data, rows, count)
        else:  # Under `vmap`, even one lane would turn a convolution into a slower, grouped one.
            *state, line = jax.tree.map(lambda array: array[0], own)
            if own_tables:
                data = jax.tree.map(lambda array: array[0], data[0]), data[1]
            results = program.function()(*state, data, line, count)
            results = jax.tree.map(lambda array: array[None], results)

        def keep(new: jax.Array, old: jax.Array) -> jax.Array:
            mask = jax.lax.broadcast_in_dim(active, new.shape, (0,))
            return jax.lax.select(mask, new, old)

        return results[0], *jax.tree.map(keep, results[1:], (weights, metrics))

    (table, frozen), rows, count = program.inputs()
    *own, tables = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((width, *array.shape), array.dtype),
        (*program.state, rows, jax.ShapeDtypeStruct((), np.bool_), table),
    )
    data = tables if own_tables else table, frozen
    if placement.divided is None:
        return jax.jit(on_a_device).lower(*own, data, count)
    by_lane, whole = placement.divided.spec, PartitionSpec()
    spread = jax.shard_map(
        on_a_device,
        mesh=placement.mesh,
        in_specs=(*[by_lane] * 5, (by_lane if own_tables else whole, whole), whole),
        out_specs=by_lane,
        check_vma=False,
    )
    divided, everywhere = placement.divided, placement.replicated
    inputs = (*[divided] * 5, (divided if own_tables else everywhere, everywhere), everywhere)
    jitted = jax.jit(spread, in_shardings=inputs, out_shardings=divided)
    return jitted.lower(*own, data, count)


def groups_convolutions(program: Program) -> bool:
    """Whether a kernel would differ by lane, which makes its convolution a slow, grouped one."""
    computation = program.computation
    inputs = computation.jaxpr.invars
    first = len(inputs) - len(jax.tree.leaves(computation.arguments))
    frozen = inputs[first : first + len(jax.tree.leaves(computation.arguments[0]))]
    return _has_own_kernel(computation.jaxpr, set(map(id, frozen)))


def _has_own_kernel(jaxpr: Any, shared: set[int]) -> bool:
    """`shared` has the ids of the values that are the same in all lanes."""
    for eqn in jaxpr.eqns:
        is_shared = [id(atom) in shared or isinstance(atom, core.Literal) for atom in eqn.invars]
        if eqn.primitive.name == "conv_general_dilated" and not is_shared[1]:
            return True
        for inner in inner_jaxprs(eqn):
            pairs = zip(inner.invars, is_shared, strict=True) if eqn.primitive.name == "jit" else ()
            if _has_own_kernel(inner, {id(variable) for variable, is_same in pairs if is_same}):
                return True
        if all(is_shared):
            shared.update(map(id, eqn.outvars))
    return False


def lane_bytes(compiled: jax.stages.Compiled, program: Program, lanes: int) -> float:
    """By the compiler's figures, what each of a device's `lanes` needs beside the table."""
    memory = compiled.memory_analysis()
    if memory is None:
        return 2 * bytes_of(program.state)
    # The state that goes in is as large as the state that comes out.
    return (memory.temp_size_in_bytes + 2 * memory.output_size_in_bytes) / lanes
