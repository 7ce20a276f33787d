"""Interrupts that would be lost.

Python drops an exception that is raised in a destructor or in a callback of the garbage
collector, which JAX has. Libraries also catch everything here and there.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tpu_magic.common.patching import patched

# A signal belongs to the process, and Python handles it on the main thread.
_interrupted = threading.Event()
_RETRY_SECONDS = 0.05


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """See that an interrupt ends this block, whoever catches it first."""
    handler = signal.getsignal(signal.SIGINT)
    if not _is_main_thread() or not callable(handler):
        yield
        return
    report = sys.unraisablehook

    def remember(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except KeyboardInterrupt:
            _interrupted.set()
            raise

    def send_again(dropped: Any) -> None:
        if not issubclass(dropped.exc_type, KeyboardInterrupt):
            return report(dropped)
        # A little later, since it would be dropped in this hook too.
        threading.Timer(_RETRY_SECONDS, _signal_if_still_lost).start()

    signal.signal(signal.SIGINT, remember)
    try:
        with patched(sys, "unraisablehook", send_again):
            yield
            raise_lost_interrupt()
    finally:
        _interrupted.clear()
        signal.signal(signal.SIGINT, handler)


def raise_lost_interrupt() -> None:
    """Call it only where an interrupt that took its course would not lead."""
    if _interrupted.is_set() and _is_main_thread():
        _interrupted.clear()
        raise KeyboardInterrupt


def _signal_if_still_lost() -> None:
    if _interrupted.is_set():
        signal.raise_signal(signal.SIGINT)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
