"""The explorer's one entrance: it hears of a scan's events and passes them to a view."""

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from html import escape
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

from tpu_magic.common.activity import Activity
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.explorer import assets, summary
from tpu_magic.explorer.board import Advice, Board, Finalists, Heading, LiveTrial, Progress, Row
from tpu_magic.explorer.feed import PageFeed
from tpu_magic.explorer.importance import rank_parameters
from tpu_magic.explorer.terminal import TerminalView

if TYPE_CHECKING:
    from tpu_magic.explorer.notebook import NotebookView

_SECONDS_BETWEEN_UPDATES = 0.5
_SECONDS_FOR_EACH_ROW = 0.0005  # An update goes over all rows, so a long scan gets fewer.


class Throttle:
    """A steady rate of updates, with a reserve for milestones.

    Updates must come from the cell's own thread, so one that is skipped waits for the next
    event, which may be a long compilation away. The reserve lets "trial 3 finished" and
    "trial 4 started" through even when they come right after an epoch.
    """

    def __init__(self, reserve: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._reserve, self._clock = reserve, clock
        self._rested_at = clock()

    def allows(self, *, milestone: bool, rows: int = 0) -> bool:
        now, pause = self._clock(), max(_SECONDS_BETWEEN_UPDATES, rows * _SECONDS_FOR_EACH_ROW)
        if self._rested_at - now > (self._reserve * pause if milestone else 0):
            return False
        self._rested_at = max(now, self._rested_at) + pause
        return True


class Explorer:
    """A scan's results, shown live or afterwards. Call it only from the cell's own thread.

    For a live scan call `show`, report events, and call `finish` however the scan ends. For a
    stored one call `finish` first. A result displays itself by calling `show` again.
    """

    def __init__(self, heading: Heading, rows: Iterable[Row] = ()) -> None:
        self._board = Board(heading, rows)
        self._view: NotebookView | TerminalView | None = None
        self._events, self._waits = Throttle(reserve=3), Throttle(reserve=16)
        self._activity: Activity | None = None  # The one on show.
        self._in_batch = False

    def show(self) -> None:
        """Display the explorer in a notebook, or text anywhere else."""
        if self._view is None and (shell := _notebook_shell()):
            from tpu_magic.explorer.notebook import NotebookView  # A script needs no widgets.

            self._view = NotebookView(self._board, shell)
        elif self._view is None:
            self._view = TerminalView(self._board)
        self._view.show()

    def replace_earlier(self) -> None:
        """Have the views of the scans that this one follows say so. Call it before `show`."""
        if _notebook_shell():
            from tpu_magic.explorer.notebook import views

            for view in list(views):
                view.give_way_if_replaced(self._board)

    def update_heading(self, **changes: Any) -> None:
        """Change fields of the heading, by their names."""
        board, direction = self._board, self._board.heading.direction
        board.heading = dataclasses.replace(board.heading, **changes)
        if board.heading.direction != direction:
            board.log += board.rows.values()  # Views must hear of their new standings.
        self._update(milestone=True)

    def note_progress(self, progress: Progress) -> None:
        self._board.progress = progress
        self._update(milestone=False)

    def trials_to_start(self) -> int | None:
        """None if the scan has no planned end."""
        board, planned = self._board, self._board.heading.planned
        return planned and max(0, planned - len(board.rows) - len(board.running))

    def trial_started(self, number: int, params: Mapping[str, Any]) -> None:
        self._board.running[number] = LiveTrial(dict(params))
        self._update(milestone=True)

    def epoch_ended(self, number: int, logs: Mapping[str, Any], evaluation: Hashable = 0) -> None:
        """`evaluation` tells the folds and repeats of a trial apart, which may run side by side."""
        if running := self._board.running.get(number):
            running.curves[evaluation].epochs.append(dict(logs))
        self._update(milestone=False)

    def evaluation_restarted(self, number: int, evaluation: Hashable) -> None:
        if running := self._board.running.get(number):
            running.curves.pop(evaluation, None)

    def evaluation_ended(self, number: int, evaluation: Hashable) -> None:
        if running := self._board.running.get(number):
            running.curves.pop(evaluation, None)
            running.evaluations_done += 1
        self._update(milestone=False)

    def trial_finished(self, row: Row) -> None:
        self._board.finish_trial(row)
        self._update(milestone=True)

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Make one update of the trials that start and end here, so the throttle drops none.

        Epochs update the view as ever, since a whole evaluation may train inside the block.
        """
        outer, self._in_batch = self._in_batch, True
        try:
            yield
        finally:
            self._in_batch = outer
        self._update(milestone=True)

    def conclude(self, confirmation: Finalists | None, advice: Advice) -> None:
        """Add what follows from all trials. Call it before `finish`."""
        self._board.confirmation, self._board.advice = confirmation, advice

    def finish(self) -> None:
        """No more will come. Trials still running were interrupted, and leave the view."""
        if self._board.finished:
            return
        self._board.finished = True
        self._board.running.clear()
        if self._view is not None:
            self._view.finish()

    def give_way_to(self, other: "Explorer") -> None:
        """Show `other` in this one's place, if this one is on show."""
        if self._view is not None:
            self._view.withdraw()
            other.show()

    def selected(self) -> list[int] | None:
        """The numbers of the trials selected in the browser, or None if there is no selection.

        It gives a notice if the browser may show another selection than the one it last reported.
        """
        return None if self._view is None else self._view.selected()

    def mimebundle(self) -> dict[str, str]:
        """The static summary, as text and as HTML."""
        return summary.as_bundle(self._board)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one file that needs no kernel and no network."""
        board = self._board
        if not isinstance(path, str | os.PathLike):
            raise TpuMagicError(f"to_html needs a file's path, such as 'scan.html', not {path!r}.")
        page = Template(assets.read("offline.html")).substitute(
            title=escape(summary.title(board)),
            style=assets.style_sheet(),
            summary=summary.as_html(board),
            # With no "<" in it, no text of a user's can end the element that holds the data.
            data=PageFeed(board).next_page(rank_parameters(board)).replace("<", "\\u003c"),
            script=assets.script("offline.js"),
        )
        target = Path(path).expanduser()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(page, encoding="utf-8")
        except OSError as error:
            raise TpuMagicError(
                f"Cannot write {target}: {error.strerror}. Give to_html the path of a file"
                " in a folder that you can write to."
            ) from error

    def _update(self, *, milestone: bool) -> None:
        if self._view is None or (milestone and self._in_batch):
            return
        activity, rows = self._board.progress.activity, len(self._board.rows)
        # No event comes during a wait, so waits have a throttle of their own. One that was
        # announced is always called off.
        is_news = activity is not self._activity and (
            activity is Activity.TRAINING or self._waits.allows(milestone=True, rows=rows)
        )
        if is_news or self._events.allows(milestone=milestone, rows=rows):
            self._activity = activity
            self._view.update()


def _notebook_shell() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return None if getattr(shell, "kernel", None) is None else shell
