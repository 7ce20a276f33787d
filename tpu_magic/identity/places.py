"""Names for paths that hold on another machine, whose home and temporary folders are others."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

_PROBES = 16
_LIKE_A_PATH = re.compile(r"/|\.[\w-]+$")  # Asking the disk about each word of a corpus is slow.


class Places:
    """Names /root/a.csv "~/a.csv", and /tmp/tmpx7k2m9qa/b.csv "<temporary 1>/b.csv".

    The folders of `mkdtemp` are numbered in the order in which the notebook's values name them.
    """

    def __init__(self) -> None:
        temporary = tempfile.gettempdir()
        self._folders = {"~": os.path.expanduser("~"), "<temporary>": temporary}
        self._made = re.compile(re.escape(os.path.join(temporary, "tmp")) + r"[a-z0-9_]{8}\b")
        self._working = os.getcwd()

    def portable(self, text: str) -> str:
        """Any text, with the folder that it starts with replaced."""
        if not os.path.isabs(text):
            return text
        if (made := self._made.match(text)) and made[0] not in self._folders.values():
            self._folders[f"<temporary {len(self._folders) - 1}>"] = made[0]
        return _shortened(text, self._folders)

    def name_of(self, path: str) -> str:
        """The name of an absolute path. It is relative inside the working directory."""
        return _shortened(path, self._folders | {".": self._working}).removeprefix("./")

    def path_of(self, name: str) -> str:
        first, _, rest = name.partition("/")
        if first in self._folders:
            return os.path.join(self._folders[first], rest)
        return os.path.join(self._working, name)


def files_among(items: Sequence[Any]) -> list[str]:
    """The absolute paths of the files that the items name.

    Of a long list a few are tried first, because most long lists of text are no paths.
    """
    if not any(map(_is_file, items[:: max(1, len(items) // _PROBES)])):
        return []
    return [os.path.abspath(os.fsdecode(item)) for item in items if _is_file(item)]


def _is_file(item: Any) -> bool:
    is_text = isinstance(item, str | bytes | PurePath)
    return is_text and bool(_LIKE_A_PATH.search(os.fsdecode(item))) and os.path.isfile(item)


def _shortened(path: str, folders: dict[str, str]) -> str:
    holding = [name for name, one in folders.items() if (path + os.sep).startswith(one + os.sep)]
    if not holding:
        return path
    name = max(holding, key=lambda each: len(folders[each]))
    return name + path.removeprefix(folders[name]).replace(os.sep, "/")
