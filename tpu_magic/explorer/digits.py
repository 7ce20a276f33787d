"""How many significant digits each metric is written with, the same in every view."""

import bisect
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tpu_magic.explorer.labels import as_number

FEWEST_DIGITS = 4
_FLOAT32_DIGITS, _FLOAT64_DIGITS = 7, 13  # Further digits of a mean are only rounding.
_SAMPLES = 64


class MetricValues:
    """The distinct finite values that one metric has had."""

    def __init__(self) -> None:
        self.rising: list[float] = []
        self._most_digits = _FLOAT32_DIGITS

    def add(self, value: Any, parts: Iterable[Any]) -> None:
        """`parts` are the scores that it is the mean of. Keras's own are float32."""
        if any(abs(x) < 1e38 and float(np.float32(x)) != x for x in map(as_number, parts)):
            self._most_digits = _FLOAT64_DIGITS
        number = as_number(value)
        place = bisect.bisect_left(self.rising, number)
        if math.isfinite(number) and self.rising[place : place + 1] != [number]:
            self.rising.insert(place, number)

    def digits(self, rivals: Iterable[Iterable[Any]]) -> int:
        """Enough that no group of `rivals` or crowd reads as one value, and only 1 reads as 1.

        Among many values, some two are always close. So it takes three to make a crowd.
        """
        sample = self.rising[:: 1 + len(self.rising) // _SAMPLES]
        below = bisect.bisect_left(self.rising, 1.0)
        nearly_one = [(value, 1.0) for value in self.rising[max(0, below - 3) : below]]
        pairs = [*zip(sample, sample[2:], strict=False), *nearly_one]
        return _digits_for(itertools.chain(pairs, *map(_pairs_of, rivals)), self._most_digits)


def digits_to_tell_apart(values: Iterable[Any]) -> int:
    """The fewest at which different scores read differently."""
    return _digits_for(_pairs_of(values), _FLOAT32_DIGITS)


def _pairs_of(values: Iterable[Any]) -> Iterable[tuple[float, float]]:
    return itertools.combinations(set(filter(math.isfinite, map(as_number, values))), 2)


def _digits_for(pairs: Iterable[tuple[float, float]], most: int) -> int:
    # Means of the same numbers in another order differ, but only by rounding.
    apart = [pair for pair in pairs if not math.isclose(*pair, rel_tol=5 / 10**most)]
    for digits in range(FEWEST_DIGITS, most):
        if all(f"{low:.{digits}g}" != f"{high:.{digits}g}" for low, high in apart):
            return digits
    return most
