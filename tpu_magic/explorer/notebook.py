"""The view in a notebook: three outputs, of which a reader sees either the first or the others.

1. The explorer.
2. A plain ipywidgets progress bar, while the scan runs.
3. The static summary, which is all that a saved notebook keeps.

The explorer hides the other two once it has drawn itself. So they show wherever it cannot load,
and the kernel need not know where that is.
"""

import json
import time
import uuid
import weakref
from contextlib import ExitStack
from html import escape
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import DisplayHandle, display

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.common.patching import patched
from tpu_magic.explorer import assets, summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.feed import PageFeed
from tpu_magic.explorer.importance import Importance, obstacle, rank_parameters
from tpu_magic.explorer.selection import Selection

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/html": "", "text/plain": ""}
views: list["NotebookView"] = []  # A page that is reloaded before it is saved brings them back.

_LEAST_ROOM = 200_000  # In characters. It keeps a small scan from starting afresh all the time.
_RANKING_SHARE = 0.015  # Of the scan's time, for ranking its parameters.
_RANKING_SECONDS = 0.3  # A guess, until one ranking has been timed.
_NOT_REPORTED = (
    "The selection cannot be known yet, as the explorer has not reported it since the scan ended, "
    "so this gives {}. Run this cell again for what is on screen."
)


class NotebookView:
    def __init__(self, board: Board, shell: Any) -> None:
        self._board, self._shell = board, shell
        self._fallback_class = f"tpu-magic-fallback-{uuid.uuid4().hex}"
        self._widget: Any = ExplorerWidget(board, self._fallback_class)
        self._bar, self._bar_text = ipywidgets.FloatProgress(max=1), ipywidgets.HTML()
        self._box = ipywidgets.HBox([self._bar, self._bar_text]).add_class(self._fallback_class)
        self._outputs: dict[str, DisplayHandle] = {}
        self._summarised: tuple[int, object] = (0, None)
        self._cell, self._execution = _running_cell(shell)
        self._shown_in: tuple[str, str] | None = None
        self._was_cleared = False
        self._successor: Board | None = None  # The scan that took its place on the page.
        views.append(self)

    def show(self) -> None:
        if (cell := _running_cell(self._shell)) != self._shown_in:
            self._shown_in = cell
            self._watch_for_clearing()
        elif not self._was_cleared:
            if getattr(self._shell.displayhook, "msg", None) is not None:
                return  # A cell that ends in `talos.Scan(...)` has shown its result already.
            self.withdraw()  # It moves to where `display` asks for it.
        self._display()

    def update(self) -> None:
        board = self._board
        rows, heading = self._summarised
        if self._was_cleared:
            self._display()
        elif board.finished or rows != len(board.log) or heading is not board.heading:
            self._outputs["summary"].update(self._summary(), raw=True)
        self._summarised = (len(board.log), board.heading)
        self._update_bar()
        self._widget.send_news()

    def finish(self) -> None:
        if progress := self._outputs.pop("progress", None):
            progress.update(_NOTHING, raw=True)
        self.update()

    def withdraw(self) -> None:
        for output in self._outputs.values():
            output.update(_NOTHING, raw=True)

    def selected(self) -> list[int] | None:
        if self._successor is not None and self._successor.was_cut_short:
            raise TpuMagicError(
                "This is the result of an earlier scan: its cell ran again, and stopped before it "
                "gave a new one. Run that cell to its end, or display this result to select in it."
            )
        return self._widget.selected()

    def give_way_if_replaced(self, new: Board) -> None:
        """A scan replaces what its cell showed when it ran before, and a view that it completes.

        A finished scan in another cell stays true, although the new one adds to the same run.
        """
        (cell, execution), old = _running_cell(self._shell), self._board
        is_rerun = self._cell == cell and self._execution != execution
        is_same_run = new.heading.path and old.heading.path == new.heading.path
        if is_rerun or (is_same_run and old.was_cut_short):
            views.remove(self)
            self._successor, self._widget.is_replaced = new, True

    def _display(self) -> None:
        self._successor, self._was_cleared = None, False
        self._widget.note_display()
        data, metadata = self._widget._repr_mimebundle_()
        self._outputs = {"explorer": _display_widget(data[_WIDGET_VIEW], metadata)}
        if not self._board.finished:
            self._update_bar()
            view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
            self._outputs["progress"] = _display_widget(view, {})
        self._outputs["summary"] = display(self._summary(), raw=True, display_id=True)

    def _update_bar(self) -> None:
        self._bar.value = self._board.share_done() if self._board.heading.planned else 0
        self._bar_text.value = escape(summary.progress(self._board))

    def _summary(self) -> dict[str, str]:
        return summary.as_bundle(self._board, self._fallback_class)

    def _watch_for_clearing(self) -> None:
        """Note each `clear_output()` until the cell ends, as a model function may call it."""
        shell = self._shell
        clear_output, enter = shell.display_pub.clear_output, ipywidgets.Output.__enter__
        entered: weakref.WeakSet[ipywidgets.Output] = weakref.WeakSet()

        def note_entry(output: ipywidgets.Output) -> Any:
            entered.add(output)
            return enter(output)

        def note_clearing(*args: Any, **kwargs: Any) -> None:
            # Inside `with ipywidgets.Output():`, only that widget is cleared.
            self._was_cleared |= not any(output.msg_id for output in entered)
            clear_output(*args, **kwargs)

        def stop(_result: object) -> None:
            patches.close()

        patches = ExitStack()
        patches.enter_context(patched(shell.display_pub, "clear_output", note_clearing))
        patches.enter_context(patched(ipywidgets.Output, "__enter__", note_entry))
        shell.events.register("post_run_cell", stop)
        patches.callback(shell.events.unregister, "post_run_cell", stop)


def _running_cell(shell: Any) -> tuple[str, str]:
    """What tells the cell from others, and this execution of it from its others."""
    request = shell.get_parent()
    about = request.get("metadata", {})
    cell = about.get("cellId") or about.get("colab", {}).get("cell_id")
    code = request.get("content", {}).get("code")  # For a front end that names no cell.
    return cell or code, request.get("header", {}).get("msg_id")


def _display_widget(view: dict[str, Any], metadata: dict[str, Any]) -> DisplayHandle:
    # Where no widget can be drawn the summary speaks, so there is no "HBox(children=...)" to save.
    return display({_WIDGET_VIEW: view, **_NOTHING}, metadata=metadata, raw=True, display_id=True)


class ExplorerWidget(anywidget.AnyWidget):
    """The carrier of the feed's pages to the browser, and of the selection back.

    A custom message, or one key that is overwritten, would be lost on a browser that is still
    loading the script, and a busy kernel cannot be asked to repeat it. So pages wait to be read, in
    the keys `page_0`, `page_1`, ... of the state. The first holds everything. Once the others
    outweigh it, a new one replaces them all, to bound the state. `static/link.js` is the reader.
    """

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
