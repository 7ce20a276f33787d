"""The view in a notebook: three outputs, of which a reader sees either the first or the others.

1. The explorer.
2. A plain ipywidgets progress bar, while the scan runs.
3. The static summary, which is all that a saved notebook keeps.

The explorer hides the other two once it has drawn itself. So they show wherever it cannot load,
and the kernel need not know where that is.
"""

import uuid
import weakref
from contextlib import ExitStack
from html import escape
from typing import Any

import ipywidgets
from IPython.display import DisplayHandle, display

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.patching import patched
from tpu_magic.explorer import summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.widget import ExplorerWidget

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/html": "", "text/plain": ""}
views: list["NotebookView"] = []  # A page that is reloaded before it is saved brings them back.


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
