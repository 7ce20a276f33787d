"""Wording notices, saying each once, and recording them for whoever keeps the books."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from tpu_magic.common.errors import TpuMagicWarning
from tpu_magic.common.patching import patched, setting
from tpu_magic.common.process import process_state

_said: ContextVar[set[str] | None] = ContextVar("said", default=None)
_records: ContextVar[tuple[list[str], ...]] = ContextVar("records", default=())
_is_muted: ContextVar[bool] = ContextVar("is muted", default=False)


class _Information(str):
    """A recorded message that needs no action."""


def notify(message: str) -> None:
    """Warn of something that the user may have to act on."""
    _say(message, lambda *_: f"Warning: {message}\n")


def inform(message: str) -> None:
    """Give plain information. It can be caught like a warning, but shows as ordinary output."""

    def show(*_: object) -> str:
        print(message, flush=True)
        return ""

    _say(_Information(message), show)


def notify_once_per_process(message: str, say: Callable[[str], None] = notify) -> None:
    said = process_state().setdefault("said", set())
    if message not in said:
        said.add(message)
        say(message)


def say_again(message: str) -> None:
    """Say what another process or a muted block has recorded, as the same kind of notice."""
    (inform if isinstance(message, _Information) else notify)(message)


def _say(message: str, formatter: Callable[..., str]) -> None:
    """Record `message`, and show it unless this `saying_once` block already has."""
    for record in _records.get():
        if message not in record:
            record.append(message)
    if _is_muted.get():
        return
    said = _said.get()
    if said is not None:
        if message in said:
            return
        said.add(message)
    # Python formats only the warnings that no filter drops and no `catch_warnings` collects.
    with patched(warnings, "formatwarning", formatter):
        warnings.warn_explicit(message, TpuMagicWarning, filename="tpu_magic", lineno=0)


def saying_once() -> AbstractContextManager[object]:
    """Warn of each message once in this block. A nested block shares the outer one's memory."""
    said = _said.get()
    return setting(_said, set() if said is None else said)


def muted() -> AbstractContextManager[object]:
    """Only record the messages of this block, for `say_again` to show if they still hold."""
    return setting(_is_muted, True)


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the distinct messages of this block, those not shown again included."""
    record: list[str] = []
    with setting(_records, (*_records.get(), record)):
        yield record


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
