"""The anywidget: it carries the feed's pages to the browser, and the selection back.

A custom message, or one key that is overwritten, would be lost on a browser that is still loading
the script, and a busy kernel cannot be asked to repeat it. So pages wait to be read, in the keys
`page_0`, `page_1`, ... of the state. The first holds everything. Once the others outweigh it, a new
one replaces them all, so the state stays in proportion. `static/link.js` is the reader.
"""

import json
import time
from typing import Any

import anywidget
import traitlets

from tpu_magic.common.notices import inform, notify
from tpu_magic.explorer import assets, summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.feed import PageFeed
from tpu_magic.explorer.importance import Importance, obstacle, rank_parameters
from tpu_magic.explorer.selection import Selection

_LEAST_ROOM = 200_000  # In characters. It keeps a small scan from starting afresh all the time.
_RANKING_SHARE = 0.015  # Of the scan's time, for ranking its parameters.
_RANKING_SECONDS = 0.3  # A guess, until one ranking has been timed.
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
        self._feed = PageFeed(board)
        self._page_count = 0
        self._first_page = 0  # The number of the page in `page_0`.
        self._room = 0
        self._importance = Importance(note="The ranking comes when the kernel has a moment.")
        self._rows_ranked = 0
        self._rank_at = time.monotonic() + _RANKING_SECONDS / _RANKING_SHARE
        super().__init__(fallback_class=fallback_class)
        self.on_msg(self._answer)

    def send_news(self) -> None:
        if self._importance_is_stale() and time.monotonic() > self._rank_at:
            self._rank()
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
            return self._add_page()
        state: dict[str, Any] = super().get_state(key, drop_defaults)
        if key is not None:
            return state
        if not self._page_count:
            return state | self._add_page()
        # A browser that has nothing gets all as the newest page, so none need be kept.
        return state | self._as_newest(self._page(PageFeed(self._board)))

    def _add_page(self) -> dict[str, Any]:
        """The keys to change for one more page."""
        emptied = {}
        if self._room < 0:
            emptied = {f"page_{slot}": "" for slot in range(self._page_count - self._first_page)}
            self._feed, self._first_page = PageFeed(self._board), self._page_count
        is_first = self._page_count == self._first_page
        self._page_count += 1
        page = self._page(self._feed)
        self._room = max(len(page), _LEAST_ROOM) if is_first else self._room - len(page)
        return emptied | self._as_newest(page)

    def _as_newest(self, page: str) -> dict[str, Any]:
        count, first = self._page_count, self._first_page
        return {f"page_{count - 1 - first}": page, "page_count": count, "first_page": first}

    def _page(self, feed: PageFeed) -> str:
        board = self._board
        return feed.next_page(
            obstacle(board) or self._importance,
            # A ranking that a short scan could not afford is left for the browser to ask for.
            importance_due=board.finished and self._importance_is_stale(),
            # For a page that has missed the summary's last update, and would save an older one.
            summary=summary.as_bundle(board, self.fallback_class) if board.finished else None,
            number=self._page_count - 1,
        )

    def _answer(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        match request:
            case {"kind": "rank"} if self._importance_is_stale():
                self._rank()
                self.send_news()
            case {"kind": "catch up", "rows": rows}:
                self._feed = PageFeed(self._board, rows)
                self.send_news()
            case {"kind": "selection", "report": report}:
                known = json.loads(self.selection) or report
                if (report["stamp"], report["final"]) >= (known["stamp"], known["final"]):
                    self.selection = json.dumps(report)
            # Word of an earlier display may have waited behind the cell that made a new one.
            case {"kind": "presence", "present": present, "display": self.display_count}:
                self.is_hidden = not present

    def _rank(self) -> None:
        started = time.monotonic()
        self._importance = rank_parameters(self._board)
        self._rows_ranked = len(self._board.log)
        self._rank_at = started + (time.monotonic() - started) / _RANKING_SHARE

    def _importance_is_stale(self) -> bool:
        return self._rows_ranked != len(self._board.log) and not obstacle(self._board)
