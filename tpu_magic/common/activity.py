"""What a scan is busy with, told by the code that is about to block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import Enum

from tpu_magic.common.patching import setting


class Activity(Enum):
    """What the cell's thread spends its time on. Outside every `doing` block, it is training.

    Colab shows no update from another thread, so the word must be out before the wait begins:

        if not compiled.done():
            with doing(Activity.COMPILING):
                compiled.result()
    """

    TRAINING = "training"
    COMPILING = "compiling"
    COMPUTING_FEATURES = "computing features"
    WAITING_FOR_DATA = "waiting for data"


_current = ContextVar("activity", default=Activity.TRAINING)
_listener: ContextVar[tuple[Callable[[Activity], object], int] | None] = ContextVar(
    "activity listener", default=None
)


@contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Blocks may nest. On another thread than the listener's, nobody hears of them."""
    outer = _current.get()
    try:
        _change_to(activity)
        yield
    finally:
        _change_to(outer)


def reporting_to(listener: Callable[[Activity], object]) -> AbstractContextManager[object]:
    """Have `listener` hear of each change of activity in this block."""
    return setting(_listener, (listener, threading.get_ident()))


def _change_to(activity: Activity) -> None:
    if activity is not _current.get():
        _current.set(activity)
        if (found := _listener.get()) and found[1] == threading.get_ident():
            found[0](activity)
