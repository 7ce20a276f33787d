"""Snapshots: the one way to see that a shared value has changed, and to put it back.

A snapshot is shallow: a list's knows which objects the list held. Each of those needs a snapshot
of its own, and whoever fills a `Snapshots` decides how deep to go.

    snapshots = Snapshots()
    snapshots.add("scores", scores)
    scores.append(0.9)
    snapshots.restore()  # Takes 0.9 out again, and returns the snapshot named "scores".
"""

import copy
import math
import operator
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.data.arrays import is_sparse

SCALARS = (int, float, str, bytes, np.generic)
_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_BYTES_OF_AN_ITEM = 200  # So many bytes of an array compare as fast as one item of a list.
_SAMPLED_ROWS, _SAMPLED_BYTES = 100, 1 << 19
_ABSENT = object()


def own_copy(value: Any) -> Any:
    """A function may pop from a list in its params, and later trials share that list."""
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    return list(map(own_copy, value)) if type(value) is list else value


class Snapshot(ABC):
    """What `value` held when this was made."""

    is_whole = True  # Otherwise it is a sample, which can show a change and cannot undo it.

    def __init__(self, name: str, value: Any, size: int = 0) -> None:
        self.name, self.value = name, value
        self.size = size  # The work of comparing it, in bytes.
        self._before = self._take()

    def again(self) -> "Snapshot":
        """A new snapshot of the same value."""
        return copy.copy(self).retaken()

    def retaken(self) -> "Snapshot":
        self._before = self._take()
        return self

    @abstractmethod
    def is_same(self) -> bool: ...

    @abstractmethod
    def restore(self) -> None: ...

    @abstractmethod
    def _take(self) -> Any: ...


class Snapshots(list[Snapshot]):
    """Tables are copied whole for as long as they fit in `room` bytes, and sampled after that."""

    def __init__(self, room: float = math.inf) -> None:
        self.size = 0  # Of the containers and the whole tables.
        self._room = room

    def add(self, name: str, value: Any) -> bool:
        """Take a snapshot of a container or a table. False for anything else."""
        if issubclass(type(value), _CONTAINERS):  # TensorFlow has proxies that claim to be dicts.
            self.append(_Container(name, value, len(value) * _BYTES_OF_AN_ITEM))
        elif (size := _size_of_table(value)) is not None:
            self.append(_Table(name, value, size, is_whole=self.size + size <= self._room))
        else:
            return False
        self.size += self[-1].size
        return True

    def changed(self, largest: float = math.inf) -> list[Snapshot]:
        return [one for one in self if one.size <= largest and not one.is_same()]

    def restore(self) -> list[Snapshot]:
        """Put every value back. Returns the snapshots of those that had changed."""
        changed = self.changed()
        for one in changed:
            if one.is_whole:
                one.restore()
        return changed

    def accept(self) -> None:
        """Make the values as they are now the ones to go back to."""
        for one in self.changed():
            one.retaken()


class Members(Snapshot):
    """The attributes that `read` gives of an object, class or module."""

    def __init__(self, name: str, value: Any, read: Callable[[Any], Mapping[str, Any]]) -> None:
        self._read = read
        super().__init__(name, value)

    def _take(self) -> dict[str, Any]:
        return dict(self._read(self.value))

    def differing(self) -> list[str]:
        now, before = self._take(), self._before
        return [n for n in before | now if not _same(now.get(n, _ABSENT), before.get(n, _ABSENT))]

    def is_same(self) -> bool:
        return not self.differing()

    def restore(self) -> None:
        for name in self.differing():
            if name in self._before:
                setattr(self.value, name, self._before[name])
            else:
                delattr(self.value, name)


class Weight(Snapshot):
    """A Keras variable. JAX's arrays never change, so one that is still in place is not read."""

    def _take(self) -> np.ndarray:
        self._array = weakref.ref(self.value.value)
        return np.array(self.value.numpy())

    def is_same(self) -> bool:
        is_same = self._is_in_place() or _have_same_bits(self.value.numpy(), self._before)
        if is_same:
            self._array = weakref.ref(self.value.value)
        return is_same

    def restore(self) -> None:
        if not self._is_in_place():
            self.value.assign(self._before.copy())  # On a CPU, JAX may train in the array it gets.
            self._array = weakref.ref(self.value.value)

    def _is_in_place(self) -> bool:
        array = self.value.value
        is_of_jax = hasattr(array, "is_deleted")  # Keras's own steps delete what they are given.
        return is_of_jax and not array.is_deleted() and array is self._array()


class _Container(Snapshot):
    """The items of a list, set or deque, or a dict's keys followed by its values."""

    def _take(self) -> list[Any]:
        value = self.value
        return [*value, *value.values()] if isinstance(value, dict) else list(value)

    def is_same(self) -> bool:
        if isinstance(self.value, set):
            return self.value == set(self._before)
        now, before = self._take(), self._before
        return len(now) == len(before) and (
            all(map(operator.is_, now, before)) or all(map(_same, now, before))
        )

    def restore(self) -> None:
        # By the methods of the plain type, because Keras's subclasses keep books.
        kind: Any = next(kind for kind in _CONTAINERS if isinstance(self.value, kind))
        kind.clear(self.value)
        if issubclass(kind, dict):
            count = len(self._before) // 2
            kind.update(self.value, zip(self._before[:count], self._before[count:], strict=True))
        else:
            (set.update if kind is set else kind.extend)(self.value, self._before)


class _Table(Snapshot):
    """An array, a frame or a sparse matrix. Unless it is whole, some evenly spaced rows of it."""

    def __init__(self, name: str, value: Any, size: int, *, is_whole: bool) -> None:
        self.is_whole = is_whole
        step = min(math.prod(value.shape[:1]) // _SAMPLED_ROWS, size // _SAMPLED_BYTES)
        self._step = 0 if is_whole else step
        super().__init__(name, value, size if is_whole else 0)

    def _take(self) -> Any:
        return self._rows().copy()

    def is_same(self) -> bool:
        now, before = self._rows(), self._before
        if isinstance(now, np.ndarray):
            return _have_same_bits(now, before)
        if is_sparse(now):
            parts = operator.attrgetter("shape", "data", "indices", "indptr")
            return all(map(_have_same_bits, parts(now), parts(before)))
        return bool(now.equals(before))

    def restore(self) -> None:
        if isinstance(self.value, np.ndarray):
            np.copyto(self.value, self._before)
        else:  # Only its constructor replaces a table's rows and columns in place.
            type(self.value).__init__(self.value, self._before, copy=True)

    def _rows(self) -> Any:
        rows = getattr(self.value, "iloc", self.value)[:: self._step] if self._step else self.value
        if is_sparse(rows):  # SciPy sorts its entries as it reads them, which is no change.
            rows = rows.copy()
            rows.sum_duplicates()
        return rows


def _size_of_table(value: Any) -> int | None:
    """None if it is no table that can change."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return value.nbytes
    if isinstance(value, pd.DataFrame | pd.Series):
        return int(np.sum(value.memory_usage()))
    if is_sparse(value) and value.format in ("csr", "csc"):
        return int(value.data.nbytes + value.indices.nbytes)
    return None


def _same(now: Any, before: Any) -> bool:
    return now is before or (
        type(now) is type(before) and isinstance(now, SCALARS) and bool(now == before)
    )


def _have_same_bits(now: Any, before: Any) -> bool:
    """Unlike `==`, this finds NaN equal to itself."""
    now, before = np.asarray(now), np.asarray(before)
    if now.dtype != before.dtype or now.dtype.hasobject or now.itemsize not in (1, 2, 4, 8):
        return bool(now.tobytes() == before.tobytes())
    return np.array_equal(now.view(f"u{now.itemsize}"), before.view(f"u{now.itemsize}"))
