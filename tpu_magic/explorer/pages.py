"""The feed's pages as keys of a widget's state, which stays in proportion to what is on show.

A custom message, or one key that is overwritten, would be lost on a browser that is still loading
the script, and a busy kernel cannot be asked to repeat it. So pages wait to be read, in `page_0`,
`page_1`, ... The first holds everything. Once the others outweigh it, a new one replaces them all.
`static/link.js` is the reader.
"""

from collections.abc import Callable
from typing import Any

from tpu_magic.explorer.board import Board
from tpu_magic.explorer.feed import PageFeed

_LEAST_ROOM = 200_000  # In characters. It keeps a small scan from starting afresh all the time.


class Pages:
    """`write` gives a feed's next page, which must say the `number` that it is given."""

    def __init__(self, board: Board, write: Callable[[PageFeed, int], str]) -> None:
        self._board, self._write = board, write
        self._feed = PageFeed(board)
        self._count = 0
        self._first = 0  # The number of the page in `page_0`.
        self._room = 0

    def news(self) -> dict[str, Any]:
        """The keys to change for one more page."""
        emptied = {}
        if self._room < 0:
            emptied = {f"page_{slot}": "" for slot in range(self._count - self._first)}
            self._feed, self._first = PageFeed(self._board), self._count
        page = self._write(self._feed, self._count)
        is_first = self._count == self._first
        self._room = max(len(page), _LEAST_ROOM) if is_first else self._room - len(page)
        self._count += 1
        return emptied | self._with_newest(page)

    def whole(self) -> dict[str, Any]:
        """For a browser that has nothing. It gets all as the newest page, so none need be kept."""
        if not self._count:
            return self.news()
        return self._with_newest(self._write(PageFeed(self._board), self._count - 1))

    def repeat_from(self, row: int) -> None:
        self._feed = PageFeed(self._board, row)

    def _with_newest(self, page: str) -> dict[str, Any]:
        slot = self._count - 1 - self._first
        return {f"page_{slot}": page, "page_count": self._count, "first_page": self._first}
