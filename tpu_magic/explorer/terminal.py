"""The view in a terminal or a log: the plan, a progress bar, and the summary at the end."""

import sys
import threading
import time

from tqdm.std import tqdm

from tpu_magic.explorer import summary
from tpu_magic.explorer.board import Board

_SECONDS_BETWEEN_LOG_LINES = 10.0


class _Bar(tqdm):
    monitor_interval = 0  # Every draw is ours, so tqdm's watchdog thread has nothing to do.


_Bar.set_lock(threading.RLock())  # tqdm's own lock would start multiprocessing's machinery.


class TerminalView:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._bar: _Bar | None = None
        self._goal_said = summary.goal(board)
        self._logged_at = time.monotonic()

    def show(self) -> None:
        board = self._board
        if board.finished:
            _say(summary.as_text(board))
            return
        _say(summary.opening(board))
        if sys.stderr.isatty():
            self._bar = _Bar(
                total=board.heading.planned and 1,
                initial=board.share_done(),
                bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
                desc=summary.progress(board),
                dynamic_ncols=True,
                leave=False,
            )

    def update(self) -> None:
        board = self._board
        if self._bar is not None:
            self._bar.total, self._bar.n = board.heading.planned and 1, board.share_done()
            self._bar.set_description_str(summary.standing(board))
        elif time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            self._logged_at = time.monotonic()
            _say(summary.standing(board))

    def finish(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if (goal := summary.goal(self._board)) != self._goal_said:  # The trials had to show it.
            _say(goal)
        _say(summary.outcome_text(self._board))

    def withdraw(self) -> None:
        _say("The summary above is replaced by this one:")

    def selected(self) -> None:
        return None


def _say(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    _Bar.write(text.encode(encoding, "replace").decode(encoding), file=sys.stdout)
    sys.stdout.flush()
