"""Rows as the page shows them, a cell at a time. It is the kernel's `static/columns.js`."""

import math
from collections.abc import Callable
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from typing import Any, NamedTuple

from tpu_magic.explorer.board import Board
from tpu_magic.explorer.digits import FEWEST_DIGITS
from tpu_magic.explorer.labels import as_number
from tpu_magic.explorer.levels import Level
from tpu_magic.explorer.records import Row

_SPREAD_DIGITS = 2
_TIMES = {"duration": "duration", "compile_time": "compile_seconds", "train_time": "train_seconds"}


class Cell(NamedTuple):
    label: str = ""
    source: str | None = None
    number: float | None = None
    shown: float = math.nan
    """The number that a reader takes from it: 0.3 for 0.30000000000000004."""


class Cells:
    def __init__(self, board: Board) -> None:
        self._board, self._digits = board, board.digits()
        self._metric = board.heading.metric or ""

    def of(self, row: Row, key: str) -> Cell:
        """`key` is a column's on the page, such as "param:units"."""
        kind, _, name = key.partition(":")
        match kind:
            case "param":
                level = self._board.levels[row.number].get(name)
                return Cell() if level is None else _of_level(level)
            case "metric" if name in row.metrics:
                return self._score(name, row.metrics[name])
            case "spread" if (metric := name.removesuffix("_std")) in row.spread:
                return _measured(row.spread[metric], lambda x: _rounded(x, _SPREAD_DIGITS))
            case "score":
                score = self._board.score(row)
                return Cell("no score") if math.isnan(score) else self._score(self._metric, score)
            case "fact":
                return self._fact(row, name)
        return Cell()

    def _fact(self, row: Row, name: str) -> Cell:
        if name in _TIMES:
            return _measured(getattr(row, _TIMES[name]), _rounded_seconds)
        match name:
            case "trial":
                return _measured(row.number)
            case "weight_count" if row.weight_count:
                return _measured(row.weight_count)
            case "round_epochs":
                return _measured(row.epochs or max(map(len, row.history.values()), default=0))
            case "status" | "error":
                return Cell(getattr(row, name) or "")
            case "breaks" if self._board.ranking.score(row) is not None:
                return Cell(", ".join(map(str, self._board.ranking.broken(row))))
            case "confirmed" if (table := self._board.confirmation) and row.number in table.numbers:
                mean = table.mean[table.numbers.index(row.number)]
                return self._score(self._metric, mean) if math.isfinite(mean) else Cell("failed")
        return Cell()

    def _score(self, metric: str, value: Any) -> Cell:
        return _measured(value, lambda x: _rounded(x, self._digits.get(metric, FEWEST_DIGITS)))


def _of_level(level: Level) -> Cell:
    shown = math.nan if level.number is None else level.number
    with suppress(ValueError):
        shown = float(level.label)
    return Cell(level.label, level.source, level.number, shown)


def _measured(value: Any, rounded: Callable[[float], float] = float) -> Cell:
    number = as_number(value)
    if math.isfinite(number):
        return Cell(number=number, shown=rounded(number))
    return Cell("NaN" if math.isnan(number) else "∞" if number > 0 else "-∞")


def _rounded(number: float, digits: int) -> float:
    return round(number) if 10**digits <= abs(number) < 1e6 else float(f"{number:.{digits}g}")


def _rounded_seconds(seconds: float) -> float:
    unit = "0.01" if seconds < 10 else "0.1" if seconds < 60 else "1"
    return float(Decimal(seconds).quantize(Decimal(unit), ROUND_HALF_UP))
