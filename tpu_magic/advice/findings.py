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


def of_the_best(count: int, total: int) -> str:
    """Such as "4 of the 5 best trials"."""
    if total == 1:
        return "the best trial"
    return (
        f"each of the {total} best trials"
        if count == total
        else f"{count} of the {total} best trials"
    )
