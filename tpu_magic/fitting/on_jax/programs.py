"""A step as a program that runs it over many batches. Programs are pure functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from tpu_magic.common.process import cache
from tpu_magic.fitting.on_jax.layout import Layout
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Computation, Inputs, Key, shapes_of

# Keeping the old state beside the new one makes an interrupt harmless, and is worth that much.
_DONATE_ABOVE_BYTES = 64 << 20


class Lanes(NamedTuple):
    """For several evaluations at once, each in a lane of its own.

    Every input but the frozen weights and the count gets a first axis of lanes, and the table does
    if the lanes have tables of their own. Each device holds some lanes and the rest whole, so the
    devices exchange nothing.
    """

    on_a_device: int
    own_tables: bool = False


@dataclass(frozen=True, eq=False)
class Program:
    """`(constants, weights, metrics, data, rows, count) -> (logs, weights, metrics)`.

    It runs a traced step on the first `count` lines of row numbers in `rows`, which has `stride`
    lines. `data` is what it only reads, and lanes share: the table, and the frozen weights.

    A program holds only shapes, so it can be lowered for devices that are not at hand:

        program = Program(step.computation, layout, stride=40, steps=800)
        run = compiler().compiled(program, placement)
    """

    computation: Computation
    layout: Layout
    stride: int
    steps: float  # How often one call of `fit` expects to run the step.
    collects: bool = False  # Whether it stacks the logs of all steps, as predictions need.

    @property
    def state(self) -> tuple[Any, Any, Any]:
        """The shapes of the constants, weights and metrics, which each lane has for itself."""
        constants, inputs = self.computation.shapes
        return constants, inputs.weights, inputs.metrics

    @cached_property
    def batch_size(self) -> int:
        return jax.tree.leaves(self.computation.inputs.batch)[0].aval.shape[0]

    @cached_property
    def key(self) -> Key:
        """Equal for programs that compute the same, on whatever devices."""
        key = Key(self.computation.key, self.layout, self.stride, self.collects, settings())
        return cache("JAX program keys").setdefault(key, key)  # Equal keys compare by identity.

    @cached_property
    def weight_bytes(self) -> int:
        """Of all weights but the frozen ones, the optimizer's state and any captured arrays."""
        return bytes_of(self.state)

    @property
    def donates(self) -> bool:
        """Whether it deletes the weights that it is given, when it runs for one evaluation."""
        return self.weight_bytes > _DONATE_ABOVE_BYTES and not self.collects

    def lower(self, placement: Placement, lanes: Lanes | None = None) -> jax.stages.Lowered:
        """Without `lanes`, it is for one evaluation, with each batch split among the devices."""
        data = self.layout.stored(), self.computation.shapes[1].frozen
        rows = jax.ShapeDtypeStruct((self.stride, self.batch_size), np.int32)
        arguments = (*self.state, data, rows, jax.ShapeDtypeStruct((), np.int32))
        if lanes:
            return self._lower_in_lanes(placement, lanes, *arguments)
        options: dict[str, Any] = {"donate_argnums": 1} if self.donates else {}
        if everywhere := placement.replicated:
            options |= {"in_shardings": everywhere, "out_shardings": everywhere}
        return jax.jit(self._function(split=placement.divided), **options).lower(*arguments)

    def _lower_in_lanes(self, placement: Placement, lanes: Lanes, *shapes: Any) -> Any:
        """It also takes which lanes are active. The others keep their state."""

        def on_a_device(*arguments: Any) -> Any:
            *state, (table, frozen), rows, count, active = arguments
            if lanes.on_a_device > 1:
                results = self._function(lanes)(*state, (table, frozen), rows, count)
            else:  # Under `vmap`, even one lane would make a convolution a slower, grouped one.
                own, rows = _first((state, rows))
                table = _first(table) if lanes.own_tables else table
                results = self._function()(*own, (table, frozen), rows, count)
                results = jax.tree.map(lambda array: array[None], results)

            def keep(new: jax.Array, old: jax.Array) -> jax.Array:
                return jax.lax.select(jax.lax.broadcast_in_dim(active, new.shape, (0,)), new, old)

            return results[0], *jax.tree.map(keep, results[1:], tuple(state[1:]))

        def for_arguments(by_lane: Any, whole: Any) -> tuple[Any, ...]:
            data = by_lane if lanes.own_tables else whole, whole
            return by_lane, by_lane, by_lane, data, by_lane, whole, by_lane

        shapes = jax.tree.map(
            lambda width, nest: _stacked(nest, width) if width else nest,
            for_arguments(lanes.on_a_device * placement.count, 0),
            (*shapes, jax.ShapeDtypeStruct((), np.bool_)),
        )
        if (divided := placement.divided) is None:
            return jax.jit(on_a_device).lower(*shapes)
        spread = jax.shard_map(
            on_a_device,
            mesh=placement.mesh,
            in_specs=for_arguments(divided.spec, PartitionSpec()),
            out_specs=divided.spec,
            check_vma=False,
        )
        inputs = for_arguments(divided, placement.replicated)
        return jax.jit(spread, in_shardings=inputs, out_shardings=divided).lower(*shapes)

    def _function(
        self, lanes: Lanes | None = None, split: Sharding | None = None
    ) -> Callable[..., Any]:
        """The program before compiling, for the lanes of one device or for split batches."""

        def run(constants: Any, weights: Any, metrics: Any, data: Any, rows: Any, n: Any) -> Any:
            table, frozen = data

            def step(number: Any, carry: Any) -> Any:
                def of_lane(table: Any, constants: Any, state: Any, rows: Any) -> Any:
                    weights, metrics = state
                    batch = self._batch(table, rows[number], split)
                    return self.computation(constants, Inputs(frozen, weights, metrics, batch))

                if lanes:  # Around the loop, `vmap` would go through the step several times.
                    of_lane = jax.vmap(of_lane, (0 if lanes.own_tables else None, 0, 0, 0))
                logs, *state = of_lane(table, constants, carry[1:], rows)
                if self.collects:
                    logs = jax.tree.map(lambda old, new: old.at[number].set(new), carry[0], logs)
                return logs, *state

            shapes = shapes_of(self.computation.results.logs)
            if lanes or self.collects:
                shapes = _stacked(shapes, lanes.on_a_device if lanes else self.stride)
            start = jax.tree.map(jnp.zeros_like, shapes), weights, metrics
            return step(0, start) if self.stride == 1 else jax.lax.fori_loop(0, n, step, start)

        return run

    def _batch(self, table: Any, line: jax.Array, split: Sharding | None) -> Any:
        """A padded step's line ends in -1 for each row that its batch lacks."""
        is_real, is_padded = line >= 0, self.computation.is_padded
        batch = self.layout.gather(table, jnp.where(is_real, line, line[0]) if is_padded else line)
        if split:  # The compiler masks what it pads.
            batch = jax.lax.with_sharding_constraint(batch, split)
        batch = (*batch, is_real.sum(dtype=np.int32)) if is_padded else batch
        # A table holds features of fewer bits in the type of all its floats.
        like = self.computation.inputs.batch
        return jax.tree.map(lambda array, variable: array.astype(variable.aval.dtype), batch, like)


def bytes_of(arrays: Any) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(arrays))


def settings() -> str:
    """JAX's options, such as the precision of matrix products, which shape traces and programs."""
    return repr(list(jax.config.values.values()))


def _stacked(shapes: Any, length: int) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((length, *a.shape), a.dtype), shapes)


def _first(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array[0], arrays)
