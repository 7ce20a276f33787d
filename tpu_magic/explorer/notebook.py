"""The view in a notebook: three outputs, of which a reader sees either the first or the others.

1. The explorer.
2. A plain ipywidgets progress bar, while the scan runs.
3. The static summary, which is all that a saved notebook keeps.

The explorer hides the other two once it has drawn itself. So they show wherever it cannot load,
and the kernel need not know where that is.
"""

import uuid
from html import escape
from typing import Any

import ipywidgets
from IPython.display import DisplayHandle, display

from tpu_magic.common.activity import Activity
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.explorer import sentences, summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.clearing import ClearWatch
from tpu_magic.explorer.pacing import Throttle
from tpu_magic.explorer.replacing import when_replaced

_SECONDS_BETWEEN_UPDATES = 0.5
_WAITS_IN_RESERVE = 16
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/html": "", "text/plain": ""}


class NotebookView:
    def __init__(self, board: Board, shell: Any) -> None:
        self._board = board
        self._shell = shell
        self._fallback_class = f"tpu-magic-fallback-{uuid.uuid4().hex}"
        self._widget = _explorer_widget(board, self._fallback_class)
        self._successor: Board | None = None  # The scan that took its place on the page.
        when_replaced(board, shell, self._give_way)
        self._progress = None if board.finished else _Progress(self._fallback_class)
        self._throttle = Throttle(_SECONDS_BETWEEN_UPDATES)
        self._waits = Throttle(_SECONDS_BETWEEN_UPDATES, _WAITS_IN_RESERVE)
        self._activity: Activity | None = None  # The one on show.
        self._outputs: dict[str, DisplayHandle] = {}
        self._summarised: tuple[int, object] = (0, None)
        self._shown_in: str | None = None
        self._watch: ClearWatch | None = None

    def show(self) -> None:
        cell = self._shell.get_parent().get("header", {}).get("msg_id")
        if self._watch is None or cell != self._shown_in:
            self._shown_in, self._watch = cell, ClearWatch(self._shell)
        elif not self._watch.cleared:
            if getattr(self._shell.displayhook, "msg", None) is not None:
                return  # A cell that ends in `talos.Scan(...)` has shown its result already.
            self.withdraw()  # It moves to where `display` asks for it.
        self._display()

    def update(self, *, milestone: bool) -> None:
        activity = self._board.progress.activity
        # No event comes during a wait, so waits have a throttle of their own. One that was
        # announced is always called off.
        is_news = activity is not self._activity and (
            activity is Activity.TRAINING or self._waits.allows(milestone=True)
        )
        if is_news or self._throttle.allows(milestone=milestone):
            self._send()

    def finish(self) -> None:
        if progress := self._outputs.pop("progress", None):
            progress.update(_NOTHING, raw=True)
        self._send()

    def add_conclusions(self) -> None:
        self._send()

    def withdraw(self) -> None:
        for output in self._outputs.values():
            output.update(_NOTHING, raw=True)

    def selected(self) -> list[int] | None:
        if self._successor is not None and self._successor.was_cut_short:
            raise TpuMagicError(
                "This is the result of an earlier scan: its cell ran again, and stopped before it "
                "gave a new one. Run that cell to its end, or display this result to select in it."
            )
        return None if self._widget is None else self._widget.selected()

    def _give_way(self, successor: Board) -> None:
        self._successor = successor
        if self._widget is not None:
            self._widget.is_replaced = True

    def _display(self) -> None:
        self._outputs, self._successor = {}, None
        if self._watch is not None:
            self._watch.cleared = False
        if self._widget is not None:
            self._widget.note_display()
            data, metadata = self._widget._repr_mimebundle_()
            self._outputs["explorer"] = _display_widget(data[_WIDGET_VIEW], metadata)
        if self._progress is not None and not self._board.finished:
            self._progress.update(self._board)
            view = {"version_major": 2, "version_minor": 0, "model_id": self._progress.id}
            self._outputs["progress"] = _display_widget(view, {})
        self._outputs["summary"] = display(self._summary(), raw=True, display_id=True)

    def _send(self) -> None:
        board = self._board
        rows, heading = self._summarised
        if self._watch is not None and self._watch.cleared:
            self._display()
        elif board.finished or rows != len(board.log) or heading is not board.heading:
            self._outputs["summary"].update(self._summary(), raw=True)
        self._summarised, self._activity = (len(board.log), board.heading), board.progress.activity
        if self._progress is not None:
            self._progress.update(board)
        if self._widget is not None:
            self._widget.send_news()

    def _summary(self) -> dict[str, str]:
        return summary.as_bundle(self._board, self._fallback_class)


class _Progress:
    def __init__(self, css_class: str) -> None:
        self._bar = ipywidgets.FloatProgress(max=1)
        self._text = ipywidgets.HTML()
        box = ipywidgets.HBox([self._bar, self._text])
        box.add_class(css_class)
        self.id = box.model_id

    def update(self, board: Board) -> None:
        self._bar.value = board.share_done() if board.heading.planned else float(board.finished)
        self._text.value = escape(sentences.progress(board))


def _explorer_widget(board: Board, fallback_class: str) -> Any:
    try:
        from tpu_magic.explorer.widget import ExplorerWidget
    except ModuleNotFoundError as error:
        if error.name != "anywidget":
            raise
        return None
    return ExplorerWidget(board, fallback_class)


def _display_widget(view: dict[str, Any], metadata: dict[str, Any]) -> DisplayHandle:
    # Where no widget can be drawn the summary speaks, so there is no "HBox(children=...)" to save.
    return display({_WIDGET_VIEW: view, **_NOTHING}, metadata=metadata, raw=True, display_id=True)
