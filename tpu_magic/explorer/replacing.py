"""Which views a new scan replaces. A page that is reloaded before it is saved brings them back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tpu_magic.explorer.records import Heading


class _Origin(NamedTuple):
    path: str
    cell: str
    execution: str | None


_views: list[tuple[_Origin, Callable[[], None]]] = []


def when_replaced(heading: Heading, shell: Any, tell: Callable[[], None]) -> None:
    _views.append((_origin(heading, shell), tell))


def replace_views(heading: Heading, shell: Any) -> None:
    """Tell the views of the same run, and the views that this cell showed when it ran before."""
    new = _origin(heading, shell)
    for old, tell in list(_views):
        is_rerun = old.cell == new.cell and old.execution != new.execution
        if is_rerun or (new.path and old.path == new.path):
            _views.remove((old, tell))
            tell()


def _origin(heading: Heading, shell: Any) -> _Origin:
    request = shell.get_parent()
    about = request.get("metadata", {})
    # Where the front end names no cell, the experiment's name stands for it.
    cell = about.get("cellId") or about.get("colab", {}).get("cell_id") or heading.name
    return _Origin(heading.path, cell, request.get("header", {}).get("msg_id"))
