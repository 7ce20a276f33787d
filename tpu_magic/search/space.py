"""The parameter space, however it was written, and how a trial is known again in another one."""

import math
import random
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import counted
from tpu_magic.explorer.labels import is_quantity, plain
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search.limits import MOST_TRIALS
from tpu_magic.storage import Place, Purpose, Session
from tpu_magic.upstream.talos_internals import expand_range

# Each listed value is digested and stored. A `range` is not listed, so it may be longer.
MOST_VALUES = 1_000_000
_LONGEST_ROW = 20  # A longer `range` is thought of by its ends.
PointKey = tuple[tuple[str, str], ...]


class Dimension:
    """A list, a `range` or an `Interval`. A value that is listed twice is tried twice, as in Talos.

    A coordinate is a position in a list or a range, and in an interval the number itself.
    """

    def __init__(self, values: list[Any] | range | Interval) -> None:
        self.values = values

    @classmethod
    def of(cls, given: Any) -> "Dimension | None":
        """From a value of `params`, unchecked. None for what holds no values that are known."""
        values = without_optuna(given)
        if isinstance(values, tuple):
            values = expand_range(values)
        elif isinstance(values, np.ndarray) and values.ndim == 1:
            values = values.tolist()
        return cls(values) if isinstance(values, list | range | Interval) and values else None

    @cached_property
    def size(self) -> int | None:
        """None for a continuous interval."""
        values = self.values
        if isinstance(values, range):
            return (values[-1] - values[0]) // values.step + 1  # `len` ends at 2**63.
        return values.size if isinstance(values, Interval) else len(values)

    @cached_property
    def listed(self) -> list[Any] | None:
        """None for an interval, and for a range of more values than a scan can try."""
        values = self.values
        if isinstance(values, Interval) or (isinstance(values, range) and values[MOST_TRIALS:]):
            return None
        return list(values)

    @cached_property
    def numbers(self) -> list[Any] | Interval | None:
        """The distinct values from low to high. None unless all lie on a number line."""
        values = self.values
        if isinstance(values, Interval):
            return values
        if isinstance(values, range) and values[_LONGEST_ROW:]:
            low, high = sorted([values[0], values[-1]])
            return Interval(low, high, step=abs(values.step)) if is_quantity(high - low) else None
        return sorted(set(map(plain, values))) if all(map(is_quantity, values)) else None

    @cached_property
    def keys(self) -> list[str]:
        """The digest by which each listed value is known."""
        keys = []
        seen: Counter[str] = Counter()
        for digest in map(digest_of, self.listed or ()):
            keys.append(f"{digest}+{seen[digest]}" if seen[digest] else digest)
            seen[digest] += 1
        return keys

    @cached_property
    def signature(self) -> Hashable:
        """Equal for dimensions with the same values."""
        return self.values if not (self.keys or isinstance(self.values, list)) else tuple(self.keys)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {key: position for position, key in enumerate(self.keys)}

    def at(self, coordinate: Any) -> tuple[Any, str]:
        """The value there, and its key."""
        values = self.values
        value = values.snap(coordinate) if isinstance(values, Interval) else values[coordinate]
        return value, self.keys[coordinate] if self.keys else digest_of(value)

    def locate(self, value: Any, key: str) -> Any:
        """The coordinate of a stored trial's value. None if it lies outside."""
        values = self.values
        if self.keys:
            return self._positions.get(key)
        if isinstance(values, Interval):
            return value if value in values else None
        return values.index(value) if type(value) is int and value in values else None

    def coordinate(self, position: int) -> Any:
        """The coordinate of the value at that place among all `size` of them."""
        return self.values.at(position) if isinstance(self.values, Interval) else position

    def draw(self, chance: random.Random) -> Any:
        """A coordinate at random."""
        values = self.values
        if isinstance(values, Interval) and values.log:
            value = values.low * (values.high / values.low) ** chance.random()
            return round(value) if values.step else value
        if isinstance(values, Interval) and not values.step:
            return chance.uniform(values.low, values.high)
        return self.coordinate(chance.randrange(self.size or 1))


def checked_dimension(name: Any, given: Any, as_grid: bool) -> Dimension:
    if not isinstance(name, str):
        raise TpuMagicError(f"The parameter name {name!r} is not text. Use strings as keys.")
    values = _expand(name, given) if isinstance(given, tuple) else without_optuna(given)
    if isinstance(values, Interval) and as_grid:
        if values.size is None or values.size > MOST_TRIALS:
            raise TpuMagicError(
                f"The parameter {name!r} is a range that a grid cannot list. Pass `search='tpe'` "
                "or `search='random'` with a `round_limit`, or give it a list of values."
            )
        values = list(map(values.at, range(values.size)))
    if isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim == 1):
        _require_few_enough(name, len(values))
    elif not isinstance(values, range | Interval):
        raise TpuMagicError(
            f"The parameter {name!r} is {values!r:.60}. Give it a list of values, even for one "
            "value, or a range (start, end, steps)."
        )
    if (dimension := Dimension.of(values)) is None:
        raise TpuMagicError(f"The parameter {name!r} has no values. List at least one.")
    if isinstance(values, list) and any(map(is_distribution, values)):
        raise TpuMagicError(f"The parameter {name!r} has a distribution in a list. Drop the [ ].")
    dimension.keys  # noqa: B018 (Digested now, before any trial can change a value.)
    return dimension


def is_distribution(value: Any) -> bool:
    distributions = sys.modules.get("optuna.distributions")
    return distributions is not None and isinstance(value, distributions.BaseDistribution)


def without_optuna(given: Any) -> Any:
    """An Optuna distribution as a list or an `Interval`, and anything else as it is."""
    if not is_distribution(given):
        return given
    if hasattr(given, "choices"):
        return list(given.choices)
    return Interval(given.low, given.high, given.log, given.step)


def as_distribution(values: list[Any] | Interval) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(values, list):
        return CategoricalDistribution(values)
    kind: Any = IntDistribution if values.is_whole else FloatDistribution
    return kind(**vars(values))


def _require_few_enough(name: str, count: float) -> None:
    if count > MOST_VALUES:
        raise TpuMagicError(
            f"The parameter {name!r} has {count:,} values, and the most is {MOST_VALUES:,}. List "
            "fewer, or pass a `range` or an Optuna distribution together with `round_limit`."
        )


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
        raise TpuMagicError(
            f"{meaning}: {counted(len(values), 'value')} from {values[0]} to {values[-1]}. But it "
            f"looks like three values. {cure} For the range, pass a `range` or `np.linspace`."
        )
    return values


@dataclass(frozen=True)
class Point:
    """One value for each parameter, and the digests by which they are known."""

    params: dict[str, Any]
    keys: dict[str, str]

    @classmethod
    def of(cls, params: dict[str, Any]) -> "Point":
        return cls(params, {name: digest_of(value) for name, value in params.items()})

    @property
    def key(self) -> PointKey:
        return tuple(sorted(self.keys.items()))

    def seed(self, run_seed: int, purpose: Purpose, place: Place) -> int:
        """An evaluation's. It is not from its turn, so order and interruptions change no score."""
        parts: tuple[Any, ...] = (self.key,) if place == (0, 0) else (self.key, place)
        if purpose == "confirmation":
            parts = ("confirm", place)  # The same for all finalists, as their scores are paired.
        return int(digest_of((run_seed, *parts))[:8], 16) >> 1


class Branch:
    """One dict of `params`: every combination of its values."""

    def __init__(self, params: Mapping[str, Any], as_grid: bool) -> None:
        self.given = dict(params)
        self.dimensions = {name: checked_dimension(name, v, as_grid) for name, v in params.items()}
        self.size = math.prod(each.size or 0 for each in self.dimensions.values()) or None

    def point(self, coordinates: Mapping[str, Any], given: Point | None = None) -> Point:
        """The point at a position in each list and a number in each interval, or as `given`."""
        params, keys = {}, {}
        for name, dimension in self.dimensions.items():
            if given and name in given.keys:
                params[name], keys[name] = given.params[name], given.keys[name]
            else:
                params[name], keys[name] = dimension.at(coordinates[name])
        return Point(params, keys)

    def coordinates(self, point: Point) -> dict[str, Any]:
        """The coordinates of the point's values that lie in this branch."""
        found = {
            name: dimension.locate(point.params.get(name), point.keys[name])
            for name, dimension in self.dimensions.items()
            if name in point.keys
        }
        return {name: where for name, where in found.items() if where is not None}


class Space:
    def __init__(self, params: Any, *, as_grid: bool) -> None:
        self.is_list = isinstance(params, list | tuple)
        dicts = params if self.is_list else [params]
        if not dicts or not all(isinstance(each, Mapping) and each for each in dicts):
            raise TpuMagicError(
                f"`params` is {params!r:.60}. Pass a dict from each parameter's name to a list of "
                "its values, such as {'batch_size': [32, 64]}, or a list of such dicts."
            )
        self.branches = [Branch(each, as_grid) for each in dicts]
        sizes = [branch.size or 0 for branch in self.branches]
        self.size = sum(sizes) if all(sizes) else None

    @property
    def given(self) -> dict[str, Any]:
        """Each name with its values as they were written, or with those of all its branches."""
        if len(self.branches) == 1:
            return self.branches[0].given
        listed = self.listed_values()
        written = {name: v for branch in self.branches for name, v in branch.given.items()}
        return {name: listed.get(name, values) for name, values in written.items()}

    def listed_values(self) -> dict[str, list[Any]]:
        """The values of each parameter that has a list of them."""
        by_key: dict[str, dict[str, Any]] = {}
        for branch in self.branches:
            for name, each in branch.dimensions.items():
                if each.listed:
                    by_key.setdefault(name, {}).update(zip(each.keys, each.listed, strict=True))
        return {name: list(values.values()) for name, values in by_key.items()}

    def distributions(self) -> list[dict[str, Any]]:
        """For the session: each branch's Optuna distributions, as plain lists and dicts."""
        stored: list[dict[str, Any]] = [{} for _ in self.branches]
        for own, branch in zip(stored, self.branches, strict=True):
            for name, given in branch.given.items():
                if isinstance(values := without_optuna(given), Interval):
                    own[name] = vars(values)
                elif is_distribution(given):
                    own[name] = values
        return stored

    def names_with_numbers(self) -> list[str]:
        listed = self.listed_values()
        return [n for n in self.given if any(isinstance(v, Real) for v in listed.get(n, [0]))]

    def varies(self, name: str) -> bool:
        dimensions = [branch.dimensions.get(name) for branch in self.branches]
        signatures = {each and each.signature for each in dimensions}
        return len(signatures) > 1 or any(each and each.size != 1 for each in dimensions)

    def locate(self, point: Point) -> Branch | None:
        """The first branch in which a stored trial lies. None if it lies outside."""
        for branch in self.branches:
            if len(branch.coordinates(point)) == len(point.keys) == len(branch.dimensions):
                return branch
        return None

    def current(self, point: Point) -> Point | None:
        """A stored trial's point with this space's own values. None if it lies outside."""
        branch = self.locate(point)
        return branch.point(branch.coordinates(point)) if branch else None

    def point_at(self, index: int) -> Point:
        """The point at that index in Talos's order, where the last parameter changes fastest."""
        for branch in self.branches:
            if index < (branch.size or 0):
                break
            index -= branch.size or 0
        coordinates = {}
        for name, dimension in reversed(branch.dimensions.items()):
            index, position = divmod(index, dimension.size or 1)
            coordinates[name] = dimension.coordinate(position)
        return branch.point(coordinates)

    def indices_of(self, points: Iterable[Point]) -> list[int]:
        """For `point_at`, the distinct indices of the points that lie on the grid."""
        indices = []
        for point in points:
            if branch := self.locate(point):
                index = 0
                for name, position in branch.coordinates(point).items():
                    index = index * (branch.dimensions[name].size or 1) + position
                earlier = self.branches[: self.branches.index(branch)]
                indices.append(index + sum(each.size or 0 for each in earlier))
        return list(dict.fromkeys(indices))


class GrowingSpace(Space):
    """A space whose names appear as its trials run, and of which each trial has only some."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.is_list, self.branches = False, []
        self.grow(params)

    def grow(self, params: Mapping[str, Any]) -> None:
        if not self.branches or params != self.given:
            self.branches = [Branch(params, as_grid=False)]
            self.size = self.branches[0].size

    def current(self, point: Point) -> Point:
        return point


def branches_of(session: Session) -> list[dict[str, Any]]:
    """Each dict of a session's `params`, with lists and `Interval`s for Optuna's distributions."""
    branches = session.branches or [session.params]
    return [
        branch | {name: Interval(**v) if isinstance(v, dict) else v for name, v in own.items()}
        for branch, own in zip(branches, session.distributions, strict=True)
    ]
