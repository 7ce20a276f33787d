"""The parameter space, and how a trial is known again when the space has changed."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.scanning.identity.fingerprint import digest_of
from tpu_magic.scanning.options import MOST_TRIALS
from tpu_magic.scanning.talos_adapter import expand_range


@dataclass(frozen=True)
class Point:
    """One value for each parameter, and the digests by which they are known."""

    params: dict[str, Any]
    keys: dict[str, str]

    @property
    def key(self) -> tuple[tuple[str, str], ...]:
        return tuple(sorted(self.keys.items()))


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


class Interval:
    """An Optuna distribution of numbers."""

    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution
        low, high, step = distribution.low, distribution.high, distribution.step
        self.size = round((high - low) / step) + 1 if step else None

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


class Space:
    def __init__(self, params: Any, *, as_grid: bool) -> None:
        if not isinstance(params, Mapping) or not params:
            raise TpuMagicError(
                f"`params` is {params!r:.60}. Pass a dict from each parameter's name to a list of "
                "its values, such as {'batch_size': [32, 64]}."
            )
        self.given = dict(params)
        self.dimensions = {
            name: _dimension(name, values, as_grid) for name, values in params.items()
        }
        self.choices = {n: d for n, d in self.dimensions.items() if isinstance(d, Choices)}
        sizes = [dimension.size or 0 for dimension in self.dimensions.values()]
        self.size = math.prod(sizes) or None

    def point(self, coordinates: Mapping[str, Any]) -> Point:
        """From a position in each list and a number in each interval."""
        params, keys = {}, {}
        for name, dimension in self.dimensions.items():
            where = coordinates[name]
            if isinstance(dimension, Choices):
                params[name], keys[name] = dimension.values[where], dimension.keys[where]
            else:
                params[name] = dimension.snap(where)
                keys[name] = digest_of(params[name])
        return Point(params, keys)

    def coordinates(
        self, params: Mapping[str, Any], keys: Mapping[str, str]
    ) -> dict[str, Any] | None:
        """Where a stored trial lies in this space. None if it lies outside."""
        coordinates = {}
        for name, dimension in self.dimensions.items():
            if isinstance(dimension, Choices) and keys.get(name) in dimension.positions:
                coordinates[name] = dimension.positions[keys[name]]
            elif isinstance(dimension, Interval) and dimension.holds(params.get(name)):
                coordinates[name] = params[name]
            else:
                return None
        return coordinates

    def point_at(self, index: int) -> Point:
        """In Talos's order, where the last parameter changes fastest."""
        coordinates = {}
        for name, dimension in reversed(self.dimensions.items()):
            index, position = divmod(index, dimension.size or 1)
            is_listed = isinstance(dimension, Choices)
            coordinates[name] = position if is_listed else dimension.value_at(position)  # type: ignore[union-attr]
        return self.point(coordinates)

    def index_of(self, keys: Mapping[str, str]) -> int:
        """The reverse of `point_at`, for a grid."""
        index = 0
        for name, choices in self.choices.items():
            index = index * choices.size + choices.positions[keys[name]]
        return index


def _dimension(name: Any, values: Any, as_grid: bool) -> Choices | Interval:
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
    if isinstance(values, tuple):
        values = _expand(name, values)
    elif isinstance(values, range) or (isinstance(values, np.ndarray) and values.ndim == 1):
        values = np.asarray(values).tolist()
    if not isinstance(values, list):
        raise TpuMagicError(
            f"The parameter {name!r} is {values!r:.60}. Give it a list of values, even for one "
            "value, or a range (start, end, steps)."
        )
    if not values:
        raise TpuMagicError(f"The parameter {name!r} has no values. List at least one.")
    if any(map(_is_distribution, values)):
        raise TpuMagicError(f"The parameter {name!r} has a distribution in a list. Drop the [ ].")
    return Choices(values)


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
