"""Taking a value out of a function that JAX is differentiating."""

from typing import Any


def without_gradient(value: Any) -> Any:
    """What `jax.grad` would give for `value` as an auxiliary result.

    Its tracers hold the plain value as `primal`. Without that name, JAX reports a leaked tracer.
    """
    while hasattr(value, "primal"):
        value = value.primal
    return value
