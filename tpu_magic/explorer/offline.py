"""The explorer as one HTML file that needs no kernel and no network."""

import os
from html import escape
from pathlib import Path
from string import Template

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.explorer import assets, sentences, summary
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.feed import PageFeed
from tpu_magic.explorer.importance import rank_parameters


def write_page(board: Board, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TpuMagicError(f"to_html needs a file's path, such as 'scan.html', not {path!r}.")
    page = Template(assets.read("offline.html")).substitute(
        title=escape(sentences.title(board)),
        style=assets.style_sheet(),
        summary=summary.as_html(board),
        # With no "<" in it, no text of a user's can end the element that holds the data.
        data=PageFeed(board).next_page(rank_parameters(board)).replace("<", "\\u003c"),
        script=assets.script("offline.js"),
    )
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8")
    except OSError as error:
        raise TpuMagicError(
            f"Cannot write {target}: {error.strerror}. Give to_html the path of a file"
            " in a folder that you can write to."
        ) from error
