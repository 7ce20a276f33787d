"""Saying each change once, and recording it for whoever keeps the books."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tpu_magic.errors import TpuMagicWarning

_said: ContextVar[set[str] | None] = ContextVar("said", default=None)
_records: ContextVar[tuple[list[str], ...]] = ContextVar("records", default=())


def notify(message: str) -> None:
    """Record `message`, and warn of it unless this `saying_once` block already has."""
    for record in _records.get():
        if message not in record:
            record.append(message)
    said = _said.get()
    if said is not None:
        if message in said:
            return
        said.add(message)
    # No file or line: a notice is about the user's cell, not about the code that noticed.
    warnings.warn_explicit(message, TpuMagicWarning, filename="tpu_magic", lineno=0)


@contextmanager
def saying_once() -> Iterator[None]:
    """Warn of each message once in this block. A nested block shares the outer one's memory."""
    said = _said.get()
    token = _said.set(set() if said is None else said)
    try:
        yield
    finally:
        _said.reset(token)


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the distinct messages of this block, those not shown again included."""
    record: list[str] = []
    token = _records.set((*_records.get(), record))
    try:
        yield record
    finally:
        _records.reset(token)
