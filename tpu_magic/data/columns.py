"""Any table, or nest of tables, read as columns of numbers, a few rows at a time."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tpu_magic.data.arrays import is_float, is_sparse, leaves

Numbers = NDArray[Any]
_WIDEST = 1 << 18  # Of a longer row, such as a video, only the beginning is read.


class Columns:
    """Text, dates and sparse matrices are left out, and a missing value reads as 0."""

    def __init__(self, nest: Any) -> None:
        self.parts = [part for part in map(_numeric, leaves(nest)) if part is not None]
        self.rows = len(self.parts[0]) if self.parts else 0
        self.width = sum(math.prod(part.shape[1:]) for part in self.parts)

    def values(self, rows: Numbers) -> Numbers:
        return _side_by_side([_read(part, rows) for part in self.parts])

    def rises_to_next_row(self, rows: Numbers) -> Numbers:
        """What no scaling of a column changes."""
        return rises(self.values(rows), self.values(np.minimum(rows + 1, self.rows - 1)))

    def rises_within_row(self, rows: Numbers) -> Numbers:
        """What no scaling of a row changes."""
        blocks = [_read(part, rows) for part in self.parts]
        return _side_by_side([rises(block[:, :-1], block[:, 1:]) for block in blocks])


def rises(before: Numbers, after: Numbers) -> Numbers:
    """1 for up, -1 for down, and 0 for neither."""
    return (after > before).astype("int8") - (after < before)


def _numeric(part: Any) -> Any:
    if isinstance(part, pd.Series):
        part = part.to_frame()
    if isinstance(part, pd.DataFrame):
        is_number = [dtype.kind in "biuf" for dtype in part.dtypes]
        return (part if all(is_number) else part.loc[:, is_number]) if any(is_number) else None
    if is_sparse(part) or not part.size:
        return None
    if part.dtype.hasobject:  # As `frame.values` gives for a mix of bool and float columns.
        return _numeric(pd.DataFrame(part.reshape(len(part), -1)).infer_objects())
    if part.dtype.kind not in "biu" and not is_float(part.dtype):
        return None
    part = np.asarray(part)
    return part[:, None] if part.ndim == 1 else part[:, : 1 + _WIDEST // part[0, 0].size]


def _read(part: Any, rows: Numbers) -> Numbers:
    is_frame = isinstance(part, pd.DataFrame)
    with np.errstate(over="ignore"):
        block = part.iloc[rows].to_numpy("float32", na_value=np.nan) if is_frame else part[rows]
        block = np.asarray(block, "float32")
    return np.where(np.isfinite(block), block, 0)


def _side_by_side(blocks: list[Numbers]) -> Numbers:
    return np.hstack([block.reshape(len(block), -1) for block in blocks])
