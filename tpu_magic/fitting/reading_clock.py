"""Telling the user that training waits for its data."""

import time

from tpu_magic.common.notices import inform

FEWEST_SECONDS = 10.0
# Some reading overlaps with the devices' work, so a smaller share may cost nothing.
_SMALLEST_SHARE = 0.6


class ReadingClock:
    """The time that a scan, or a `fit` outside one, has spent in the user's streams."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds = 0.0
        self._has_spoken = False

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        share = self._seconds / (time.perf_counter() - self._started)
        if self._has_spoken or self._seconds < FEWEST_SECONDS or share < _SMALLEST_SHARE:
            return
        self._has_spoken = True
        inform(
            f"Training waits for its data {share:.0%} of the time. In tf.data, put `.cache()` "
            "after decoding, and give `map` `num_parallel_calls=tf.data.AUTOTUNE`. Give a "
            "PyDataset or a loader more workers. Or pass arrays, if the rows fit in memory."
        )
