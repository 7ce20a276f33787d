"""Keeping one evaluation's `x_train /= 255` from the next, which is handed the same arrays."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import psutil

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.common.notices import inform
from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.isolation.snapshots import Snapshots

ARGUMENT_NAMES = ("x_train", "y_train", "x_val", "y_val")
_LARGEST_COPIED_ARRAY = 256 << 20
_CURE = "Change a copy, as `x = x / 255` does, or change the data before the scan."


class SharedData:
    """`takes_turns` says that no evaluation goes on beside one that has changed the data."""

    def __init__(self, *, takes_turns: bool = True) -> None:
        self._takes_turns = takes_turns
        self._in_use: WeakValueDictionary[tuple[int, ...], Snapshots] = WeakValueDictionary()
        self._last: Snapshots | None = None  # Held, as the next call is likely to need them.

    @contextmanager
    def lent(self, arguments: Arguments) -> Iterator[Arguments]:
        """What to hand the function. A change in place is undone afterwards, or else refused."""
        key = tuple(map(id, arguments))
        snapshots = self._in_use.get(key) or _snapshots_of(arguments)
        self._last = self._in_use[key] = snapshots
        handed = protected(arguments)
        try:
            yield handed
        except ValueError as error:
            # NumPy has no error of its own for this.
            if handed is not arguments and "read-only" in str(error):
                raise UnsoundScan(
                    "The model function changes its data in place, and an array over "
                    f"{_LARGEST_COPIED_ARRAY >> 20} MB is not copied for each trial. {_CURE}"
                ) from error
            raise
        finally:
            changed = snapshots.restore()
            _require_endless(arguments[0])
        if leaked := [one for one in changed if not (one.is_whole and self._takes_turns)]:
            raise UnsoundScan(
                f"The model function changes `{leaked[0].name}` in place, so other trials would "
                f"get changed data. {_CURE}"
            )
        if changed:
            inform(
                f"The model function changes `{changed[0].name}` in place. Each call gets the "
                "original values."
            )


def _snapshots_of(arguments: Arguments) -> Snapshots:
    """Large arrays are read-only instead. Frames and sparse matrices cannot be made so."""
    snapshots = Snapshots(room=psutil.virtual_memory().available // 4)
    snapshots.add("", list(arguments))  # It holds them, so that their ids stay their own.
    waiting = list(zip(ARGUMENT_NAMES, arguments, strict=True))
    for name, value in waiting:  # It grows.
        if not _is_large(value):
            snapshots.add(name, value)
        if isinstance(value, dict | list | tuple):
            parts = value.values() if isinstance(value, dict) else value
            waiting += [(name, part) for part in parts]
    return snapshots


def protected(arguments: Arguments) -> Arguments:
    """The arguments with read-only views of large arrays, which then need no snapshot."""
    has_large = any(map(_is_large, leaves(arguments)))
    return map_leaves(_read_only_if_large, arguments) if has_large else arguments


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes > _LARGEST_COPIED_ARRAY


def _read_only_if_large(value: Any) -> Any:
    if _is_large(value):
        value = value.view()
        value.flags.writeable = False
    return value


def _require_endless(x: Any) -> None:
    # An interrupt inside a generator ends it too.
    is_interrupted = not isinstance(sys.exception(), Exception | None)
    if inspect.isgenerator(x) and x.gi_frame is None and not is_interrupted:
        raise UnsoundScan(
            "The generator in `x` has ended, so the trials would not get equally many batches. "
            "Put its body in `while True:`, or pass a `keras.utils.PyDataset`."
        )
