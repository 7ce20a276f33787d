"""Keeping one evaluation's `x_train /= 255` from the next, which is handed the same arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd

from tpu_magic.common.notices import inform, notify
from tpu_magic.data.arrays import is_sparse
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.isolation.saved_values import (
    Saved,
    saved_array,
    saved_collection,
    saved_frame,
    saved_mapping,
    saved_sparse,
)

ARGUMENT_NAMES = ("x_train", "y_train", "x_val", "y_val")
_MOST_COPIED_BYTES = 256 << 20
_SAMPLED_ROWS = 100


class _Copies:
    def __init__(self, arguments: Arguments) -> None:
        self.whole: list[Saved] = []
        self.samples: list[Saved] = []  # Of what is too large to copy.
        self._arguments = arguments  # Held, so that their ids stay their own.
        self._room = _MOST_COPIED_BYTES
        for name, value in zip(ARGUMENT_NAMES, arguments, strict=True):
            self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, pd.DataFrame | pd.Series):
            self._add_frame(name, value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            if self._has_room(value.nbytes):
                self.whole.append(saved_array(name, value))
            else:
                self.samples.append(saved_array(name, value[_some_rows(value)]))
        elif is_sparse(value):
            if self._has_room(value.data.nbytes + value.indices.nbytes):
                self.whole.append(saved_sparse(name, value))
            else:
                self.samples.append(saved_sparse(name, value, _some_rows(value)))
        elif isinstance(value, dict):
            self.whole.append(saved_mapping(name, value))
            self._add(name, tuple(value.values()))
        elif isinstance(value, list | tuple):
            if isinstance(value, list):
                self.whole.append(saved_collection(name, value))
            for part in value:
                self._add(name, part)

    def _add_frame(self, name: str, frame: Any) -> None:
        if self._has_room(np.sum(frame.memory_usage())):
            self.whole.append(saved_frame(name, frame))
        else:
            rows = _some_rows(frame)
            before = frame.iloc[rows].copy()
            self.samples.append(Saved(name, lambda: frame.iloc[rows].equals(before), lambda: None))

    def _has_room(self, nbytes: int) -> bool:
        if nbytes > self._room:
            return False
        self._room -= nbytes
        return True


def _some_rows(table: Any) -> slice:
    return slice(None, None, max(1, table.shape[0] // _SAMPLED_ROWS))


class SharedData:
    """`takes_turns` says that no evaluation goes on beside one that has changed the data."""

    def __init__(self, *, takes_turns: bool = True) -> None:
        self._takes_turns = takes_turns
        self._in_use: WeakValueDictionary[tuple[int, ...], _Copies] = WeakValueDictionary()
        self._last: _Copies | None = None  # Held, as the next call is likely to need them.

    @contextmanager
    def lent(self, arguments: Arguments) -> Iterator[None]:
        """Undo what the block changes in place, and say so."""
        key = tuple(map(id, arguments))
        copies = self._last = self._in_use[key] = self._in_use.get(key) or _Copies(arguments)
        try:
            yield
        finally:
            changed = [copy for copy in copies.whole if not copy.is_same()]
            for copy in changed:
                copy.restore()
            lost = [sample for sample in copies.samples if not sample.is_same()]
            if leaked := lost or ([] if self._takes_turns else changed):
                notify(
                    f"The model function changes `{leaked[0].name}` in place, so other trials "
                    "get changed data. Change a copy, as `x = x / 255` does."
                )
            elif changed:
                inform(
                    f"The model function changes `{changed[0].name}` in place. Each call gets "
                    "the original values."
                )
