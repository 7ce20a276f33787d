"""Keeping one evaluation's `x_train /= 255` from the next, which is handed the same arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from tpu_magic.common.notices import inform, notify
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.isolation.copying import Copies

ARGUMENT_NAMES = ("x_train", "y_train", "x_val", "y_val")
_MOST_COPIED_BYTES = 256 << 20


class _CopiedArguments(Copies):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__(_MOST_COPIED_BYTES)
        self._arguments = arguments  # Held, so that their ids stay their own.
        for name, value in zip(ARGUMENT_NAMES, arguments, strict=True):
            self._add_nested(name, value)

    def _add_nested(self, name: str, value: Any) -> None:
        self.add(name, value)
        if isinstance(value, dict | list | tuple):
            for part in value.values() if isinstance(value, dict) else value:
                self._add_nested(name, part)


class SharedData:
    """`takes_turns` says that no evaluation goes on beside one that has changed the data."""

    def __init__(self, *, takes_turns: bool = True) -> None:
        self._takes_turns = takes_turns
        self._in_use: WeakValueDictionary[tuple[int, ...], Copies] = WeakValueDictionary()
        self._last: Copies | None = None  # Held, as the next call is likely to need them.

    @contextmanager
    def lent(self, arguments: Arguments) -> Iterator[None]:
        """Undo what the block changes in place, and say so."""
        key = tuple(map(id, arguments))
        copies = self._in_use.get(key) or _CopiedArguments(arguments)
        self._last = self._in_use[key] = copies
        try:
            yield
        finally:
            changed = copies.restore()
            if leaked := [one for one in changed if not (one.is_whole and self._takes_turns)]:
                notify(
                    f"The model function changes `{leaked[0].name}` in place, so other trials "
                    "get changed data. Change a copy, as `x = x / 255` does."
                )
            elif changed:
                inform(
                    f"The model function changes `{changed[0].name}` in place. Each call gets "
                    "the original values."
                )
