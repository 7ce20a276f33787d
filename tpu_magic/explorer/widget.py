"""The anywidget: it carries pages to the browser, and the selection back."""

import json
import sys
from typing import Any

import anywidget
import traitlets

from tpu_magic.common.notices import inform, notify
from tpu_magic.explorer import assets, summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.feed import PageFeed
from tpu_magic.explorer.importance import Importance, obstacle, rank_parameters
from tpu_magic.explorer.pacing import Budget
from tpu_magic.explorer.pages import Pages
from tpu_magic.explorer.selection import Selection

_RANKING_SHARE = 0.015
_RANKING_SECONDS = 0.15  # A guess, until one ranking has been timed.
_IMPORT_SECONDS = 0.25
_UNRANKED = Importance(note="The ranking comes when the kernel has a moment.")
_NOT_REPORTED = (
    "The selection cannot be known yet, as the explorer has not reported it since the scan ended, "
    "so this gives {}. Run this cell again for what is on screen."
)


class ExplorerWidget(anywidget.AnyWidget):
    _esm = assets.script("widget.js")
    style_sheet = traitlets.Unicode(assets.style_sheet()).tag(sync=True)
    fallback_class = traitlets.Unicode().tag(sync=True)
    """What bears this CSS class is hidden for as long as the explorer is on the page."""
    selection = traitlets.Unicode("null").tag(sync=True)
    """The newest report of any browser tab, as JSON, which the other tabs follow.

    It has the `choices`, the `rule` that they amount to or else null, a `stamp` that orders the
    choices of all tabs, and whether it is `final`: made when the tab had the whole scan.
    """
    display_count = traitlets.Int().tag(sync=True)
    is_hidden = traitlets.Bool().tag(sync=True)
    """Whether its output was cleared since it was last displayed."""
    is_replaced = traitlets.Bool().tag(sync=True)

    def __init__(self, board: Board, fallback_class: str) -> None:
        self._board = board
        self._was_live = not board.finished
        self._summary_class = fallback_class
        self._pages = Pages(board, self._page)
        self._importance = obstacle(board) or _UNRANKED
        self._ranked: tuple[Any, ...] | None = None
        importing = 0 if "sklearn.ensemble" in sys.modules else _IMPORT_SECONDS
        self._budget = Budget(_RANKING_SHARE, _RANKING_SECONDS + importing)
        super().__init__(fallback_class=fallback_class)
        self.on_msg(self._answer)

    def send_news(self) -> None:
        if refusal := obstacle(self._board):
            self._importance = refusal
        elif self._importance_is_stale() and self._budget.affords():
            self._rank()
        elif self._ranked is None or self._ranked[0] != self._goal():
            self._importance = _UNRANKED
        self.send_state("page_count")

    def note_display(self) -> None:
        self.display_count += 1
        self.is_hidden = False

    def selected(self) -> list[int] | None:
        report = json.loads(self.selection)
        # Clicks wait behind every cell that was started before them.
        if report is None and self._was_live and not self.is_hidden:
            inform(_NOT_REPORTED.format("all rows"))
        if report is None or report["rule"] is None:
            return None
        if self.is_hidden:
            inform(
                "This gives all rows, as the explorer's output was cleared. Display the result "
                "to get its selection back."
            )
            return None
        selection = Selection(report["rule"], self._board)
        if not report["final"] and selection.has_idle_term():
            notify(_NOT_REPORTED.format("an earlier one"))
        return selection.numbers()

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
        if key == "page_count":
            return self._pages.news()
        state: dict[str, Any] = super().get_state(key, drop_defaults)
        return state | self._pages.whole() if key is None else state

    def _page(self, feed: PageFeed, number: int) -> str:
        # A ranking that a short scan could not afford is left for the browser to ask for.
        due = self._board.finished and self._importance_is_stale()
        # For a page that has missed the last update of the summary, and would save an older one.
        final = (
            summary.as_bundle(self._board, self._summary_class) if self._board.finished else None
        )
        return feed.next_page(self._importance, importance_due=due, summary=final, number=number)

    def _answer(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        match request:
            case {"kind": "rank"} if self._importance_is_stale():
                self._rank()
                self.send_news()
            case {"kind": "catch up", "rows": rows}:
                self._pages.repeat_from(rows)
                self.send_news()
            case {"kind": "selection", "report": report}:
                known = json.loads(self.selection) or report
                if (report["stamp"], report["final"]) >= (known["stamp"], known["final"]):
                    self.selection = json.dumps(report)
            # Word of an earlier display may have waited behind the cell that made a new one.
            case {"kind": "presence", "present": present, "display": self.display_count}:
                self.is_hidden = not present

    def _rank(self) -> None:
        with self._budget.spending():
            self._importance = rank_parameters(self._board)
        self._ranked = (self._goal(), len(self._board.log))

    def _importance_is_stale(self) -> bool:
        return self._ranked != (self._goal(), len(self._board.log)) and not obstacle(self._board)

    def _goal(self) -> str | None:
        return self._board.heading.metric
