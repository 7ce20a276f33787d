"""How long the remaining trials will take, judged by when the others ended."""

from collections import deque

# The pace follows the later half of the trials, within bounds: early ones pay to compile.
_FEWEST_RECENT, _MOST_RECENT = 8, 32


class Pace:
    def __init__(self, start: float) -> None:
        self._ended = 0
        self._start = start
        self._ends = deque([start], maxlen=_MOST_RECENT + 1)
        self._most_running = 1

    def note_end(self, now: float, running: int) -> None:
        self._ended += 1
        self._ends.append(now)
        self._most_running = max(self._most_running, running)

    @property
    def is_known(self) -> bool:
        """The first of many trials in flight says little about the pace of all."""
        return 2 * self._ended >= self._most_running

    def seconds_for(self, trials: int, now: float, running: int) -> float:
        """`trials` includes those that are running. The pace must be known."""
        recent = min(max(_FEWEST_RECENT, (self._ended + 1) // 2), len(self._ends) - 1)
        last = self._ends[-1]
        if 2 * self._most_running <= recent:
            each = (last - self._ends[-recent - 1]) / recent
        else:  # Trials that train together end together, so the recent ones may span no time.
            each = (last - self._start) / self._ended
        return each * trials - min(now - last, each * max(1, running))
