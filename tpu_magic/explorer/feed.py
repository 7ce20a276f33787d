"""The board as JSON pages for the browser, each holding only what the last one did not.

`static/store.js` is the reader. Applying a page twice, or after a fuller one, changes nothing.
"""

import base64
import json
import math
import operator
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_magic.common.activity import Activity
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import counted
from tpu_magic.explorer import summary
from tpu_magic.explorer.board import Advice, Board, Finalists, LiveCurve, Row
from tpu_magic.explorer.importance import Importance
from tpu_magic.explorer.labels import Level, as_number, distribution_class, params_source, span_text
from tpu_magic.storage.ranking import infer_direction

_AS_THEY_ARE = ("name", "device", "backend", "metric", "direction", "planned", "path")


class PageFeed:
    """One reader's place in the board. A new feed's first page holds all rows from `start` on."""

    def __init__(self, board: Board, start: int = 0) -> None:
        self._board = board
        self._rows_sent = start
        self._running_sent: set[int] = set()
        self._epochs_sent: dict[int, int] = {}
        self._about_sent: tuple[object, ...] | None = None

    def next_page(self, importance: Importance, **extras: Any) -> str:
        board = self._board
        rows = board.log[self._rows_sent :]
        page = {
            "head": _head(board),
            "first": self._rows_sent,
            "rows": [_row(row, board) for row in rows],
            "running": self._running(),
            "importance": {"shares": list(importance.shares.items()), "note": importance.note},
            **extras,
        }
        self._rows_sent += len(rows)
        about = (board.heading.source, board.heading.space, board.confirmation, board.advice)
        if self._about_sent is None or not all(map(operator.is_, about, self._about_sent)):
            self._about_sent = about
            page["about"] = _about(board)
        return json.dumps(page, separators=(",", ":"), allow_nan=False)

    def _running(self) -> list[dict[str, Any]]:
        entries = []
        epochs_sent: dict[int, int] = {}
        for number, trial in self._board.running.items():
            curves = trial.curves.values()
            news = [_curve(curve, self._epochs_sent.get(curve.serial, 0)) for curve in curves]
            entry = {"number": number, "done": trial.evaluations_done, "curves": news}
            if number not in self._running_sent:
                entry["params"] = _params({k: Level.of(v) for k, v in trial.params.items()})
            entries.append(entry)
            epochs_sent |= {curve.serial: len(curve.epochs) for curve in curves}
        self._running_sent, self._epochs_sent = set(self._board.running), epochs_sent
        return entries


def _head(board: Board) -> dict[str, Any]:
    left, digits = board.seconds_left(), board.scores.digits
    compiling, training = board.seconds_spent()
    return {
        **{name: getattr(board.heading, name) for name in _AS_THEY_ARE},
        "maximizes": board.heading.direction == "max",
        "constraints": [(each.column, str(each)) for each in board.heading.constraints],
        "higher": [name for name in digits if infer_direction(name) == "max"],
        "finished": board.finished,
        "extent": summary.extent(board),
        "date": summary.date(board),
        "ending": summary.ending(board),
        "remarks": list(board.heading.remarks),
        "digits": list(digits.items()),
        "activity": summary.activity(board),
        "searches": board.progress.activity is Activity.TRAINING and not board.heading.phase,
        "share": board.share_done(),
        "left": None if left is None else span_text(left),
        "compiling": span_text(compiling),
        "training": span_text(training),
    }


def _about(board: Board) -> dict[str, Any]:
    """What is large and seldom changes."""
    return {
        "source": board.heading.source,
        "space": [
            [(name, _dimension(values)) for name, values in branch.items()]
            for branch in board.heading.space
        ],
        "confirmation": board.confirmation and _confirmation(board.confirmation, board),
        "advice": _advice(board.advice),
    }


def _dimension(values: Sequence[Any] | Interval) -> dict[str, Any]:
    if isinstance(values, Interval):
        return {**vars(values), "whole": values.is_whole, "maker": distribution_class(values)}
    return {"levels": [_level(Level.of(value)) for value in values]}


def _confirmation(table: Finalists, board: Board) -> dict[str, Any]:
    finalists = []
    for place, number in enumerate(table.numbers):
        line: dict[str, Any] = {
            "number": number,
            **{name: _number(getattr(table, name)[place]) for name in ("mean", "low", "high")},
            "evaluations": int(table.evaluations[place]),
            "tied": bool(table.tied[place]),
            "standing": board.ranking.standing(board.rows[number]),
        }
        if failure := table.failures.get(number):
            line |= {"error": failure.error, "traceback": failure.traceback}
        finalists.append(line)
    return {"summary": table.summary, "confirms": table.confirms, "finalists": finalists}


def _advice(advice: Advice) -> dict[str, Any]:
    gaps: list[str] = []
    text = params_source(advice.next_params, gaps) if advice.next_params else ""
    findings = [finding._asdict() for finding in advice.findings]
    return {"findings": findings, "next": {"text": text, "gaps": gaps}}


def _row(row: Row, board: Board) -> dict[str, Any]:
    times = {"duration": row.duration, "compile": row.compile_seconds, "train": row.train_seconds}
    extras: dict[str, Any] = {
        "spread": _metrics(row.spread),
        "logged": list(row.logged_epochs.items()),
        "folds": [
            (each.fold, each.repeat, each.status, each.epochs, _metrics(each.metrics))
            for each in row.evaluations
            if row.is_mean
        ],
        "error": row.error,
        "traceback": row.traceback,
        "notices": list(row.notices),
        "ordinary": row.ordinary_reason,
        "weights": row.weight_count,
        "stop": row.status == "pruned" and _stop(row),
    }
    if board.ranking.score(row) is not None and (broken := board.ranking.broken(row)):
        extras |= {"breaks": list(map(str, broken)), "final": board.ranking.standing(row)}
    return {
        "number": int(row.number),
        "status": row.status,
        "epochs": row.epochs,
        "params": _params(board.levels[row.number]),
        "score": _number(board.searched.score(row)),
        "standing": board.searched.standing(row),
        "metrics": _metrics(row.metrics),
        "history": [(str(name), _packed(values)) for name, values in row.history.items()],
        **{name: _number(seconds) for name, seconds in times.items()},
        **{name: extra for name, extra in extras.items() if extra},
    }


def _stop(pruned: Row) -> str:
    """When it had the scores that it shows, which are no match for those of a whole trial."""
    last = pruned.evaluations[-1] if pruned.evaluations else pruned
    if last.status == "completed":
        return f"after {counted(len(pruned.evaluations), 'evaluation')}"
    if last.reported:
        return f"at step {last.reported[-1][0]:g}"
    return f"at epoch {last.epochs}" if last.epochs else ""


def _curve(curve: LiveCurve, first: int) -> dict[str, Any]:
    epochs = curve.epochs[first:]
    names = dict.fromkeys(name for logs in epochs for name in logs)
    values = [(name, _packed([logs.get(name, math.nan) for logs in epochs])) for name in names]
    return {"serial": curve.serial, "first": first, "values": values}


# Users' names travel in lists of pairs: a JavaScript object would reorder "1" and lose "__proto__".
def _params(levels: Mapping[str, Level]) -> list[tuple[Any, ...]]:
    return [(name, *_level(level)) for name, level in levels.items()]


def _level(level: Level) -> tuple[Any, ...]:
    is_plain = level.runs and level.exact in (None, level.label)
    return level[:3] if is_plain else level


def _metrics(metrics: Mapping[str, Any]) -> list[tuple[str, float | str]]:
    return [(str(name), _number(value)) for name, value in metrics.items()]


def _number(value: Any) -> float | str:
    """JSON has no NaN or infinity. JavaScript's `Number` reads them from these strings."""
    number = value if type(value) is float else as_number(value)
    return number if math.isfinite(number) else json.dumps(number)


def _packed(values: Sequence[Any]) -> str:
    """A curve as base-64 float32: a quarter of the size of JSON, and far quicker to write."""
    try:
        curve = array("f", values)
    except (TypeError, OverflowError):  # Not all are numbers.
        curve = array("f", map(as_number, values))
    return base64.b64encode(curve).decode("ascii")
