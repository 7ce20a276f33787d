"""The numbers between two ends, which a sampler draws from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Interval:
    """Both ends belong to it. Its numbers are whole if `low` is an int."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    @property
    def size(self) -> int | None:
        """How many numbers it holds. None without a step."""
        return round((self.high - self.low) / self.step) + 1 if self.step else None

    def at(self, position: int) -> Any:
        """Needs a step."""
        assert self.step
        return self.snap(self.low + position * self.step)

    def __contains__(self, value: Any) -> bool:
        if type(value) is not type(self.low) or not self.low <= value <= self.high:
            return False
        if self.is_whole:  # Floats would lose the steps of a very long one.
            return not (value - self.low) % (self.step or 1)
        return not self.step or self.at(round((value - self.low) / self.step)) == value

    def snap(self, value: Any) -> Any:
        """Steps of 0.1 should give 0.3, however it was computed."""
        return float(f"{value:.12g}") if self.step and isinstance(value, float) else value
