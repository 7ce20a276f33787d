"""The state that every view draws from. No operation on one trial slows as trials add up."""

import bisect
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.explorer.labels import as_number
from tpu_magic.explorer.levels import Level, Levels
from tpu_magic.explorer.records import Heading, Row

# Time left follows the later half of the trials, within bounds: early ones pay for compilation.
_FEWEST_RECENT, _MOST_RECENT = 8, 32


@dataclass
class Running:
    params: Mapping[str, Any]
    epochs: list[dict[str, Any]] = field(default_factory=list)


class Board:
    def __init__(self, heading: Heading, rows: Iterable[Row] = ()) -> None:
        self.heading = heading
        self.log: list[Row] = []
        """Every row in order of arrival, so that a view can ask for those it has not seen."""
        self.running: dict[int, Running] = {}
        self.finished = False
        self._finish_times = deque([time.monotonic()], maxlen=2 * _MOST_RECENT + 1)
        self.rows: dict[int, Row] = {}
        self.levels: dict[int, dict[str, Level]] = {}
        """Each row's parameters as they are shown, by its number."""
        self.statuses: Counter[str] = Counter()
        self.compile_seconds = self.train_seconds = 0.0
        self._ranking: list[tuple[float, int]] = []
        self._params: defaultdict[str, Levels] = defaultdict(Levels)
        for row in rows:
            self._add(row)

    def set_heading(self, heading: Heading) -> None:
        previous, self.heading = self.heading, heading
        if (previous.metric, previous.direction) != (heading.metric, heading.direction):
            self._ranking = sorted(filter(None, map(self._rank_key, self.rows.values())))

    def finish_trial(self, row: Row) -> None:
        self.running.pop(row.number, None)
        self._finish_times.append(time.monotonic())
        self._add(row)

    def score(self, row: Row) -> float:
        """The row's value of the scan's metric, or NaN if the row cannot compete."""
        if row.status != "completed" or self.heading.metric is None:
            return math.nan
        return as_number(row.metrics.get(self.heading.metric))

    @property
    def maximizes(self) -> bool:
        return (self.heading.direction or "").startswith("max")

    @property
    def scored(self) -> int:
        return len(self._ranking)

    def leaders(self, count: int) -> list[Row]:
        """The best rows, best first. Of equals the earlier trial leads."""
        return [self.rows[number] for _, number in self._ranking[:count]]

    def varying_params(self) -> list[str]:
        return [name for name, levels in self._params.items() if len(levels.labels) > 1]

    def constant_params(self) -> dict[str, str]:
        labels = {name: levels.labels for name, levels in self._params.items()}
        return {name: min(seen) for name, seen in labels.items() if len(seen) == 1}

    def seconds_left(self) -> float | None:
        if self.finished:
            return None
        limits = []
        recent = max(_FEWEST_RECENT, len(self._finish_times) // 2)
        times = list(self._finish_times)[-recent - 1 :]
        if self.heading.planned is not None and len(times) > 1:
            each = (times[-1] - times[0]) / (len(times) - 1)
            under_way = min(time.monotonic() - times[-1], each)
            limits.append(each * (self.heading.planned - len(self.rows)) - under_way)
        if self.heading.deadline is not None:
            limits.append(self.heading.deadline - time.time())
        return max(0.0, min(limits)) if limits else None

    def _add(self, row: Row) -> None:
        if row.number in self.rows:
            self._tally(self.rows[row.number], -1)
        self.rows[row.number] = row
        self.log.append(row)
        self._tally(row, +1)
        self.levels[row.number] = {
            name: self._params[name].level_of(value, row.keys.get(name))
            for name, value in row.params.items()
        }

    def _tally(self, row: Row, sign: int) -> None:
        self.statuses[row.status] += sign
        self.compile_seconds += sign * (row.compile_seconds or 0.0)
        self.train_seconds += sign * (row.train_seconds or 0.0)
        if (key := self._rank_key(row)) is None:
            return
        if sign > 0:
            bisect.insort(self._ranking, key)
        else:
            self._ranking.remove(key)

    def _rank_key(self, row: Row) -> tuple[float, int] | None:
        score = self.score(row)
        return (-score if self.maximizes else score, row.number) if math.isfinite(score) else None
