"""Compiling a step into a program that runs it over many batches. Programs are pure functions."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from tpu_magic.fitting.caches import cache
from tpu_magic.fitting.on_jax.compiler_options import compiler_options
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Computation, Key

# Keeping the old state beside the new one makes an interrupt harmless, and is worth that much.
_DONATE_ABOVE_BYTES = 64 << 20

# XLA releases the GIL, so training and validation compile side by side.
_compiler = ThreadPoolExecutor(2, thread_name_prefix="tpu_magic-compile")


def program(
    computation: Computation, placement: Placement, arguments: tuple[Any, ...], steps: float
) -> Future[Callable[..., Any]]:
    """The compiled `(constants, weights, metrics, data, rows, count) -> (logs, weights, metrics)`.

    It runs the step on the first `count` lines of row numbers in `rows`. Where `rows` is None,
    `data` is the batch. `steps` is how often the caller expects to run the step in all.
    """
    shapes, structure = jax.tree.flatten(arguments)
    options = compiler_options(computation.elements, steps, placement.device)
    key = Key(
        computation.key,
        structure,
        tuple((array.shape, array.dtype) for array in shapes),
        placement.mesh,
        settings(),
        tuple(options.items()),
    )
    programs = cache("JAX programs")
    known = programs.get(key)
    if known is None or (known.done() and known.exception()):
        lowered = _lower(computation, placement, arguments)
        known = programs[key] = _compiler.submit(lowered.compile, options)
    return known


def settings() -> str:
    """JAX's options, such as the precision of matrix products, which shape traces and programs."""
    return repr(list(jax.config.values.values()))


def _lower(computation: Computation, placement: Placement, arguments: tuple[Any, ...]) -> Any:
    def run(constants: Any, weights: Any, metrics: Any, data: Any, rows: Any, count: Any) -> Any:
        def step(number: Any, carry: Any) -> Any:
            batch = data if rows is None else _gather(data, rows[number], placement)
            return computation(constants, *carry[1:], batch)

        if rows is None or len(rows) == 1:
            return step(0, (None, weights, metrics))
        logs = jax.tree.map(lambda log: jnp.zeros(log.shape, log.dtype), computation.outputs[0])
        return jax.lax.fori_loop(0, count, step, (logs, weights, metrics))

    _, weights, _, data, rows, _ = arguments
    size = sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(weights))
    options: dict[str, Any] = {"donate_argnums": 1} if size > _DONATE_ABOVE_BYTES else {}
    if everywhere := placement.replicated:
        batch = placement.of_batch(jax.tree.leaves(data)[0].shape[0])
        inputs = (*[everywhere] * 3, batch if rows is None else everywhere, everywhere, everywhere)
        options |= {"in_shardings": inputs, "out_shardings": everywhere}
    return jax.jit(run, **options).lower(*arguments)


def _gather(data: Any, rows: Any, placement: Placement) -> Any:
    sharding = placement.of_batch(len(rows))

    def take(array: Any) -> Any:
        batch = array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jax.lax.with_sharding_constraint(batch, sharding) if sharding else batch

    return jax.tree.map(take, data)
