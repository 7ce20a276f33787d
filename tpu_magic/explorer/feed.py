"""The board as JSON pages for the browser, each holding only what the last one did not.

`static/store.js` is the reader. Applying a page twice, or after a fuller one, changes nothing.
"""

import base64
import dataclasses
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpu_magic.explorer import summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.importance import Importance
from tpu_magic.explorer.labels import as_number, span_text
from tpu_magic.explorer.levels import Level
from tpu_magic.explorer.records import Row


class Feed:
    """One reader's place in the board. A new feed's first page holds everything."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._rows_sent = 0
        self._epochs_sent: dict[int, int] = {}

    def next_page(self, importance: Importance, *, importance_due: bool = False) -> str:
        board = self._board
        rows = board.log[self._rows_sent :]
        self._rows_sent += len(rows)
        running = [self._running(number) for number in board.running]
        self._epochs_sent = {number: len(trial.epochs) for number, trial in board.running.items()}
        page = {
            "head": _head(board),
            "rows": [_row(row, board.levels[row.number]) for row in rows],
            "running": running,
            "importance": {
                "shares": list(importance.shares.items()),
                "note": importance.note,
                "due": importance_due,
            },
        }
        return json.dumps(page, separators=(",", ":"), allow_nan=False)

    def _running(self, number: int) -> dict[str, Any]:
        trial = self._board.running[number]
        first = self._epochs_sent.get(number, 0)
        entry = {"number": number, "first": first, "epochs": [*map(_metrics, trial.epochs[first:])]}
        if number not in self._epochs_sent:
            entry["params"] = _params({k: Level.of(v) for k, v in trial.params.items()})
        return entry


def _head(board: Board) -> dict[str, Any]:
    left = board.seconds_left()
    return {
        **dataclasses.asdict(board.heading),
        "maximizes": board.maximizes,
        "finished": board.finished,
        "extent": summary.extent(board),
        "left": None if left is None else span_text(left),
        "compiling": span_text(board.compile_seconds),
        "training": span_text(board.train_seconds),
    }


def _row(row: Row, levels: Mapping[str, Level]) -> dict[str, Any]:
    times = {"duration": row.duration, "compile": row.compile_seconds, "train": row.train_seconds}
    remarks = {
        "error": row.error,
        "traceback": row.traceback,
        "notices": list(row.notices),
        "ordinary": row.ordinary_reason,
    }
    return {
        "number": int(row.number),
        "status": row.status,
        "params": _params(levels),
        "metrics": _metrics(row.metrics),
        "history": [(str(name), _packed(values)) for name, values in row.history.items()],
        **{name: _number(seconds) for name, seconds in times.items() if seconds is not None},
        **{name: remark for name, remark in remarks.items() if remark},
    }


# Users' names travel in lists of pairs: a JavaScript object would reorder "1" and lose "__proto__".
def _params(levels: Mapping[str, Level]) -> list[tuple[Any, ...]]:
    return [(name, *level) for name, level in levels.items()]


def _metrics(metrics: Mapping[str, Any]) -> list[tuple[str, float | str]]:
    return [(str(name), _number(value)) for name, value in metrics.items()]


def _number(value: Any) -> float | str:
    """JSON has no NaN or infinity. JavaScript's `Number` reads them from these strings."""
    number = value if type(value) is float else as_number(value)
    return number if math.isfinite(number) else json.dumps(number)


def _packed(values: Sequence[Any]) -> str:
    """A curve as base-64 float32: a quarter of the size of JSON, and far quicker to write."""
    try:
        curve = struct.pack(f"<{len(values)}f", *values)
    except (struct.error, OverflowError):  # Not all numbers, or one is too large for float32.
        with np.errstate(over="ignore"):
            curve = np.array([as_number(value) for value in values], "<f4").tobytes()
    return base64.b64encode(curve).decode("ascii")
