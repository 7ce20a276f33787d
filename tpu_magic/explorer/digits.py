"""How many significant digits each metric is written with, the same in every view."""

import bisect
import itertools
import math
from collections.abc import Iterable
from typing import Any

from tpu_magic.explorer.labels import as_number

FEWEST_DIGITS, _MOST_DIGITS = 4, 7  # Keras's float32 holds no more than 7.
_SAMPLES = 64


class MetricValues:
    """The distinct finite values that one metric has had."""

    def __init__(self) -> None:
        self.rising: list[float] = []

    def add(self, value: Any) -> None:
        number = as_number(value)
        place = bisect.bisect_left(self.rising, number)
        if math.isfinite(number) and self.rising[place : place + 1] != [number]:
            self.rising.insert(place, number)

    def digits(self) -> int:
        """Enough that no crowd reads as one value, and that nothing short of 1 reads as 1.

        Among many values, some two are always close. So it takes three to make a crowd.
        """
        sample = self.rising[:: 1 + len(self.rising) // _SAMPLES]
        below = bisect.bisect_left(self.rising, 1.0)
        nearly_one = [(value, 1.0) for value in self.rising[max(0, below - 3) : below]]
        return _digits_for([*zip(sample, sample[2:], strict=False), *nearly_one])


def digits_to_tell_apart(values: Iterable[Any]) -> int:
    """The fewest at which different scores read differently."""
    scores = sorted(set(filter(math.isfinite, map(as_number, values))))
    return _digits_for(itertools.combinations(scores, 2))


def _digits_for(pairs: Iterable[tuple[float, float]]) -> int:
    # Means of the same float32 numbers in another order differ, but only by rounding.
    apart = [pair for pair in pairs if not math.isclose(*pair, rel_tol=5e-7)]
    for digits in range(FEWEST_DIGITS, _MOST_DIGITS):
        if all(f"{low:.{digits}g}" != f"{high:.{digits}g}" for low, high in apart):
            return digits
    return _MOST_DIGITS
