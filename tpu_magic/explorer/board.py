"""The state that every view draws from. No operation on one trial slows as trials add up."""

import bisect
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tpu_magic.explorer.digits import MetricValues
from tpu_magic.explorer.levels import Level, levels_by_name
from tpu_magic.explorer.records import Advice, Finalists, Heading, Progress, Row
from tpu_magic.storage.ranking import Ranking, Standing

LEADERS = 10
_serials = itertools.count()


@dataclass
class LiveCurve:
    """The epochs of one evaluation so far."""

    epochs: list[dict[str, Any]] = field(default_factory=list)
    serial: int = field(default_factory=_serials.__next__)
    """Tells it from an earlier attempt at the same evaluation."""


@dataclass
class LiveTrial:
    params: Mapping[str, Any]
    curves: defaultdict[Hashable, LiveCurve] = field(default_factory=lambda: defaultdict(LiveCurve))
    evaluations_done: int = 0


class Board:
    def __init__(self, heading: Heading, rows: Iterable[Row] = ()) -> None:
        self.heading = heading
        self.log: list[Row] = []
        """Every row in order of arrival, so that a view can ask for those it has not seen."""
        self.running: dict[int, LiveTrial] = {}
        self.finished = False
        self.confirmation: Finalists | None = None
        self.advice = Advice()
        self.progress = Progress()
        self.rows: dict[int, Row] = {}
        self.levels: dict[int, dict[str, Level]] = {}
        """Each row's parameters as they are shown, by its number."""
        self.statuses: Counter[str] = Counter()
        self.failures: defaultdict[str, set[int]] = defaultdict(set)
        """The numbers of the failed rows, by their error."""
        self.last_ended = ""
        """When the latest trial ended, as ISO text in UTC."""
        self.compile_seconds = self.train_seconds = 0.0
        self._standings: list[Standing] = []  # The scored rows', before any confirmation.
        self.params = levels_by_name(heading.space)
        self._metrics: defaultdict[str, MetricValues] = defaultdict(MetricValues)
        self._rows_with: Counter[str] = Counter()
        for row in rows:
            self._add(row)

    def set_heading(self, heading: Heading) -> None:
        previous, self.heading = self.heading, heading
        if (previous.metric, previous.direction) != (heading.metric, heading.direction):
            self._standings = sorted(filter(None, map(self._standing, self.rows.values())))
            self.log += self.rows.values()  # Views must hear of their new standings.

    @property
    def searched(self) -> Ranking:
        """The order by the search's own scores alone, which plots go by."""
        return Ranking(self.heading.metric or "", self.heading.direction)

    @property
    def ranking(self) -> Ranking:
        constraints = self.heading.constraints
        return replace(self.searched, confirmation=self.confirmation, constraints=constraints)

    def finish_trial(self, row: Row) -> None:
        self.running.pop(row.number, None)
        self._add(row)

    def score(self, row: Row) -> float:
        """The row's value of the scan's metric, or NaN if the row cannot compete."""
        score = self.searched.score(row)
        return math.nan if score is None else score

    @property
    def maximizes(self) -> bool:
        return self.heading.direction == "max"

    @property
    def was_cut_short(self) -> bool:
        """Whether the scan ended in an exception, and so returned no result."""
        return self.heading.interrupted or self.heading.stopped_by == "error"

    @property
    def scored(self) -> int:
        return len(self._standings)

    @property
    def unscored(self) -> int:
        """How many trials completed with NaN, or nothing, as their score."""
        return self.statuses["completed"] - self.scored if self.heading.metric else 0

    def leaders(self, count: int) -> list[Row]:
        """The best rows that can win, best first."""
        finalists = self.confirmation.numbers if self.confirmation else []
        best = self._standings[: count + len(finalists)]
        numbers = {*finalists, *(standing[-1] for standing in best)}
        return self.ranking.contenders(self.rows[number] for number in numbers)[:count]

    def digits(self) -> dict[str, int]:
        """For each metric, the significant digits that tell its values apart, the best first."""
        leaders = [row.metrics for row in self.leaders(LEADERS)]
        digits = {}
        for name, values in self._metrics.items():
            groups = [[each.get(name) for each in leaders], *self._close_calls(name)]
            digits[name] = values.digits(groups)
        return digits

    def varying_params(self) -> list[str]:
        """The parameters that have several values, or that some trials lack."""
        return [
            name
            for name, count in self._rows_with.items()
            if len(self.params[name].labels) > 1 or count < len(self.rows)
        ]

    def constant_params(self) -> dict[str, str]:
        varying = self.varying_params()
        return {n: min(self.params[n].labels) for n in self._rows_with if n not in varying}

    def seconds_left(self) -> float | None:
        deadline = self.heading.deadline
        limits = [self.progress.seconds_left, deadline and deadline - time.time()]
        left = min((limit for limit in limits if limit is not None), default=0)
        return max(left, 1) if left > 0 and not self.finished else None

    def share_done(self) -> float:
        """For a bar. Trials that train together end together, so their count would stand still."""
        total = max(self.heading.planned or 0, len(self.rows), 1)
        if self.finished or self.progress.share is None:
            return len(self.rows) / total
        reused = self.heading.reused / (total + bool(self.heading.phase))
        return reused + (1 - reused) * self.progress.share

    def trials_to_start(self) -> int | None:
        if self.heading.planned is None:
            return None
        return max(0, self.heading.planned - len(self.rows) - len(self.running))

    def _close_calls(self, metric: str) -> list[Sequence[Any]]:
        """Scores that decide the winner: the best, where the leaders tie, and the finalists'."""
        if metric != self.heading.metric:
            return []
        scores, table = self._metrics[metric].rising, self.confirmation
        best = scores[-LEADERS:] if self.maximizes else scores[:LEADERS]
        if table is None:
            return [best]
        return [best, table.mean, *zip(table.low, table.mean, table.high, strict=True)]

    def _add(self, row: Row) -> None:
        if row.number in self.rows:
            self._tally(self.rows[row.number], -1)
        self.rows[row.number] = row
        self.log.append(row)
        self._tally(row, +1)
        for name, value in row.metrics.items():
            parts = [each.metrics.get(name) for each in row.evaluations]
            self._metrics[name].add(value, parts or [value])
        self.last_ended = max(self.last_ended, row.ended or "")
        self.levels[row.number] = {
            name: self.params[name].level_of(value, row.keys.get(name))
            for name, value in row.params.items()
        }

    def _tally(self, row: Row, sign: int) -> None:
        self.statuses[row.status] += sign
        self.compile_seconds += sign * row.compile_seconds
        self.train_seconds += sign * row.train_seconds
        self._rows_with.update(dict.fromkeys(row.params, sign))
        if row.status == "failed":
            self.failures[row.error or "no message"] ^= {row.number}
        if (key := self._standing(row)) is None:
            return
        if sign > 0:
            bisect.insort(self._standings, key)
        else:
            self._standings.remove(key)

    def _standing(self, row: Row) -> Standing | None:
        ranking = replace(self.ranking, confirmation=None)
        return None if ranking.score(row) is None else ranking.standing(row)
