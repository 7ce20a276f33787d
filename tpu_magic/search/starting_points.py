"""`start_with`: points to try first, completed where they are partial."""

import random
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.common.words import listed
from tpu_magic.search.dimensions import Dimension
from tpu_magic.search.limits import Limits
from tpu_magic.search.space import Branch, Point, Space
from tpu_magic.storage import TrialRecord
from tpu_magic.storage.values import StandIn

_DRAWS = 100  # Tries to fill in a point so that `boolean_limit` allows it.


def wishes_of(start_with: Any, space: Space) -> list[tuple[Branch, Point]]:
    """The values that the user gave for each point, and the branch that they belong to."""
    dicts = [start_with] if isinstance(start_with, Mapping) else start_with
    if not isinstance(dicts, list | tuple) or not all(isinstance(d, Mapping) and d for d in dicts):
        raise TpuMagicError(
            f"`start_with` is {start_with!r:.60}. Pass an earlier result, or a list of dicts, "
            f"such as [{{{next(iter(space.given))!r}: ...}}]."
        )
    wishes = []
    for given in dicts:
        branches = [branch for branch in space.branches if given.keys() <= branch.dimensions.keys()]
        if not branches:
            names = " or ".join(listed(list(map(repr, b.dimensions))) for b in space.branches)
            raise TpuMagicError(
                f"`start_with` has the point {dict(given)!r:.100}, and a trial's parameters are "
                f"{names}. Use those names."
            )
        options = [(branch, _wish(branch, given)) for branch in branches]
        wishes.append(max(options, key=lambda option: len(option[0].coordinates(option[1]))))
    return wishes


def wishes_from(best: Sequence[TrialRecord], space: Space) -> list[tuple[Branch, Point]]:
    """The same for the best trials of an earlier run, whose parameters may have been others."""
    wishes = []
    for trial in best:
        stored = Point(trial.params, trial.keys)
        branch = max(
            space.branches,
            key=lambda each: (len(each.coordinates(stored)), len(each.given.keys() & stored.keys)),
        )
        known = {n: v for n, v in trial.params.items() if not isinstance(v, StandIn)}
        known |= {n: branch.dimensions[n].at(at)[0] for n, at in branch.coordinates(stored).items()}
        if (wish := _wish(branch, known)).params:
            wishes.append((branch, wish))
    return wishes


def starting_points(
    wishes: Iterable[tuple[Branch, Point]], stored: Sequence[Point], limits: Limits, seed: int
) -> list[Point]:
    """A stored trial that has the given values stands for a partial point, so it runs only once."""
    points = {}
    for branch, wish in wishes:
        missing = {n: each for n, each in branch.dimensions.items() if n not in wish.keys}
        tried = (
            branch.coordinates(point)
            for point in stored
            if point.keys.keys() == branch.dimensions.keys()
            and wish.keys.items() <= point.keys.items()
        )
        earlier = next((each for each in tried if missing.keys() <= each.keys()), None)
        chance = random.Random(f"{seed} {wish.key}")
        for _ in range(_DRAWS):
            found = earlier or {name: each.draw(chance) for name, each in missing.items()}
            point = branch.point(found, wish)
            if earlier or not missing or limits.admits(point.params):
                break
        points[point.key] = point
    return list(points.values())


def _wish(branch: Branch, given: Mapping[str, Any]) -> Point:
    dimensions = branch.dimensions
    return Point.of({n: _as_listed(dimensions[n], v) for n, v in given.items() if n in dimensions})


def _as_listed(dimension: Dimension, value: Any) -> Any:
    """32.0, as a row of a frame gives it, is the listed 32, and 0.3 the computed 0.1 * 3."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    number = float(value)
    if dimension.listed:
        numbers = [v for v in dimension.listed if isinstance(v, Real) and not isinstance(v, bool)]
        return next((v for v in numbers if abs(float(v) - number) <= 1e-12 * abs(number)), value)
    is_whole = not isinstance(dimension.values, Interval) or dimension.values.is_whole
    return int(number) if is_whole and number.is_integer() else number
