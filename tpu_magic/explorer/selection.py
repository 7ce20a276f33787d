"""Applies the page's rule for a selection to the rows that the kernel has now.

`static/choices.js` makes the rule from brushes, ticks and the filter, which only the page parses.
"""

import operator
import re
from collections.abc import Iterator
from typing import Any

from tpu_magic.explorer.board import Board
from tpu_magic.explorer.cells import Cell, Cells
from tpu_magic.explorer.records import Row

Rule = dict[str, Any]

_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Selection:
    def __init__(self, rule: Rule, board: Board) -> None:
        self._rule, self._board, self._cells = rule, board, Cells(board)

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
        return _keeps(rule, self._cells.of(row, rule["column"]))


def _keeps(rule: Rule, cell: Cell) -> bool:
    if "brush" in rule:
        ids, span = rule["brush"]["ids"], rule["brush"]["range"]
        if cell.number is None or span is None:
            return cell.number is None and cell.label in ids
        low, high = (cell.number if end is None else end for end in span)
        return low <= cell.number <= high
    number = float(rule["number"])  # It comes as text, since JSON has no NaN or infinity.
    if "operator" in rule:
        value = number if cell.number == number else cell.shown
        return cell.number is not None and _COMPARE[rule["operator"]](value, number)
    if cell.number is None:
        return rule["text"] in (_bare(cell.label), _bare(cell.source or cell.label))
    return number in (cell.number, cell.shown)


def _terms(rule: Rule) -> Iterator[Rule]:
    if parts := rule.get("all") or rule.get("any") or rule.get("none"):
        for part in parts:
            yield from _terms(part)
    else:
        yield rule


def _bare(text: str) -> str:
    return re.sub(r"""[\s"'`]""", "", text.lower())
