"""The explorer's one entrance: it hears of a scan's events and passes them to a view."""

import dataclasses
import os
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from tpu_magic.explorer import summary
from tpu_magic.explorer.board import Board, LiveTrial
from tpu_magic.explorer.records import Advice, Finalists, Heading, Progress, Row
from tpu_magic.explorer.replacing import replace_views


class _View(Protocol):
    def show(self) -> None: ...
    def update(self, *, milestone: bool) -> None: ...
    def finish(self) -> None: ...
    def add_conclusions(self) -> None: ...
    def withdraw(self) -> None: ...
    def selected(self) -> list[int] | None: ...


class Explorer:
    """A scan's results, shown live or afterwards. Call it only from the cell's own thread.

    For a live scan call `show`, report events, and call `finish` however the scan ends. For a
    stored one call `finish` first. A result displays itself by calling `show` again.
    """

    def __init__(self, heading: Heading, rows: Iterable[Row] = ()) -> None:
        self._board = Board(heading, rows)
        self._view: _View | None = None
        self._in_batch = False

    def show(self) -> None:
        """Display the explorer in a notebook, or text anywhere else."""
        if self._view is None:
            self._view = _view_for_this_process(self._board)
        self._view.show()

    def replace_earlier(self) -> None:
        """Have the views of the scans that this one follows say so. Call it before `show`."""
        if shell := _notebook_shell():
            replace_views(self._board, shell)

    def update_heading(self, **changes: Any) -> None:
        """Change fields of the heading, by their names."""
        self._board.set_heading(dataclasses.replace(self._board.heading, **changes))
        self._update(milestone=True)

    def note_progress(self, progress: Progress) -> None:
        self._board.progress = progress
        self._update(milestone=False)

    def trials_to_start(self) -> int | None:
        """None if the scan has no planned end."""
        return self._board.trials_to_start()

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
        """Add what follows from all trials."""
        self._board.confirmation, self._board.advice = confirmation, advice
        if self._board.finished and self._view is not None:
            self._view.add_conclusions()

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
        from tpu_magic.explorer.offline import write_page

        write_page(self._board, path)

    def _update(self, *, milestone: bool) -> None:
        if self._view is not None and not (milestone and self._in_batch):
            self._view.update(milestone=milestone)


def _notebook_shell() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return None if getattr(shell, "kernel", None) is None else shell


def _view_for_this_process(board: Board) -> _View:
    # Imported here, so that a script does not pay for widgets, nor a notebook for a text bar.
    if shell := _notebook_shell():
        from tpu_magic.explorer.notebook import NotebookView

        return NotebookView(board, shell)
    from tpu_magic.explorer.terminal import TerminalView

    return TerminalView(board)
