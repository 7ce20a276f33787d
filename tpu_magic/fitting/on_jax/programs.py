"""A step as a program that runs it over many batches. Programs are pure functions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from tpu_magic.common.process import cache
from tpu_magic.fitting.on_jax.on_cpu import compiler_options
from tpu_magic.fitting.on_jax.resident import Layout
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Computation, Key

# Keeping the old state beside the new one makes an interrupt harmless, and is worth that much.
_DONATE_ABOVE_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Program:
    """`(constants, weights, metrics, data, rows, count) -> (logs, weights, metrics)`.

    It runs a traced step on the first `count` lines of row numbers in `rows`, which has `stride`
    lines. `data` is what it only reads, and lanes share: the table, and the frozen weights.

    Predictions and a frozen base's features read each row once, and have no `layout`. Their batches
    stand in for the table, `rows` is None, and the logs are the outputs of all steps. Batches and
    outputs are stacked if `stride` is above 1.

    A program holds only shapes, so it can be lowered for devices that are not at hand:

        program = Program(step.computation, shapes_of_constants, layout, stride=40, steps=800)
        run = compiler().compiled(program, placement)
    """

    computation: Computation  # Of `(constants, frozen, weights, metrics, batch)`.
    constants: Any  # Their shapes.
    layout: Layout | None
    stride: int
    steps: float  # How often one call of `fit` expects to run the step.

    @property
    def state(self) -> tuple[Any, Any, Any]:
        """The shapes of the constants, weights and metrics, which each lane has for itself."""
        return self.constants, *self.computation.arguments[1:3]

    @property
    def batch(self) -> Any:
        return self.computation.arguments[-1]

    @property
    def batch_size(self) -> int:
        return jax.tree.leaves(self.batch)[0].shape[0]

    @property
    def is_padded(self) -> bool:
        """Whether a line may end in -1 for each row that its batch lacks. See padding.py."""
        return not jax.tree.leaves(self.batch)[-1].shape

    @cached_property
    def key(self) -> Key:
        # The computation's key covers the shapes of the state and the batch.
        key = Key(self.computation.key, self.layout, self.stride, settings())
        return cache("JAX program keys").setdefault(key, key)  # Equal keys compare by identity.

    @cached_property
    def weight_bytes(self) -> int:
        """Of all weights but the frozen ones, the optimizer's state and any captured arrays."""
        return bytes_of(self.state)

    @property
    def donates(self) -> bool:
        """Whether it deletes the weights that it is given, when it runs for one evaluation."""
        trainable = self.computation.arguments[1][0]
        return bool(trainable) and self.weight_bytes > _DONATE_ABOVE_BYTES

    def inputs(self) -> tuple[Any, Any, Any]:
        """The shapes of `data`, `rows` and `count`."""
        count, frozen = jax.ShapeDtypeStruct((), np.int32), self.computation.arguments[0]
        if self.layout is None:
            return (self._stacked(self.batch), frozen), None, count
        rows = jax.ShapeDtypeStruct((self.stride, self.batch_size), np.int32)
        return (self.layout.stored(), frozen), rows, count

    def function(
        self,
        spread: Callable[[Any], Any] = lambda batch: batch,
        lanes: int = 0,
        own_tables: bool = False,
    ) -> Callable[..., Any]:
        """The program before compiling. `spread` places each batch on the devices.

        With `lanes`, all but `data` and `count` have a first axis of that length. With
        `own_tables`, so has the table.
        """
        computation, leading = self.computation, (lanes,) if lanes else ()

        def run(constants: Any, weights: Any, metrics: Any, data: Any, rows: Any, n: Any) -> Any:
            table, frozen = data

            def step(number: Any, carry: Any) -> Any:
                def of_lane(table: Any, constants: Any, state: Any, rows: Any) -> Any:
                    batch = self._read(table, rows, number)
                    # A table holds features of fewer bits in the type of all its floats.
                    batch = jax.tree.map(lambda a, like: a.astype(like.dtype), batch, self.batch)
                    batch = jax.tree.map(lambda a: spread(a) if a.ndim else a, batch)
                    return computation(constants, frozen, *state, batch)

                # Around the loop, `vmap` would go through the step several times.
                of_all = jax.vmap(of_lane, (0 if own_tables else None, 0, 0, 0))
                logs, *state = (of_all if lanes else of_lane)(table, constants, carry[1:], rows)
                if self._stacks:
                    logs = jax.tree.map(lambda old, new: old.at[number].set(new), carry[0], logs)
                return logs, *state

            if self.stride == 1:
                return step(0, (None, weights, metrics))
            shapes = self._stacked(computation.outputs[0])
            logs = jax.tree.map(lambda log: jnp.zeros(leading + log.shape, log.dtype), shapes)
            return jax.lax.fori_loop(0, n, step, (logs, weights, metrics))

        return run

    def lower(self, placement: Placement) -> jax.stages.Lowered:
        """For one evaluation, with each batch split among the devices."""
        options: dict[str, Any] = {}
        if self.donates:
            options["donate_argnums"] = 1
        if everywhere := placement.replicated:
            table: Any = everywhere if self.layout else placement.of_batch(self.batch_size)
            if self._stacks:
                table = table.update(spec=PartitionSpec(None, *table.spec))
            options |= {
                "in_shardings": (*[everywhere] * 3, (table, everywhere), everywhere, everywhere),
                "out_shardings": (everywhere if self.layout else None, everywhere, everywhere),
            }
        function = self.function(placement.split)
        return jax.jit(function, **options).lower(*self.state, *self.inputs())

    def options(self, device: Any, lanes: int = 1) -> dict[str, Any]:
        # They are weighed for a program that many calls of `fit` use, and few groups use lanes.
        return compiler_options(self.computation, self.steps * max(lanes / 4, 1), device)

    @property
    def _stacks(self) -> bool:
        return self.layout is None and self.stride > 1

    def _stacked(self, shapes: Any) -> Any:
        leading = (self.stride,) if self._stacks else ()
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(leading + a.shape, a.dtype), shapes)

    def _read(self, table: Any, rows: Any, number: Any) -> Any:
        if self.layout is None:
            return jax.tree.map(lambda array: array[number], table) if self._stacks else table
        line = rows[number]
        if not self.is_padded:
            return self.layout.gather(table, line)
        is_real = line >= 0
        batch = self.layout.gather(table, jnp.where(is_real, line, line[0]))
        return *batch, is_real.sum(dtype=np.int32)


def bytes_of(arrays: Any) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(arrays))


def settings() -> str:
    """JAX's options, such as the precision of matrix products, which shape traces and programs."""
    return repr(list(jax.config.values.values()))
