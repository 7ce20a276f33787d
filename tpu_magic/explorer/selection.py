"""Applies the page's rule for a selection to the rows that the kernel has now.

`static/choices.js` makes the rule from brushes, ticks and the filter, which only the page parses.
A cell here is the same as that of `static/columns.js`.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from tpu_magic.explorer.board import Board, Row
from tpu_magic.explorer.labels import Level, as_number

Rule = dict[str, Any]

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TIMES = {"duration": "duration", "compile_time": "compile_seconds", "train_time": "train_seconds"}
_SPREAD_DIGITS = 2
_BLANK = Level("")


class Selection:
    def __init__(self, rule: Rule, board: Board) -> None:
        self._rule, self._board = rule, board
        self._ranking, self._digits = board.ranking, board.scores.digits

    def numbers(self) -> list[int]:
        return sorted(row.number for row in self._board.rows.values() if self._has(self._rule, row))

    def has_idle_term(self) -> bool:
        """A term that fits no row may have been parsed before the page knew what it names."""
        rows = self._board.rows.values()
        return not all(any(self._has(term, row) for row in rows) for term in _terms(self._rule))

    def _has(self, rule: Rule, row: Row) -> bool:
        match rule:
            case {"all": parts}:
                return all(self._has(part, row) for part in parts)
            case {"any": parts}:
                return any(self._has(part, row) for part in parts)
            case {"none": parts}:
                return not any(self._has(part, row) for part in parts)
            case {"ticks": numbers}:
                return row.number in numbers
            case {"word": word}:
                labels = [level.label for level in self._board.levels[row.number].values()]
                texts = [row.status, row.error or "", *labels]
                is_within = any(word in text.lower() for text in texts)
                return is_within or _bare(word) in map(_bare, labels)
        return _keeps(rule, self._cell(row, rule["column"]))

    def _cell(self, row: Row, column: str) -> Level:
        """`column` is its key on the page, such as "param:units"."""
        ranking, table = self._ranking, self._ranking.confirmation
        kind, _, name = column.partition(":")
        match kind, name:
            case "param", _:
                return self._board.levels[row.number].get(name, _BLANK)
            case "metric", _ if name in row.metrics:
                return self._score(name, row.metrics[name])
            case "spread", _ if (metric := name.removesuffix("_std")) in row.spread:
                return _measured(row.spread[metric], lambda x: _rounded(x, _SPREAD_DIGITS))
            case "score", _:
                score = ranking.score(row)
                return Level("no score") if score is None else self._score(ranking.metric, score)
            case "fact", _ if name in _TIMES:
                return _measured(getattr(row, _TIMES[name]), _rounded_seconds)
            case "fact", "trial":
                return _measured(row.number)
            case "fact", "weight_count" if row.weight_count:
                return _measured(row.weight_count)
            case "fact", "round_epochs":
                return _measured(row.epochs or max(map(len, row.history.values()), default=0))
            case "fact", "status" | "error":
                return Level(getattr(row, name) or "")
            case "fact", "breaks" if ranking.score(row) is not None:
                return Level(", ".join(map(str, ranking.broken(row))))
            case "fact", "confirmed" if table and row.number in table.numbers:
                mean = table.mean[table.numbers.index(row.number)]
                return self._score(ranking.metric, mean) if math.isfinite(mean) else Level("failed")
        return _BLANK

    def _score(self, metric: str, value: Any) -> Level:
        return _measured(value, lambda x: _rounded(x, self._digits[metric]))


def _keeps(rule: Rule, cell: Level) -> bool:
    if "brush" in rule:
        ids, span = rule["brush"]["ids"], rule["brush"]["range"]
        if cell.number is None or span is None:
            return cell.number is None and cell.label in ids
        low, high = (cell.number if end is None else end for end in span)
        return low <= cell.number <= high
    number = float(rule["number"])  # It comes as text, since JSON has no NaN or infinity.
    if cell.number is None:
        return rule.get("text") in (_bare(cell.label), _bare(cell.source or cell.label))
    try:
        shown = float(cell.label)  # What a reader takes from it: 0.3 for 0.30000000000000004.
    except ValueError:
        shown = cell.number
    if "operator" in rule:
        return _COMPARE[rule["operator"]](number if cell.number == number else shown, number)
    return number in (cell.number, shown)


def _terms(rule: Rule) -> Iterator[Rule]:
    if parts := rule.get("all") or rule.get("any") or rule.get("none"):
        for part in parts:
            yield from _terms(part)
    else:
        yield rule


def _bare(text: str) -> str:
    return re.sub(r"""[\s"'`]""", "", text.lower())


def _measured(value: Any, rounded: Callable[[float], float] = float) -> Level:
    number = as_number(value)
    if math.isfinite(number):
        return Level(repr(rounded(number)), number=number)
    return Level("NaN" if math.isnan(number) else "∞" if number > 0 else "-∞")


def _rounded(number: float, digits: int) -> float:
    return round(number) if 10**digits <= abs(number) < 1e6 else float(f"{number:.{digits}g}")


def _rounded_seconds(seconds: float) -> float:
    unit = "0.01" if seconds < 10 else "0.1" if seconds < 60 else "1"
    return float(Decimal(seconds).quantize(Decimal(unit), ROUND_HALF_UP))
