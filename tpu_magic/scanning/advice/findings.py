"""A finding, and the change of `params` that goes with it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["diverged", "undertrained", "overfit", "edge", "irrelevant", "noise"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    parameter: str | None  # None where it concerns the whole scan.
    message: str


@dataclass(frozen=True)
class Proposal:
    """A finding, and the values that it gives parameters in the next scan."""

    finding: Finding
    changes: dict[str, Any] = field(default_factory=dict)
