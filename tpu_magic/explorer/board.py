"""What the explorer is told of a scan, and the board that keeps it for every view to draw from."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tpu_magic.common.activity import Activity
from tpu_magic.common.interval import Interval
from tpu_magic.explorer.labels import Level, Levels, digits_of_metric, finite_values
from tpu_magic.storage import Confirmation, Constraint, Ranking, Result, TrialRecord
from tpu_magic.storage.records import EarlyStop

_LEADERS = 10
_serials = itertools.count()


@dataclass(frozen=True, kw_only=True)
class Heading:
    name: str
    device: str = ""
    """As it should be read, such as "8 virtual CPU devices"."""
    backend: str = ""
    metric: str
    direction: str | None = None
    """Either "min" or "max". While it is not known, no trial wins."""
    constraints: tuple[Constraint, ...] = ()
    planned: int | None = None
    """How many rows there will be in the end, the reused ones included."""
    grid_size: int | None = None
    reused: int = 0
    """How many rows come from an earlier run."""
    deadline: float | None = None
    """The `time.time()` at which a time limit ends the scan."""
    path: str = ""
    interrupted: bool = False
    phase: str = ""
    """What goes on after the search, such as the confirmation."""
    remarks: Sequence[str] = ()
    """Sentences on the scan as a whole, such as why evaluations ran one at a time."""
    stopped_by: EarlyStop | None = None
    """What ended the scan short of its plan. One of the remarks then says so."""
    source: str | None = None
    """The text of the model function."""
    space: Sequence[Mapping[str, Sequence[Any] | Interval]] = ()
    """For each branch of the search, what its parameters may be, whether drawn or not."""


class Progress(NamedTuple):
    """Of the work that this call of `scan` has, the confirmation and the refit included."""

    activity: Activity | None = None
    """None while the scan is starting."""
    share: float | None = None
    seconds_left: float | None = None


# A finished trial whose `number` is its row in the result. It replaces any earlier one there.
Row = TrialRecord


@dataclass(frozen=True, kw_only=True)
class Finalists(Confirmation):
    """A confirmation whose `numbers` are those of rows."""

    summary: str
    failures: Mapping[int, Result] = field(default_factory=dict)
    """For each finalist that has no mean, the evaluation that went wrong. It has an `error`."""

    @property
    def confirms(self) -> bool:
        """Whether the winner had a rival, and more than copies of one run."""
        return len(self.ranking) > 1 and not math.isnan(self.low[0])


class Finding(NamedTuple):
    kind: str
    parameter: str | None
    """None where it concerns no single parameter."""
    message: str


@dataclass(frozen=True)
class Advice:
    findings: Sequence[Finding] = ()
    """The most pressing first."""
    next_params: Any = None
    """A dict, or a list of dicts, for the next scan. An `Interval` stands for a distribution."""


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


class Scores:
    """What takes a pass over all rows to work out. It is kept until they change."""

    def __init__(self, rows: Sequence[Row], ranking: Ranking) -> None:
        self._rows, self._ranking = rows, ranking
        self.evidence = list(filter(ranking.is_evidence, rows))
        """The rows that have a score, or were pruned for one."""
        self.leaders = ranking.contenders(self.evidence)[:_LEADERS]
        """The best rows that can win, best first."""
        names = dict.fromkeys(name for row in rows for name in row.metrics)
        self.digits = {name: self._digits_of(name) for name in names}
        """For each metric, the significant digits that every view writes it with."""

    def _digits_of(self, metric: str) -> int:
        values = [row.metrics.get(metric) for row in self._rows]
        results: list[Result] = [each for row in self._rows for each in row.evaluations]
        results += (row for row in self._rows if not row.evaluations)
        rivals: list[Sequence[Any]] = [[row.metrics.get(metric) for row in self.leaders]]
        # Others decide the winner too: the next best, where the leaders tie, and the finalists'.
        if metric == self._ranking.metric:
            rivals.append(finite_values(values)[:: self._ranking.sign][:_LEADERS])
            if table := self._ranking.confirmation:
                rivals += [table.mean, *zip(table.low, table.mean, table.high, strict=True)]
        return digits_of_metric(values, [each.metrics.get(metric) for each in results], rivals)


class Board:
    def __init__(self, heading: Heading, rows: Iterable[Row] = ()) -> None:
        self.heading = heading
        self.rows: dict[int, Row] = {}
        self.log: list[Row] = []
        """Every row in order of arrival, so that a view can ask for those it has not seen."""
        self.levels: dict[int, dict[str, Level]] = {}
        """Each row's parameters as they are shown, by its number."""
        self.params: defaultdict[str, Levels] = defaultdict(Levels)
        self.running: dict[int, LiveTrial] = {}
        self.finished = False
        self.confirmation: Finalists | None = None
        self.advice = Advice()
        self.progress = Progress()
        self._scores: tuple[object, Scores] | None = None
        for row in rows:
            self.finish_trial(row)

    def finish_trial(self, row: Row) -> None:
        self.running.pop(row.number, None)
        self.rows[row.number] = row
        self.log.append(row)
        self.levels[row.number] = {
            name: self.params[name].level_of(value, row.keys.get(name))
            for name, value in row.params.items()
        }

    @property
    def searched(self) -> Ranking:
        """The order by the search's own scores alone, which plots go by."""
        return Ranking(self.heading.metric, self.heading.direction)

    @property
    def ranking(self) -> Ranking:
        constraints = self.heading.constraints
        return replace(self.searched, confirmation=self.confirmation, constraints=constraints)

    @property
    def scores(self) -> Scores:
        version = (len(self.log), self.ranking)
        if self._scores is None or self._scores[0] != version:
            self._scores = version, Scores(list(self.rows.values()), self.ranking)
        return self._scores[1]

    @property
    def was_cut_short(self) -> bool:
        """Whether the scan ended in an exception, and so returned no result."""
        return self.heading.interrupted or self.heading.stopped_by == "error"

    def seconds_spent(self) -> tuple[float, float]:
        """By the finished trials, on compiling and on training."""
        rows = self.rows.values()
        return sum(row.compile_seconds for row in rows), sum(row.train_seconds for row in rows)

    def varying_params(self) -> list[str]:
        """The parameters that have several values, or that some trials lack."""
        return [
            name
            for name, levels in self.params.items()
            if len(levels.labels) > 1 or any(name not in each for each in self.levels.values())
        ]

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
