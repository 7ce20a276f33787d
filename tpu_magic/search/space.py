"""The parameter space, and how a trial is known again when the space has changed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search.dimensions import checked_dimension, is_distribution, without_optuna
from tpu_magic.storage import Place, Purpose, Session

PointKey = tuple[tuple[str, str], ...]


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
