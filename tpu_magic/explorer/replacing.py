"""Which views a new scan replaces. A page that is reloaded before it is saved brings them back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tpu_magic.explorer.board import Board


class _Origin(NamedTuple):
    board: Board
    cell: str | None
    execution: str | None


_views: list[tuple[_Origin, Callable[[Board], None]]] = []


def when_replaced(board: Board, shell: Any, tell: Callable[[Board], None]) -> None:
    _views.append((_origin(board, shell), tell))


def replace_views(board: Board, shell: Any) -> None:
    """Tell the views that this cell showed when it ran before, and those that it will complete.

    A finished scan in another cell stays true, although the new one adds to the same run.
    """
    new = _origin(board, shell)
    for old, tell in list(_views):
        is_rerun = old.cell == new.cell and old.execution != new.execution
        is_same_run = board.heading.path and old.board.heading.path == board.heading.path
        if is_rerun or (is_same_run and old.board.was_cut_short):
            _views.remove((old, tell))
            tell(board)


def _origin(board: Board, shell: Any) -> _Origin:
    request = shell.get_parent()
    about = request.get("metadata", {})
    cell = about.get("cellId") or about.get("colab", {}).get("cell_id")
    code = request.get("content", {}).get("code")  # For a front end that names no cell.
    return _Origin(board, cell or code, request.get("header", {}).get("msg_id"))
