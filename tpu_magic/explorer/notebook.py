"""The view in a notebook: three outputs, of which a reader sees either the first or the others.

1. The explorer.
2. A plain ipywidgets progress bar.
3. The static summary, which is all that a saved notebook keeps.

The explorer hides the other two once it has drawn itself. So they show wherever it cannot load,
and the kernel need not know where that is.
"""

import uuid
from html import escape
from typing import Any

import ipywidgets
from IPython.display import display

from tpu_magic.explorer import summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.pacing import Throttle

_SECONDS_BETWEEN_UPDATES = 0.5
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class NotebookView:
    def __init__(self, board: Board, shell: Any) -> None:
        self._board = board
        self._shell = shell
        self._fallback_class = f"tpu-magic-fallback-{uuid.uuid4().hex}"
        self._widget = _explorer_widget(board, self._fallback_class)
        self._progress = None if board.finished else _Progress(self._fallback_class)
        self._throttle = Throttle(_SECONDS_BETWEEN_UPDATES)
        self._live_summary: Any = None
        self._summarised: tuple[Any, ...] = ()
        self._shown_in: str | None = None

    def show(self) -> None:
        cell = self._shell.get_parent().get("header", {}).get("msg_id")
        is_last_expression = getattr(self._shell.displayhook, "msg", None) is not None
        if is_last_expression and cell == self._shown_in:
            return  # A cell that ends in `talos.Scan(...)` has shown its result already.
        self._shown_in = cell
        if self._widget is not None:
            data, metadata = self._widget._repr_mimebundle_()
            _display_widget(data[_WIDGET_VIEW], metadata)
        if self._progress is None or self._board.finished:
            display(self._summary(), raw=True)
            return
        self._progress.update(self._board)
        _display_widget({"version_major": 2, "version_minor": 0, "model_id": self._progress.id}, {})
        self._live_summary = display(self._summary(), raw=True, display_id=True)

    def update(self, *, milestone: bool) -> None:
        if self._throttle.allows(milestone=milestone):
            self._send()

    def finish(self) -> None:
        self._send()

    def selected(self) -> list[int] | None:
        return None if self._widget is None else self._widget.selected()

    def _send(self) -> None:
        board = self._board
        news = (len(board.log), board.heading, board.finished)
        if self._live_summary is not None and news != self._summarised:
            self._summarised = news
            self._live_summary.update(self._summary(), raw=True)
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
        planned = board.heading.planned
        self._bar.value = len(board.rows) / planned if planned else float(board.finished)
        self._text.value = escape(summary.progress(board))


def _explorer_widget(board: Board, fallback_class: str) -> Any:
    try:
        from tpu_magic.explorer.widget import ExplorerWidget
    except ModuleNotFoundError as error:
        if error.name != "anywidget":
            raise
        return None
    return ExplorerWidget(board, fallback_class)


def _display_widget(view: dict[str, Any], metadata: dict[str, Any]) -> None:
    # Where no widget can be drawn the summary speaks, so there is no "HBox(children=...)" to save.
    display({_WIDGET_VIEW: view, "text/html": "", "text/plain": ""}, metadata=metadata, raw=True)
