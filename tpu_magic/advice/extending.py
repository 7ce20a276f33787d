"""How a row of numbers goes on, without leaving the values that are likely to be valid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_FURTHEST = 10  # A second new value must lie within this factor of the old end.


def values_beyond(row: Sequence[Any]) -> list[Any]:
    """Up to two values that continue a rising or falling row.

    Whole numbers stay whole, signs stay as they are, and fractions of 1 stay below 1. So a row
    that ends at 0, at a count of 1 or at a fraction of 1.0 cannot go on.
    """
    if len(row) < 2:
        return []
    longer = list(row)
    for _ in range(2):
        value = _next(longer)
        if value is None or (value - longer[-1]) * (row[-1] - row[0]) <= 0:
            break
        is_far = row[-1] and not 1 / _FURTHEST <= round(value / row[-1], 9) <= _FURTHEST
        if is_far and len(longer) > len(row):
            break
        longer.append(value)
    return longer[len(row) :]


def _next(row: Sequence[Any]) -> Any:
    last = row[-1]
    if last == 0:
        return None
    if _is_geometric(row):
        # The ratio before the last one, so that 1, 3, 10 goes on with 30, 100.
        earlier, later = row[-3:-1] if len(row) > 2 else row
        value = last * later / earlier
    else:
        value = 2 * last - row[-2]
    if not math.isfinite(value):
        return None
    if round(value / last, 9) <= 0:
        value = last / 2
    if all(isinstance(number, int) for number in row):
        return round(value) or None
    if all(0 <= number <= 1 for number in row) and round(value, 9) >= 1:
        value = (1 + last) / 2
    return float(f"{value:.6g}" if 0.9 < value < 1 else f"{value:.3g}")


def _is_geometric(row: Sequence[Any]) -> bool:
    numbers = np.array([number for number in row if number], float)  # 0 often means "off".
    if len(numbers) < 3 or min(row[-3:]) <= 0 or numbers.min() < 0:
        return False
    steps, ratios = np.diff(numbers / numbers.max()), np.diff(np.log(numbers))
    return bool(ratios.std() / abs(ratios.mean()) < steps.std() / abs(steps.mean()))
