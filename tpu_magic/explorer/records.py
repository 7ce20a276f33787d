"""What the explorer is told: one heading for the scan, and one row for each finished trial."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Heading:
    name: str
    device: str = ""
    """As it should be read, such as "8 virtual CPU devices"."""
    backend: str = ""
    metric: str | None = None
    direction: str | None = None
    """Either "min" or "max". Like `metric`, it may be unknown until a trial has finished."""
    planned: int | None = None
    """How many rows there will be in the end, the reused ones included."""
    grid_size: int | None = None
    reused: int = 0
    """How many rows come from an earlier run."""
    deadline: float | None = None
    """The `time.time()` at which a time limit ends the scan."""
    path: str = ""
    note: str = ""
    """A sentence on the scan as a whole, such as why it stopped early."""


@dataclass(frozen=True, kw_only=True)
class Row:
    number: int
    """Identifies the trial. A later row with the same number replaces this one."""
    params: Mapping[str, Any]
    """Values of any kind: classes and functions are shown by name."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """For any parameter, text that tells its value from others that read alike, such as lambdas."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    history: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    status: str = "completed"
    """One of "completed", "failed", "diverged", "pruned". Only a completed trial can win."""
    error: str | None = None
    traceback: str | None = None
    duration: float | None = None
    compile_seconds: float | None = None
    train_seconds: float | None = None
    notices: Sequence[str] = ()
    ordinary_reason: str | None = None
    """Why the trial did not take the fast path."""
