"""A finding with the change that goes with it, and the words that findings share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpu_magic.explorer import Finding
from tpu_magic.explorer.labels import label, plain
from tpu_magic.search.dimensions import Dimension


@dataclass(frozen=True)
class Proposal:
    finding: Finding
    # From the values that the finding's parameter has, to those for the next scan.
    change: Callable[[Dimension], Dimension] | None = None


def of_the_best(count: int, total: int) -> str:
    """Such as "4 of the 5 best trials"."""
    if total == 1:
        return "the best trial"
    return f"{'each' if count == total else count} of the {total} best trials"


def amount(number: float) -> str:
    """A measurement to two digits, as people write it: 0.034, 210, 2,000,000."""
    return f"{float(f'{number:.2g}'):,.15g}"


def value_text(value: Any, digits: int = 6) -> str:
    """A parameter's value. A whole number keeps all its digits."""
    value = plain(value)
    return f"{float(f'{value:.{digits}g}'):.15g}" if isinstance(value, float) else label(value)
