"""`start_with`: points to try first, completed where they are partial."""

import random
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.common.words import listed
from tpu_magic.identity.fingerprint import digest_of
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
        wishes.append(_in_nearest(branches, given))
    return wishes


def wishes_from(best: Sequence[TrialRecord], space: Space) -> list[tuple[Branch, Point]]:
    """The same for the best trials of an earlier run, whose parameters may have been others."""
    wishes = []
    for trial in best:
        options = []
        for branch in space.branches:
            inside = branch.coordinates(Point(trial.params, trial.keys))
            given = {
                name: branch.dimensions[name].at(inside[name])[0] if name in inside else value
                for name, value in trial.params.items()
                if name in inside or (name in branch.dimensions and not isinstance(value, StandIn))
            }
            options.append((len(inside), len(given), branch, given))
        *_, branch, given = max(options, key=lambda option: option[:2])
        if given:
            wishes.append(_in_nearest([branch], given))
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
            point = _completed(branch, wish, found)
            if earlier or not missing or not limits.allows or limits.allows(dict(point.params)):
                break
        points[point.key] = point
    return list(points.values())


def _in_nearest(branches: Sequence[Branch], given: Mapping[str, Any]) -> tuple[Branch, Point]:
    def in_branch(branch: Branch) -> tuple[Branch, Point]:
        params = {name: _as_listed(branch.dimensions[name], v) for name, v in given.items()}
        return branch, Point(params, {name: digest_of(value) for name, value in params.items()})

    return max(map(in_branch, branches), key=lambda wish: len(wish[0].coordinates(wish[1])))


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


def _completed(branch: Branch, wish: Point, coordinates: Mapping[str, Any]) -> Point:
    params, keys = {}, {}
    for name, dimension in branch.dimensions.items():
        if name in wish.keys:
            params[name], keys[name] = wish.params[name], wish.keys[name]
        else:
            params[name], keys[name] = dimension.at(coordinates[name])
    return Point(params, keys)
