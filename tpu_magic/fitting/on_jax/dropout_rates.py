"""The step for other dropout rates, without a trace.

A rate enters a step only as the constant `1 - rate`. Two traces show at which places, and that
nothing else depends on it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tpu_magic.fitting.on_jax.tracing import Step

Rates = tuple[float, ...]

# Closer rates could give one constant in bfloat16, and so hide that it depends on them.
_CLEARLY_APART = 0.02


def step_for(rates: Rates, traced: Sequence[tuple[Rates, Step]]) -> Step | None:
    """From the last two steps of models that differ only in their rates. None if in doubt."""
    if len(traced) < 2:
        return None
    (first_rates, first), (second_rates, second) = traced[-2:]
    (captured, literals), (other_captured, other_literals) = first.constants, second.constants
    if first.computation.key != second.computation.key:
        return None
    if not all(map(np.array_equal, captured, other_captured)):
        return None
    for rate, one, other in zip(rates, first_rates, second_rates, strict=True):
        if abs(one - other) < _CLEARLY_APART and not rate == one == other:
            return None
    kept, other_kept, wanted = (
        (1 - np.array(each)).astype(literals.dtype) for each in (first_rates, second_rates, rates)
    )
    result = literals.copy()
    for place in np.flatnonzero(literals != other_literals):
        (layers,) = np.nonzero((kept == literals[place]) & (other_kept == other_literals[place]))
        if len(layers) != 1:
            return None
        result[place] = wanted[layers[0]]
    return replace(first, constants=(captured, result))
