"""The values that one parameter can take."""

import sys
from collections import Counter
from collections.abc import Hashable
from numbers import Integral, Real
from typing import Any

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search.limits import MOST_TRIALS
from tpu_magic.search.talos_adapter import expand_range

# Each listed value is digested and stored. A `range` is not listed, so it may be longer.
MOST_VALUES = 1_000_000


class Choices:
    """A list of values. One that is listed twice is tried twice, as in Talos."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self.size = len(values)
        self.keys = []
        seen: Counter[str] = Counter()
        for digest in map(digest_of, values):
            self.keys.append(f"{digest}+{seen[digest]}" if seen[digest] else digest)
            seen[digest] += 1
        self.positions = {key: position for position, key in enumerate(self.keys)}
        self.signature: Hashable = tuple(self.keys)

    def at(self, position: int) -> tuple[Any, str]:
        return self.values[position], self.keys[position]

    def locate(self, value: Any, key: str) -> int | None:
        return self.positions.get(key)

    def value_at(self, position: int) -> Any:
        return self.values[position]


class LongRange:
    """A `range` of more values than a scan can try, which is never listed."""

    def __init__(self, values: range) -> None:
        self._values = values
        self.size = (values[-1] - values[0]) // values.step + 1  # `len` ends at 2**63.
        self.signature: Hashable = values

    def at(self, position: int) -> tuple[Any, str]:
        return self._values[position], digest_of(self._values[position])

    def locate(self, value: Any, key: str) -> int | None:
        return self._values.index(value) if type(value) is int and value in self._values else None

    def value_at(self, position: int) -> Any:
        return self._values[position]


class Interval:
    """An Optuna distribution of numbers."""

    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution
        low, high, step = distribution.low, distribution.high, distribution.step
        self.size = round((high - low) / step) + 1 if step else None
        self.signature: Hashable = distribution

    def at(self, number: Any) -> tuple[Any, str]:
        return self.snap(number), digest_of(self.snap(number))

    def locate(self, value: Any, key: str) -> Any:
        return value if self.holds(value) else None

    def value_at(self, position: int) -> Any:
        return self.snap(self.distribution.low + position * self.distribution.step)

    def snap(self, value: Any) -> Any:
        """Steps of 0.1 should give 0.3, however it was computed."""
        is_stepped = self.distribution.step and isinstance(value, float)
        return float(f"{value:.12g}") if is_stepped else value

    def holds(self, value: Any) -> bool:
        low, high, step = self.distribution.low, self.distribution.high, self.distribution.step
        if type(value) is not type(low) or not low <= value <= high:
            return False
        return not step or self.value_at(round((value - low) / step)) == value


Dimension = Choices | LongRange | Interval


def dimension_of(name: Any, values: Any, as_grid: bool) -> Dimension:
    if not isinstance(name, str):
        raise TpuMagicError(f"The parameter name {name!r} is not text. Use strings as keys.")
    if _is_distribution(values):
        if hasattr(values, "choices"):
            return Choices(list(values.choices))
        interval = Interval(values)
        if not as_grid:
            return interval
        if interval.size is None or interval.size > MOST_TRIALS:
            raise TpuMagicError(
                f"The parameter {name!r} is a range that a grid cannot list. Pass `search='tpe'` "
                "or `search='random'` with a `round_limit`, or give it a list of values."
            )
        return Choices([interval.value_at(position) for position in range(interval.size)])
    if isinstance(values, range) and values[MOST_TRIALS:]:
        return LongRange(values)
    if isinstance(values, tuple):
        values = _expand(name, values)
    elif isinstance(values, range) or (isinstance(values, np.ndarray) and values.ndim == 1):
        _require_few_enough(name, len(values))
        values = np.asarray(values).tolist()
    if not isinstance(values, list):
        raise TpuMagicError(
            f"The parameter {name!r} is {values!r:.60}. Give it a list of values, even for one "
            "value, or a range (start, end, steps)."
        )
    if not values:
        raise TpuMagicError(f"The parameter {name!r} has no values. List at least one.")
    _require_few_enough(name, len(values))
    if any(map(_is_distribution, values)):
        raise TpuMagicError(f"The parameter {name!r} has a distribution in a list. Drop the [ ].")
    return Choices(values)


def _require_few_enough(name: str, count: float) -> None:
    if count > MOST_VALUES:
        raise TpuMagicError(
            f"The parameter {name!r} has {count:,} values, and the most is {MOST_VALUES:,}. List "
            "fewer, or pass a `range` or an Optuna distribution together with `round_limit`."
        )


def _is_distribution(value: Any) -> bool:
    distributions = sys.modules.get("optuna.distributions")
    return distributions is not None and isinstance(value, distributions.BaseDistribution)


def _expand(name: str, bounds: tuple[Any, ...]) -> list[Any]:
    meaning = (
        f"The parameter {name!r} is the tuple {bounds!r}, which Talos reads as (start, end, steps)"
    )
    cure = f"For exactly those values, write a list: {list(bounds)!r}."
    try:
        if not all(isinstance(number, Real) for number in bounds):
            raise ValueError("They must be numbers.")
        if len(bounds) == 3:
            _require_few_enough(name, bounds[2])
        values = expand_range(bounds)
    except ValueError as error:
        raise TpuMagicError(f"{meaning}. {error} {cure}") from None
    start, end, steps = bounds
    is_ordered = start < end < steps or start > end > steps
    # In (0.5, 5, 10), a whole number after fractions is plainly a count.
    is_alike = not isinstance(steps, Integral) or all(isinstance(n, Integral) for n in bounds)
    if (is_ordered and is_alike) or not float(steps).is_integer():
        notify(
            f"{meaning}: {counted(len(values), 'value')} from {values[0]} to {values[-1]}. {cure}"
        )
    return values
