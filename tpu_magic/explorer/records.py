"""What the explorer is told: a heading for the scan, a row for each finished trial, and advice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpu_magic.common.activity import Activity
from tpu_magic.common.interval import Interval
from tpu_magic.storage import Confirmation, Constraint, Result, TrialRecord
from tpu_magic.storage.records import EarlyStop


@dataclass(frozen=True, kw_only=True)
class Heading:
    name: str
    device: str = ""
    """As it should be read, such as "8 virtual CPU devices"."""
    backend: str = ""
    metric: str | None = None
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
