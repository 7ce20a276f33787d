"""Each parameter of `params` as an axis: where a value lies on it, and how it can be changed."""

import ast
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tpu_magic.advice.extending import values_beyond
from tpu_magic.explorer.labels import is_quantity, plain
from tpu_magic.search.talos_adapter import expand_range
from tpu_magic.storage.values import StandIn, label

_LONGEST_LISTED_RANGE = 20
_DISTRIBUTION = re.compile(r"(Float|Int|Categorical)Distribution\(")


class Categories:
    """Values without an order."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)
        self._labels = {label(plain(value)) for value in values}

    def holds(self, value: Any) -> bool:
        return label(plain(value)) in self._labels

    def without(self, value: Any) -> list[Any]:
        others = [other for other in self.values if label(plain(other)) != label(plain(value))]
        return others or self.values


class Numbers:
    """Listed numbers. They lie evenly along the axis, whatever their own steps are."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = sorted(set(values))
        self.low, self.high = self.values[0], self.values[-1]
        self.size: float = len(self.values)

    def holds(self, value: Any) -> bool:
        return is_quantity(value) and self.low <= value <= self.high

    def positions(self, values: np.ndarray) -> np.ndarray:
        """From 0 at the lowest number to 1 at the highest."""
        return np.interp(values, self.values, np.linspace(0, 1, len(self.values)))

    def extended(self, side: int, keeping: float) -> list[Any] | None:
        """The half towards `side` (1 is up, -1 down) and values beyond it, if there can be any."""
        towards = self.values[::side]
        beyond = values_beyond(towards)
        kept = towards[(len(towards) - 1) // 2 :]
        return sorted({*kept, *beyond, keeping}) if beyond else None

    def cut(self, side: int, limit: float) -> list[Any]:
        """Without `limit` and all that lies past it."""
        return [value for value in self.values if side * value < side * limit]


class Interval:
    """A long `range`, or an Optuna distribution of numbers. `make` builds one like it."""

    def __init__(
        self, low: Any, high: Any, step: Any, log: bool, make: Callable[[Any, Any], Any]
    ) -> None:
        self.low, self.high, self._step, self._log, self._make = low, high, step, log, make
        self.size: float = round((high - low) / step) + 1 if step else math.inf

    def holds(self, value: Any) -> bool:
        return is_quantity(value) and self.low <= value <= self.high

    def positions(self, values: np.ndarray) -> np.ndarray:
        ends = np.array([self.low, self.high], float)
        values = values.clip(*ends)
        if self._log:
            values, ends = np.log(values), np.log(ends)
        return np.interp(values, ends, [0, 1])

    def extended(self, side: int, keeping: float) -> Any:
        marks = (np.geomspace if self._log else np.linspace)(self.low, self.high, 5).tolist()
        if isinstance(self.low, int):
            marks = [round(mark) for mark in marks]
        beyond = values_beyond(list(dict.fromkeys(marks))[::side])
        if not beyond:
            return None
        near = side * min(side * marks[2], side * keeping)
        return self._between(*sorted([float(f"{near:.2g}"), beyond[-1]]))

    def cut(self, side: int, limit: float) -> Any:
        inside = limit - side * (self._step or abs(limit) / 10)
        inside = inside if self._step else float(f"{inside:.2g}")
        return self._between(self.low, inside) if side > 0 else self._between(inside, self.high)

    def _between(self, low: Any, high: Any) -> Any:
        if self._step:  # Onto the old steps and inwards, so that stored trials still fit.
            first = math.ceil(round((low - self.low) / self._step, 9))
            last = math.floor(round((high - self.low) / self._step, 9))
            low, high = (round(self.low + n * self._step, 12) for n in (first, last))
        return self._make(min(low, high), high)


Axis = Categories | Numbers | Interval


def axes_of(params: Mapping[str, Any]) -> dict[str, Axis]:
    """The parameters whose values are known."""
    axes = {name: _axis_of(values) for name, values in params.items()}
    return {name: axis for name, axis in axes.items() if axis is not None}


def revived(given: Any) -> Any:
    """A run stores an Optuna distribution as its text. Make it again, where that can be done."""
    if isinstance(given, StandIn) and _DISTRIBUTION.match(given.label):
        with suppress(ImportError, SyntaxError, TypeError, ValueError):
            from optuna import distributions

            call = ast.parse(given.label, mode="eval").body
            if isinstance(call, ast.Call):
                arguments = {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}
                return getattr(distributions, given.label.partition("(")[0])(**arguments)
    return given


def _axis_of(given: Any) -> Axis | None:
    distributions = sys.modules.get("optuna.distributions")
    if distributions and isinstance(given, distributions.BaseDistribution):
        if not hasattr(given, "choices"):
            return _interval_of(given)
        given = list(given.choices)
    if isinstance(given, range) and given[_LONGEST_LISTED_RANGE:]:
        step = abs(given.step)
        low, high = sorted([given[0], given[-1]])
        return Interval(low, high, step, False, lambda low, high: range(low, high + 1, step))
    if isinstance(given, tuple):
        given = expand_range(given)
    if not isinstance(given, list | range | np.ndarray) or not len(given):
        return None
    values = [value.item() if isinstance(value, np.generic) else value for value in given]
    return Numbers(values) if all(map(is_quantity, values)) else Categories(values)


def _interval_of(distribution: Any) -> Interval:
    step, log = distribution.step, distribution.log

    def make(low: Any, high: Any) -> Any:
        return type(distribution)(low, high, step=step, log=log)

    return Interval(distribution.low, distribution.high, step, log, make)
