"""The view in a terminal or a log: the plan, a progress bar, and the summary at the end."""

import sys
import threading
import time

from tqdm.std import tqdm

from tpu_magic.explorer import sentences, summary
from tpu_magic.explorer.board import Board

_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 10.0


class _Bar(tqdm):
    monitor_interval = 0  # Every draw is ours, so tqdm's watchdog thread has nothing to do.


_Bar.set_lock(threading.RLock())  # tqdm's own lock would start multiprocessing's machinery.


class TerminalView:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._bar: _Bar | None = None
        self._goal_said = sentences.goal(board)
        self._drawn_at, self._activity = time.monotonic(), board.progress.activity

    def show(self) -> None:
        board = self._board
        if board.finished:
            _say(summary.as_text(board))
            return
        _say(sentences.opening(board))
        if sys.stderr.isatty():
            self._bar = _Bar(
                total=board.heading.planned and 1,
                initial=board.share_done(),
                bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
                desc=sentences.progress(board),
                dynamic_ncols=True,
                leave=False,
            )

    def update(self, *, milestone: bool) -> None:
        board = self._board
        if sentences.goal(board) != self._goal_said:
            self._goal_said = sentences.goal(board)
            _say(self._goal_said)
        now = time.monotonic()
        pause = _SECONDS_BETWEEN_LOG_LINES if self._bar is None else _SECONDS_BETWEEN_DRAWS
        is_news = milestone or board.progress.activity is not self._activity
        if now - self._drawn_at < pause and not (is_news and self._bar is not None):
            return
        self._drawn_at, self._activity = now, board.progress.activity
        if self._bar is None:
            _say(sentences.standing(board))
        else:
            self._bar.total, self._bar.n = board.heading.planned and 1, board.share_done()
            self._bar.set_description_str(sentences.standing(board))

    def finish(self) -> None:
        if self._bar is not None:
            self._bar.close()
        _say(summary.outcome_text(self._board))

    def add_conclusions(self) -> None:
        if text := summary.conclusions_text(self._board):
            _say(text)

    def withdraw(self) -> None:
        _say("The summary above is replaced by this one:")

    def selected(self) -> None:
        return None


def _say(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    _Bar.write(text.encode(encoding, "replace").decode(encoding), file=sys.stdout)
    sys.stdout.flush()
