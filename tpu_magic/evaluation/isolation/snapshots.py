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
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.data.arrays import is_sparse

_SCALARS = (int, float, str, bytes, np.generic)
_BYTES_OF_AN_ITEM = 200  # So many bytes of an array compare as fast as one item of a list.
_SAMPLED_ROWS, _SAMPLED_BYTES = 100, 1 << 19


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


class Snapshots:
    """Tables are copied whole for as long as they fit in `room` bytes, and sampled after that."""

    def __init__(self, room: float = math.inf) -> None:
        self.size = 0
        self._room = room
        self._snapshots: list[Snapshot] = []

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._snapshots)

    def add(self, name: str, value: Any) -> Snapshot | None:
        """Take a snapshot of a container or a table. None for anything else."""
        made = _of_container(name, value)
        if made is None and (table := _kind_of_table(value)):
            kind, size = table
            fits = self.size + size <= self._room
            made = kind(name, value, size) if fits else _Sample(name, value, kind, size)
        return made and self.keep(made)

    def keep(self, made: Snapshot) -> Snapshot:
        self._snapshots.append(made)
        self.size += made.size
        return made

    def changed(self, largest: float = math.inf) -> list[Snapshot]:
        return [one for one in self._snapshots if one.size <= largest and not one.is_same()]

    def restore(self) -> list[Snapshot]:
        """Put every value back. Returns the snapshots of those that had changed."""
        changed = self.changed()
        for one in changed:
            one.restore()
        return changed

    def retake(self) -> None:
        """Accept the values as they are now."""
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
        now, before = self._read(self.value), self._before
        if _are_same(now, before) and _are_same(now.values(), before.values()):
            return []
        names = [*before, *(name for name in now if name not in before)]
        return [n for n in names if not (n in now and n in before and _is_same(now[n], before[n]))]

    def is_same(self) -> bool:
        return not self.differing()

    def restore(self) -> None:
        owner = self.value
        is_class = isinstance(owner, type)  # Others may have properties, or be frozen.
        for name in self.differing():
            if name not in self._before:
                delattr(owner, name) if is_class else vars(owner).pop(name)
            elif is_class:
                setattr(owner, name, self._before[name])
            else:
                vars(owner)[name] = self._before[name]


class Trainable(Snapshot):
    """Whether a Keras variable is trainable."""

    def _take(self) -> bool:
        return bool(self.value.trainable)

    def is_same(self) -> bool:
        return bool(self._take() == self._before)

    def restore(self) -> None:
        self.value.trainable = self._before


class Weight(Snapshot):
    """A Keras variable. JAX's arrays never change, so one that is still in place is not read."""

    def _take(self) -> np.ndarray[Any, Any]:
        self._note_array()
        return np.array(self.value.numpy())

    def is_same(self) -> bool:
        if not self._is_in_place():
            if not _have_same_bits(self.value.numpy(), self._before):
                return False
            self._note_array()
        return True

    def restore(self) -> None:
        if not self._is_in_place():
            self.value.assign(self._before.copy())  # On a CPU, JAX may train in the array it gets.
            self._note_array()

    def _note_array(self) -> None:
        self._array = weakref.ref(self.value.value)

    def _is_in_place(self) -> bool:
        array = self.value.value
        is_of_jax = hasattr(array, "is_deleted")  # Keras's own steps delete what they are given.
        return is_of_jax and not array.is_deleted() and array is self._array()


class _Dict(Snapshot):
    """A dict, restored by the methods of the plain type, because Keras's subclasses keep books."""

    def _take(self) -> tuple[list[Any], list[Any]]:
        return list(self.value), list(self.value.values())

    def is_same(self) -> bool:
        keys, items = self._before
        return _are_same(self.value.values(), items) and _are_same(self.value, keys)

    def restore(self) -> None:
        kind: Any = OrderedDict if isinstance(self.value, OrderedDict) else dict
        kind.clear(self.value)
        kind.update(self.value, zip(*self._before, strict=True))


class _Collection(Snapshot):
    def _take(self) -> Any:
        return set(self.value) if isinstance(self.value, set) else list(self.value)

    def is_same(self) -> bool:
        if isinstance(self.value, set):
            return bool(self._before == self.value)
        return _are_same(self.value, self._before)

    def restore(self) -> None:
        kind: Any = next(kind for kind in _COLLECTIONS if isinstance(self.value, kind))
        kind.clear(self.value)
        (set.update if kind is set else kind.extend)(self.value, self._before)


class _Array(Snapshot):
    def _take(self) -> np.ndarray[Any, Any]:
        return np.array(self.value)

    def is_same(self) -> bool:
        return _have_same_bits(self.value, self._before)

    def restore(self) -> None:
        np.copyto(self.value, self._before)


class _Frame(Snapshot):
    def _take(self) -> Any:
        return self.value.copy()

    def is_same(self) -> bool:
        return bool(self.value.equals(self._before))

    def restore(self) -> None:
        # Only its constructor replaces a frame's rows and columns in place.
        type(self.value).__init__(self.value, self._before, copy=True)


class _Sparse(Snapshot):
    """A sparse matrix, compared by its values, because SciPy sorts its entries as it reads them."""

    def _take(self) -> Any:
        matrix = self.value.copy()
        matrix.sum_duplicates()
        return matrix

    def is_same(self) -> bool:
        now, before = self._take(), self._before
        parts = operator.attrgetter("shape", "data", "indices", "indptr")
        return all(map(_have_same_bits, parts(now), parts(before)))

    def restore(self) -> None:
        vars(self.value).clear()
        vars(self.value).update(vars(self._before.copy()))


class _Sample(Snapshot):
    """Evenly spaced rows of a table."""

    is_whole = False

    def __init__(self, name: str, value: Any, kind: type[Snapshot], size: int) -> None:
        step = min(value.shape[0] // _SAMPLED_ROWS, size // _SAMPLED_BYTES) if value.shape else 0
        self._kind, self._rows = kind, slice(None, None, step) if step else None
        super().__init__(name, value)

    def _take(self) -> Snapshot:
        return self._kind(self.name, self._sampled())

    def is_same(self) -> bool:
        self._before.value = self._sampled()
        return bool(self._before.is_same())

    def restore(self) -> None:
        pass

    def _sampled(self) -> Any:
        if self._rows is None:
            return self.value
        return (self.value.iloc if self._kind is _Frame else self.value)[self._rows]


_COLLECTIONS = (list, set, deque, bytearray)


def _of_container(name: str, value: Any) -> Snapshot | None:
    kind = type(value)  # TensorFlow has proxies that only claim to be dicts.
    if not issubclass(kind, (dict, *_COLLECTIONS)):
        return None
    size = len(value) * _BYTES_OF_AN_ITEM
    return (_Dict if issubclass(kind, dict) else _Collection)(name, value, size)


def _kind_of_table(value: Any) -> tuple[type[Snapshot], int] | None:
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return _Array, value.nbytes
    if isinstance(value, pd.DataFrame | pd.Series):
        return _Frame, int(np.sum(value.memory_usage()))
    if is_sparse(value) and value.format in ("csr", "csc"):
        return _Sparse, value.data.nbytes + value.indices.nbytes
    return None


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (
        type(now) is type(before) and isinstance(now, _SCALARS) and bool(now == before)
    )


def _are_same(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(_is_same, now, before))
    )


def _have_same_bits(now: Any, before: Any) -> bool:
    """Unlike `==`, this finds NaN equal to itself."""
    now, before = np.asarray(now), np.asarray(before)
    if now.dtype != before.dtype or now.dtype.hasobject or now.itemsize not in (1, 2, 4, 8):
        return bool(now.tobytes() == before.tobytes())
    return np.array_equal(now.view(f"u{now.itemsize}"), before.view(f"u{now.itemsize}"))
