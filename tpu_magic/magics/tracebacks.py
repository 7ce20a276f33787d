"""Tracebacks that show the user's lines, as they would without the magic."""

from itertools import zip_longest
from types import TracebackType
from typing import Any

from tpu_magic.common.errors import TpuMagicError

# Its frame stands between the user and each error of an optimizer's arguments, and only looks on.
_ONLOOKER = "tpu_magic.fitting.ignored_decay"


def drop_our_frames(error: BaseException, notebook_globals: dict[str, Any]) -> None:
    """Unlink the frames of ours that only lead to the notebook's code, or to a refusal.

    Those below the notebook's last line stay for any other error, which may be a bug of ours.
    An interrupt keeps only the notebook's own frames: where a library was at that moment is chance.
    """
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next

    # The first entry is the frame that is handling the error, and cannot be unlinked.
    kept, below = entries[:1], entries[1:]
    dropping = isinstance(error, TpuMagicError | SyntaxError)
    if isinstance(error, KeyboardInterrupt):
        below = [entry for entry in below if entry.tb_frame.f_globals is notebook_globals]
        error.__cause__ = error.__context__ = None
    for entry in reversed(below):
        dropping |= entry.tb_frame.f_globals is notebook_globals
        looks_on = entry.tb_frame.f_globals.get("__name__") == _ONLOOKER
        if not (looks_on or (dropping and _is_ours(entry))):
            kept.insert(1, entry)
    for outer, inner in zip_longest(kept, kept[1:]):
        outer.tb_next = inner


def _is_ours(entry: TracebackType) -> bool:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] == "tpu_magic"
