"""Conditions on the columns of `data`, such as "val_recall >= 0.9". They are never run."""

import math
import operator
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

WEIGHT_COUNT = "weight_count"
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_FORM = re.compile(r"\s*([^<>=!\s][^<>=!]*?)\s*([<>]=?|[=!]=)\s*(\S+)\s*")


@dataclass(frozen=True)
class Constraint:
    column: str
    sign: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        """Raises ValueError for anything but `column operator number`."""
        parts = _FORM.fullmatch(text)
        if parts is None or not math.isfinite(float(parts[3])):
            raise ValueError(f"{text!r:.60} is no constraint")
        return cls(parts[1], parts[2], float(parts[3]))

    def __str__(self) -> str:
        return f"{self.column} {self.sign} {str(self.limit).removesuffix('.0')}"

    def allows(self, value: float) -> bool:
        """A blank meets no constraint."""
        return not math.isnan(value) and bool(_OPERATORS[self.sign](value, self.limit))

    def shortfall(self, value: float) -> float:
        """0 where it is met, and else the gap as a share of the limit."""
        if self.allows(value):
            return 0.0
        gap = abs(value - self.limit) / (abs(self.limit) or 1)
        return max(gap, 1e-12) if math.isfinite(gap) else math.inf

    def value_in(self, trial: Any) -> float:
        """The trial's cell in the column, or NaN. Names give way to each other as in `data`."""
        name = self.column
        own = {"round_epochs": trial.epochs, "duration": trial.duration}
        spreads = {f"{metric}_std": value for metric, value in trial.spread.items()}
        cells = {
            WEIGHT_COUNT: trial.weight_count,
            **trial.params,
            **spreads,
            **trial.metrics,
            **own,
        }
        value = cells[name] if name in cells else trial.params.get(name.removeprefix("param__"))
        return float(value) if isinstance(value, Real) else math.nan
