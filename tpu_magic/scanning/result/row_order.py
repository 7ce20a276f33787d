"""Which of a fold's rows each row is that the model function has prepared from them.

A score is the same in any order, so it cannot tell. The targets can, and so can each column that
was only scaled.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.data.arrays import dense, leaves

_MOST_COLUMNS = 256  # Of each array.
_FEW_VALUES = 5  # Columns with fewer hold the same values by chance.


def origins(prepared: tuple[Any, Any], fold: tuple[Any, Any]) -> np.ndarray | None:
    """For each prepared row, its place in the fold. None where the two pairs do not show it."""
    rows = leaves(fold[0])[0].shape[0]
    if any(part.shape[0] != rows for part in leaves(prepared)):
        return None
    new_x, new_y, old_x, old_y = (_columns(nest, rows) for nest in (*prepared, *fold))
    new, old = _standardised(np.vstack([new_y, new_x])), _standardised(np.vstack([old_y, old_x]))
    orders = [np.arange(rows)]
    for column, source in _moved(new, old):
        if len(np.unique(source)) == len(source):
            orders.append(np.argsort(source)[np.argsort(np.argsort(column))])
            break
    for order in orders:
        if not _moved(new, old[:, order]) and (
            _tell_rows_apart(new[_twins(new, old[:, order]) >= 0])
            or _follow(new_y, old_y[:, order])
        ):
            return order
    return None


def _columns(nest: Any, rows: int) -> np.ndarray:
    """A line of numbers for each column. Text becomes its rank in the alphabet."""
    lines = []
    for part in leaves(nest):
        table: Any = part if part.ndim == 2 else np.asarray(part).reshape(rows, -1)
        some = slice(None, None, math.ceil(table.shape[1] / _MOST_COLUMNS))
        is_frame = isinstance(table, pd.DataFrame)
        frame = table.iloc[:, some] if is_frame else pd.DataFrame(dense(table[:, some]))
        for _, column in frame.items():
            if pd.api.types.is_numeric_dtype(column):
                lines.append(column.to_numpy(float, na_value=0))
            else:
                lines.append(pd.factorize(column.astype(str), sort=True)[0])
    return np.nan_to_num(np.array(lines, float).reshape(-1, rows), posinf=0, neginf=0)


def _standardised(columns: np.ndarray) -> np.ndarray:
    """Without those that never vary."""
    varying = columns[np.ptp(columns, axis=1) > 0]
    centred = varying - varying.mean(axis=1, keepdims=True)
    return np.asarray(centred / centred.std(axis=1, keepdims=True))


def _twins(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """For each new column, the number of an old one with its values, or -1."""
    if not len(old):
        return np.full(len(new), -1)
    nearest = (new @ old.T).argmax(axis=1)
    return np.where(np.isclose(new, old[nearest], atol=1e-4).all(axis=1), nearest, -1)


def _moved(new: np.ndarray, old: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The new columns that have an old one's values in another order, each with that one."""
    others = new[_twins(new, old) < 0]
    pairs = zip(others, _twins(np.sort(others), np.sort(old)), strict=True)
    return [(one, old[at]) for one, at in pairs if at >= 0 and len(np.unique(one)) >= _FEW_VALUES]


def _tell_rows_apart(columns: np.ndarray) -> bool:
    """Nearly all of them: real tables have rows twice."""
    return bool(_kinds(columns) >= 0.9 * columns.shape[1])


def _follow(new: np.ndarray, old: np.ndarray) -> bool:
    """Whether the new targets are the old ones in another code, or rise with them."""
    if not len(old) or _kinds(new) < 2:
        return False
    if _kinds(np.vstack([new, old])) == _kinds(old) <= old.shape[1] / 2:
        return True
    return all(any((np.diff(one[np.argsort(other)]) >= 0).all() for other in old) for one in new)


def _kinds(columns: np.ndarray) -> int:
    """How many different rows they make."""
    return int(np.unique(columns, axis=1).shape[1]) if len(columns) else 1
