"""Copies of some rows of an array that remember their source, so that folds can share one table."""

import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Origin(NamedTuple):
    source: Any
    rows: NDArray[np.integer]


_origins: dict[int, Origin] = {}


def take_rows(source: Any, rows: NDArray[np.integer]) -> Any:
    """A copy of the rows of an array, a sparse matrix or a pandas object."""
    subset = source.iloc[rows] if hasattr(source, "iloc") else source[rows]
    _origins[id(subset)] = Origin(source, rows)
    weakref.finalize(subset, _origins.pop, id(subset), None)
    return subset


def origin_of(subset: Any) -> Origin | None:
    """Where `take_rows` took it from. Either side may have been changed in place since."""
    return _origins.get(id(subset))
