"""How often the live view may take time from the scan."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Timer = Callable[[], float]


class Throttle:
    """A steady rate of updates, with a reserve for milestones.

    Updates must come from the cell's own thread, so one that is skipped waits for the next
    event, which may be a long compilation away. The reserve lets "trial 3 finished" and
    "trial 4 started" through even when they come right after an epoch.
    """

    def __init__(self, interval: float, reserve: int = 3, clock: Timer = time.monotonic) -> None:
        self._interval, self._reserve, self._clock = interval, reserve, clock
        self._rested_at = clock()

    def allows(self, *, milestone: bool) -> bool:
        now = self._clock()
        if self._rested_at - now > (self._reserve * self._interval if milestone else 0):
            return False
        self._rested_at = max(now, self._rested_at) + self._interval
        return True


class Budget:
    """Holds a costly job to a share of the time that has passed."""

    def __init__(self, share: float, first_cost: float, clock: Timer = time.monotonic) -> None:
        self._share, self._cost, self._clock = share, first_cost, clock
        self._since = clock()

    def affords(self) -> bool:
        return (self._clock() - self._since) * self._share >= self._cost

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = self._clock()
        try:
            yield
        finally:
            self._since = self._clock()
            self._cost = self._since - started
