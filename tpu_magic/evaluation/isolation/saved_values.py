"""Copies of plain data, by which a change in place can be seen and undone."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Saved:
    name: str
    is_same: Callable[[], bool]
    restore: Callable[[], object]
    nbytes: int = 0


def _are_same(now: Iterable[Any], before: list[Any]) -> bool:
    return all(map(operator.is_, now, before))


def saved_mapping(name: str, value: dict[Any, Any]) -> Saved:
    keys, items = list(value), list(value.values())

    def is_same() -> bool:
        return (
            len(value) == len(keys) and _are_same(value, keys) and _are_same(value.values(), items)
        )

    def restore() -> None:
        value.clear()
        for key, item in zip(keys, items, strict=True):
            value[key] = item

    return Saved(name, is_same, restore)


def saved_collection(name: str, value: Any) -> Saved:
    items = list(value)

    def restore() -> None:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items)

    return Saved(name, lambda: len(value) == len(items) and _are_same(value, items), restore)


def saved_array(name: str, value: np.ndarray[Any, Any], nbytes: int = 0) -> Saved:
    before = np.array(value)

    def is_same() -> bool:
        if value.dtype.hasobject or value.itemsize not in (1, 2, 4, 8):
            return np.asarray(value).tobytes() == before.tobytes()
        bits = f"u{value.itemsize}"  # By its bits, NaN equals itself.
        return np.array_equal(np.asarray(value).view(bits), before.view(bits))

    return Saved(name, is_same, lambda: np.copyto(value, before), nbytes)


def saved_frame(name: str, value: Any, nbytes: int = 0) -> Saved:
    before = value.copy()
    # Only its constructor replaces a frame's rows and columns in place.
    restore = functools.partial(type(value).__init__, value, before, copy=True)
    return Saved(name, lambda: value.equals(before), restore, nbytes)


def saved_sparse(name: str, value: Any, rows: slice = slice(None)) -> Saved:
    """By its values, because SciPy sorts a CSR matrix's entries in place as it reads them."""

    def canonical() -> Any:
        copy = value[rows].copy()
        copy.sum_duplicates()
        return copy

    def content(matrix: Any) -> tuple[Any, ...]:
        parts = matrix.data, matrix.indices, matrix.indptr
        return matrix.shape, *(part.tobytes() for part in parts)

    before = canonical()

    def restore() -> None:
        vars(value).clear()
        vars(value).update(vars(before.copy()))

    return Saved(name, lambda: content(canonical()) == content(before), restore)
