"""Where a trial's value lies among a parameter's values, and how those change for the next scan."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from fractions import Fraction
from itertools import takewhile
from typing import Any

import numpy as np

from tpu_magic.common.interval import Interval
from tpu_magic.explorer.labels import is_quantity, plain
from tpu_magic.search.space import Dimension
from tpu_magic.storage import TrialRecord
from tpu_magic.storage.values import label

_FURTHEST = 10  # A second new value must lie within this factor of the old end.
_MOST_GROWTH = 4  # Of the number of steps in an interval, to take in one more value.


def dimensions_of(params: Mapping[str, Any]) -> dict[str, Dimension]:
    """The parameters whose values are known. A run stores some only by name."""
    found = {name: Dimension.of(values) for name, values in params.items()}
    return {n: d for n, d in found.items() if d and (isinstance(d.values, list) or d.numbers)}


def category_of(trial: TrialRecord, name: str) -> str:
    """The value's digest. A value that is listed twice has a suffix the second time."""
    return trial.keys[name].partition("+")[0]


def count(dimension: Dimension) -> float:
    """How many distinct numbers it has."""
    line = dimension.numbers
    return (line.size or math.inf) if isinstance(line, Interval) else len(line or ())


def positions(dimension: Dimension, values: Sequence[Any]) -> np.ndarray:
    """From 0 at the lowest number to 1 at the highest. Listed numbers lie evenly apart."""
    line = dimension.numbers
    knots = np.array([line.low, line.high] if isinstance(line, Interval) else line, float)
    numbers = np.array(values, float).clip(knots[0], knots[-1])
    if isinstance(line, Interval) and line.log:
        numbers, knots = np.log(numbers), np.log(knots)
    return np.interp(numbers, knots, np.linspace(0, 1, len(knots)))


def holds(dimension: Dimension, trial: TrialRecord, name: str) -> bool:
    line, value = dimension.numbers, plain(trial.params[name])
    if line is None:
        return bool(_places(dimension, trial, name))
    return is_quantity(value) and value in line


def holding(dimension: Dimension, trial: TrialRecord, name: str) -> Dimension:
    """Add the trial's value. An interval that cannot grow to it becomes a list."""
    if holds(dimension, trial, name):
        return dimension
    line, value = dimension.numbers, plain(trial.params[name])
    if isinstance(line, Interval) and is_quantity(value) and (value > 0 or not line.log):
        wider = _between(dimension, line, min(line.low, value), max(line.high, value))
        if holds(wider, trial, name) and count(wider) <= _MOST_GROWTH * count(dimension):
            return wider
    values = [*(marks(dimension) or dimension.listed or ()), value]
    return Dimension(sorted(values) if line and is_quantity(value) else values)


def fixed(dimension: Dimension, trial: TrialRecord, name: str) -> Dimension:
    """A dimension of the trial's value alone."""
    places = [] if dimension.numbers else _places(dimension, trial, name)
    return Dimension([(dimension.listed or [])[places[0]] if places else trial.params[name]])


def without(dimension: Dimension, trials: Sequence[TrialRecord], name: str) -> Dimension:
    """A list that has lost these trials' values."""
    gone = {place for trial in trials for place in _places(dimension, trial, name)}
    return Dimension([v for place, v in enumerate(dimension.listed or ()) if place not in gone])


def cut(dimension: Dimension, side: int, limit: Any, nearest: Any) -> Dimension:
    """Drop `limit` and all past it (1 is up, -1 down). `nearest` is the last number to keep."""
    line = dimension.numbers
    if not isinstance(line, Interval):
        return Dimension([number for number in line or () if side * number < side * limit])
    end = (Fraction(nearest) + Fraction(limit)) / 2
    end = end if line.step else roundest(float(end), nearest)
    low, high = (line.low, min(line.high, end)) if side > 0 else (max(line.low, end), line.high)
    return _between(dimension, line, low, high)


def extended(
    dimension: Dimension, side: int, keeping: Any, allows: Callable[[Any], bool]
) -> Dimension | None:
    """The half towards `side` and numbers beyond it, if there can be any that it `allows`."""
    line = dimension.numbers
    row = marks(dimension)[::side]
    if not (beyond := list(takewhile(allows, values_beyond(row)))):
        return None
    kept = row[(len(row) - 1) // 2 :]
    if not isinstance(line, Interval):
        return Dimension(sorted({*kept, *beyond, keeping}))
    near = side * min(side * kept[0], side * keeping)
    wider = _between(dimension, line, *sorted([roundest(near, row[0]), beyond[-1]]))
    return wider if side * marks(wider)[::side][-1] > side * row[-1] else None


def roundest(number: Any, bound: Any) -> Any:
    """`number` with few digits, moved towards `bound` and never onto it."""
    rounding = ROUND_CEILING if bound > number else ROUND_FLOOR
    for digits in range(2, 16):
        short = type(number)(Context(digits, rounding).create_decimal(repr(number)))
        if min(number, bound) < short < max(number, bound) or short == number:
            return short
    return number


def _places(dimension: Dimension, trial: TrialRecord, name: str) -> list[int]:
    """Where a list has the trial's value. A stored object is known only by its label."""
    digest, text = category_of(trial, name), label(plain(trial.params[name]))
    same = [place for place, key in enumerate(dimension.keys) if key.startswith(digest)]
    return same or [n for n, v in enumerate(dimension.listed or ()) if label(plain(v)) == text]


def _between(dimension: Dimension, line: Interval, low: Any, high: Any) -> Dimension:
    """Like `dimension`, with other ends. Steps stay where they were, so that stored trials fit."""
    if line.step:
        # Floats would lose the steps of a very long range, and -0.3 + 3 * 0.1 would not be 0.
        start, step = Fraction(str(line.low)), Fraction(str(line.step))
        low = start + step * math.ceil(round((Fraction(low) - start) / step, 9))
        high = start + step * math.floor(round((Fraction(high) - start) / step, 9))
    low, high = (int(end) if line.is_whole else float(end) for end in (low, high))
    if low > high:
        return Dimension([])
    if isinstance(dimension.values, range):
        return Dimension(range(low, high + 1, abs(dimension.values.step)))
    return Dimension(replace(line, low=low, high=high))


def marks(dimension: Dimension) -> list[Any]:
    """The numbers of a list. Of an interval, the ends and three that divide it evenly."""
    if not isinstance(line := dimension.numbers, Interval):
        return line or []
    inner = (np.geomspace if line.log else np.linspace)(float(line.low), float(line.high), 5)[1:-1]
    rounded = [round(mark) if line.is_whole else float(f"{mark:.12g}") for mark in inner.tolist()]
    return sorted({line.low, *(mark for mark in rounded if line.low < mark < line.high), line.high})


def values_beyond(row: Sequence[Any]) -> list[Any]:
    """Up to two values that continue a rising or falling row.

    Whole numbers stay whole, signs stay as they are, and fractions of 1 stay below 1. So a row
    that ends at 0, at a count of 1 or at a fraction of 1.0 cannot go on.
    """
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
    # By the ratio before the last one, so that 1, 3, 10 goes on with 30, 100.
    value = last * row[-2] / row[-3] if _is_geometric(row) else 2 * last - row[-2]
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
