"""A scan's x and y: checked, and split once into the objects that every trial gets.

Frames stay frames, as in Talos, because a model function may pick or encode their columns.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import psutil
from cachetools import LRUCache
from numpy.typing import NDArray
from scipy import sparse

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, inform
from tpu_magic.data.arrays import (
    as_rows,
    count_rows,
    is_stream,
    leaves,
    map_leaves,
    named_leaves,
    rows_of,
)
from tpu_magic.data.digest import digest_of
from tpu_magic.data.subsets import take_rows

Rows = tuple[NDArray[np.integer], NDArray[np.integer]]  # To train on, and to validate on.
Arguments = tuple[Any, Any, Any, Any]

ALL_ROWS = -1  # The split of a refit. It validates on rows that it trains on.
# Each split is a copy of the data, so only this much is kept between evaluations.
_COPIED_BYTES = 1 << 30


@dataclass(frozen=True)
class ScanData:
    x: Any
    y: Any
    x_val: Any
    y_val: Any
    val_split: float | None  # None where nothing is split off, or `cv` does the splitting.
    groups: NDArray[np.integer] | None = None  # Each row's group, numbered from 0.

    @classmethod
    def given(
        cls,
        x: Any,
        y: Any,
        x_val: Any,
        y_val: Any,
        val_split: Any,
        multi_input: bool,
        *,
        groups: Any = None,
        has_folds: bool = False,
    ) -> "ScanData":
        if x is None:
            raise TpuMagicError("`x` is None. Pass the training data, as arrays or as a dataset.")
        x, y, rows = _pair(x, y, "", multi_input)
        if has_folds or groups is not None:
            _require_divisible("cv" if has_folds else "groups", x, x_val is None and y_val is None)
            groups = None if groups is None else _numbered(groups, rows or 0)
        if has_folds:
            return cls(x, y, None, None, None, groups)
        if x_val is not None or y_val is not None:
            if x_val is None or (y_val is None and y is not None and not is_stream(x_val)):
                missing = "x_val" if x_val is None else "y_val"
                raise TpuMagicError(f"`{missing}` is missing. Pass `x_val` and `y_val` together.")
            # Some of Keras's datasets are iterators too, yet `fit` reads them by index.
            if isinstance(x_val, Iterator) and not hasattr(x_val, "__getitem__"):
                raise TpuMagicError(
                    "`x_val` is an iterator, which cannot start again, so each trial would be "
                    "scored on other batches. Pass arrays, a `keras.utils.PyDataset` or a "
                    "`tf.data` set, such as `tf.data.Dataset.from_generator` makes."
                )
            x_val, y_val, _ = _pair(x_val, y_val, "_val", multi_input)
            return cls(x, y, x_val, y_val, None)
        if rows is None:
            inform(
                "`x` is a stream, which `val_split` cannot divide, so the model function gets "
                "`x_val=None`. To validate, pass a second stream or arrays as `x_val`."
            )
            return cls(x, y, None, None, None)
        is_share = isinstance(val_split, Real) and 0 < float(val_split) < 1
        if not (is_share and 0 < int(rows * (1 - float(val_split))) < rows):
            raise TpuMagicError(
                f"`val_split` is {val_split!r}, which leaves nothing of {counted(rows, 'row')} to "
                "train or to validate on. Pass a share between 0 and 1, more rows, or `x_val`."
            )
        return cls(x, y, None, None, float(val_split), groups)

    @property
    def rows(self) -> int:
        return rows_of(self.x)

    def require_room(self, rows: int) -> None:
        """For a copy of that many rows. Windows and memory maps can be far larger than memory."""
        arrays = [part for part in leaves((self.x, self.y)) if isinstance(part, np.ndarray)]
        size = sum(part.nbytes for part in arrays) * rows / self.rows
        if size > psutil.virtual_memory().total:
            raise TpuMagicError(
                f"Splitting `x` would copy {size / 1e9:,.0f} GB, which is more than this machine's "
                "memory. Pass slices as `x` and `x_val`, which are not copied, or fewer rows."
            )

    def joined(self, rows: slice = slice(None)) -> tuple[Any, Any]:
        """x and y with the rows of `x_val` after their own, where those are arrays."""
        if self.x_val is None or is_stream(self.x_val):
            return self.x, self.y
        try:
            if is_stream(self.x):
                raise ValueError("`x` is a stream")
            return _joined(self.x, self.x_val, rows), _joined(self.y, self.y_val, rows)
        except (TypeError, ValueError) as error:
            raise TpuMagicError(
                f"`refit` trains on `x` and `x_val` together, and they cannot be joined: {error}. "
                "Give both the same form, or remove `refit`."
            ) from None

    def named(self) -> dict[str, Any]:
        named = {"x": self.x, "y": self.y, "x_val": self.x_val, "y_val": self.y_val}
        return named if self.groups is None else named | {"groups": self.groups}


@dataclass(frozen=True)
class Split:
    """One division of the rows. A thousand folds of a million rows must not take gigabytes."""

    validation: NDArray[np.integer]
    rows: int
    listed: NDArray[np.integer] | None = None  # The training rows, unless they are all the others.
    shuffle_seed: int | None = None

    @classmethod
    def of(cls, pair: Rows, rows: int) -> "Split":
        training, validation = pair
        split = cls(validation, rows)
        is_the_rest = training.dtype == np.int64 and np.array_equal(training, split.training)
        return split if is_the_rest else cls(validation, rows, training)

    @property
    def training(self) -> NDArray[np.integer]:
        training = self.listed
        if training is None:
            training = np.delete(np.arange(self.rows), self.validation)
        if self.shuffle_seed is None:
            return training
        return np.random.default_rng(self.shuffle_seed).permutation(training)


class Splits:
    """The ways in which a scan divides its rows: its folds first, then those that confirm."""

    def __init__(self, data: ScanData, folds: Sequence[Split], fresh: Sequence[Split] = ()) -> None:
        self.data = data
        self.folds = list(folds)  # Empty where the user has divided the data.
        self._all = [*folds, *fresh]
        self.fresh = range(len(folds), len(self._all))
        # `size` is what arrays, frames and sparse matrices have in common.
        size = 4 * sum(int(part.size) for part in leaves((data.x, data.y))) if self._all else 0
        self._taken: LRUCache[int, Arguments] = LRUCache(max(1, _COPIED_BYTES // max(1, size)))

    def arguments(self, split: int) -> Arguments:
        """x_train, y_train, x_val and y_val."""
        x, y = self.data.x, self.data.y
        if split == ALL_ROWS:
            return self._all_rows
        if not self._all:
            return x, y, self.data.x_val, self.data.y_val
        if split not in self._taken:
            fit, score = self._all[split].training, self._all[split].validation
            self._taken[split] = _take(x, fit), _take(y, fit), _take(x, score), _take(y, score)
        return self._taken[split]

    @cached_property
    def _all_rows(self) -> Arguments:
        """In the order of `x`, unless the folds' training rows came shuffled."""
        data = self.data
        if not self.folds:
            return *data.joined(), data.x_val, data.y_val
        last, rows = self.folds[-1], np.arange(data.rows)
        if (np.diff(last.training) < 0).any():
            rows = np.random.default_rng(last.training[:100]).permutation(rows)
        x, y, score = data.x, data.y, last.validation
        return _take(x, rows), _take(y, rows), _take(x, score), _take(y, score)

    def likeness(self, splits: Sequence[int]) -> tuple[list[int], float]:
        """A number for each, equal for equal rows, and their validation rows a training row."""
        if not self._all:
            return [0] * len(splits), 0.0
        numbers: dict[Any, int] = {}
        alike, sizes = [], []
        for split in splits:
            sides = self._all[split].training, self._all[split].validation
            rows = digest_of([("", np.sort(side)) for side in sides])
            alike.append(numbers.setdefault(rows, len(numbers)))
            sizes.append(list(map(len, sides)))
        training, validation = np.sum(sizes, axis=0)
        return alike, float(validation / training)


def shape_of(value: Any) -> Any:
    return map_leaves(lambda part: None if is_stream(part) else tuple(part.shape), value)


def _require_divisible(option: str, x: Any, lacks_validation: bool) -> None:
    if not lacks_validation:
        raise TpuMagicError(
            f"`{option}` and `x_val` both say what to validate on. Remove one of them. To run "
            "each trial several times on your own `x_val`, pass `repeats=`."
        )
    if is_stream(x):
        raise TpuMagicError(
            f"`{option}` divides rows, and `x` is a stream ({type(x).__name__}). Pass arrays or "
            "frames. For data on disk, pass the files' paths as `x`, and read them in the model "
            "function. To run each trial several times on a stream, pass `repeats=`."
        )


def _numbered(groups: Any, rows: int) -> NDArray[np.integer]:
    values = np.asarray(groups)
    if values.shape not in ((rows,), (rows, 1)):
        raise TpuMagicError(
            f"`groups` has the shape {values.shape}, and `x` has {counted(rows, 'row')}. Pass "
            "one label for each row, such as `groups=frame['customer']`."
        )
    numbers = pd.factorize(values.ravel(), sort=True)[0]
    if (numbers < 0).any():
        raise TpuMagicError("`groups` has missing values. Give every row a group.")
    return numbers


def _pair(x: Any, y: Any, suffix: str, multi_input: bool) -> tuple[Any, Any, int | None]:
    """x and y as tables of equal length, and that length. A stream has none."""
    x_name, y_name = f"x{suffix}", f"y{suffix}"
    if is_stream(x):
        if y is not None:
            raise TpuMagicError(
                f"`{x_name}` is a {type(x).__name__}, which yields its own targets. "
                f"Pass `{y_name}=None`."
            )
        return x, None, None
    x = _as_tables(x, x_name, multi_input)
    y = None if y is None else _as_tables(y, y_name, several=False)
    return x, y, count_rows({x_name: x, y_name: y})


def _as_tables(value: Any, name: str, several: bool) -> Any:
    if isinstance(value, Mapping) and value:
        return {key: _as_tables(part, f"{name}[{key!r}]", False) for key, part in value.items()}
    if isinstance(value, list | tuple) and value and (several or any(map(_is_part, value))):
        parts = [_as_tables(part, f"{name}[{i}]", False) for i, part in enumerate(value)]
        return tuple(parts) if isinstance(value, tuple) else parts
    if hasattr(value, "tocsr"):
        return value.tocsr()
    return value if isinstance(value, pd.DataFrame | pd.Series) else as_rows(value, name)


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) or len(getattr(value, "shape", ())) > 0


def _take(nest: Any, rows: NDArray[np.integer]) -> Any:
    return map_leaves(lambda part: take_rows(part, rows), nest)


def _joined(one: Any, other: Any, rows: slice) -> Any:
    parts, others = dict(named_leaves(one, "")), dict(named_leaves(other, ""))
    if parts.keys() != others.keys():
        raise ValueError("they have different parts")
    following = iter([others[name] for name in parts])
    return map_leaves(lambda part: _end_to_end(part, next(following), rows), one)


def _end_to_end(one: Any, other: Any, rows: slice) -> Any:
    if one.shape[1:] != other.shape[1:]:
        raise ValueError(f"their rows have the shapes {one.shape[1:]} and {other.shape[1:]}")
    if hasattr(one, "iloc") or hasattr(other, "iloc"):
        columns = [list(getattr(each, "columns", ())) for each in (one, other)]
        if type(one) is not type(other) or columns[0] != columns[1]:
            raise ValueError("they are not frames with the same columns")
        return pd.concat([one.iloc[rows], other.iloc[rows]], ignore_index=True)
    if sparse.issparse(one) or sparse.issparse(other):
        return sparse.vstack([one[rows], other[rows]], format="csr")
    return np.concatenate([one[rows], other[rows]])
