"""Time series: cutting one into windows, and telling from their values that rows are of one.

In windows, a column repeats what another column held a row earlier. That holds for any stride and
layout, and a sample of the rows shows it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from tpu_magic.common.arguments import positive_integer, refusing_unknown_options
from tpu_magic.common.errors import TpuMagicError, UnsoundScan
from tpu_magic.common.notices import counted
from tpu_magic.data.arrays import as_numbers, as_rows, is_float, is_sparse, leaves
from tpu_magic.data.digest import row_hashes
from tpu_magic.data.subsets import origins, rows_from

Numbers = NDArray[Any]
_WIDEST = 1 << 18  # Of a longer row, such as a video, only the beginning is read.

_View = Callable[["Columns", Numbers], Numbers]
_SAMPLED_VALUES, _COMPARED_VALUES = 1 << 20, 1 << 24
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
_LONGEST_CYCLE = 64  # A longer one has too few turns in a sample to count.
_PROBES = 32
_COMPARED_ROWS = 128


@refusing_unknown_options()
def windows(
    series: ArrayLike, length: int, *, horizon: int = 1, stride: int = 1
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Cut `series` into inputs of `length` steps, each with the step `horizon` after its last.

    Length 2 gives `[t, t+1] -> t+2`, and with `horizon=3` it gives `[t, t+1] -> t+4`. A window
    starts every `stride` steps. Time is the first axis: a series of shape `(steps, features)`
    gives `x` of `(windows, length, features)` and `y` of `(windows, features)`.

    Both are read-only views of the series, so they take no memory of their own.
    """
    length = positive_integer("length", length)
    horizon = positive_integer("horizon", horizon)
    stride = positive_integer("stride", stride)
    given = as_rows(series, "series")
    # A table that mixes bool, nullable and float columns arrives as objects.
    steps = np.asarray(as_numbers(given, "series"), float if given.dtype == object else None)
    if len(steps) < length + horizon:
        raise TpuMagicError(
            f"The series has {counted(len(steps), 'step')}, and a window of length {length} with "
            f"horizon {horizon} needs {length + horizon}. Pass a longer series, with time on its "
            "first axis, or a shorter `length`."
        )
    if is_shuffled_subset(steps):
        raise UnsoundScan(
            "`windows` got rows that the scan has shuffled, so they are no series any more. Pass "
            "the scan `cv=TimeSeriesSplit(3)`, or with `groups` a `GroupKFold`, which keep the "
            "order. Or pass the series' later part as `x_val` and `y_val`."
        )
    x = np.moveaxis(sliding_window_view(steps[:-horizon], length, axis=0), -1, 1)[::stride]
    y = steps[length + horizon - 1 :: stride]
    y.flags.writeable = False
    return x, y


class Columns:
    """Any table, or nest of tables, read as columns of numbers, a few rows at a time.

    Text, dates and sparse matrices are left out, and a missing value reads as 0.
    """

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


@dataclass(frozen=True)
class Gap:
    """How many rows before a row, and after it, hold its targets."""

    before: int = 0
    after: int = 0


def gap_of_series(x: Any, y: Any, groups: Numbers | None) -> Gap | None:
    """None unless the rows are in the order of a series that their groups do not divide."""
    inputs, targets, both = Columns(x), Columns(y), Columns((x, y))
    if not inputs.width:
        return None
    for view in Columns.values, Columns.rises_to_next_row, Columns.rises_within_row:
        if _recurs(view, both, both, -1):
            ends = None if groups is None else np.flatnonzero(np.diff(groups)) + 1
            if ends is not None and not _recurs(view, both, both, -1, ends):
                return None
            overlap = _farthest([view], both, both, -1, [1])
            # A row has one rise fewer than steps, and its target is one step further.
            return _gap(inputs, targets, both, overlap + 2 * (view is Columns.rises_within_row))
    return Gap() if _is_plain_series(inputs, inputs if y is None else targets) else None


def _gap(inputs: Columns, targets: Columns, both: Columns, overlap: int) -> Gap:
    views = Columns.values, Columns.rises_to_next_row
    # A target stays for `overlap` rows in the inputs, from a horizon that may be longer.
    distances = {*range(1, 32), *range(overlap, 9 * overlap, overlap)}
    after = _farthest(views, targets, inputs, 1, distances)
    before = _farthest(views, targets, both, -1, [1])
    # Targets that are no later steps, such as labels, may describe any step of their window.
    return Gap(before if after else max(before, overlap), max(after, overlap))


def _farthest(
    views: Iterable[_View], sought: Columns, table: Columns, sign: int, tried: Iterable[int]
) -> int:
    """The largest distance at which a column recurs: one of those tried, or further on."""

    def recurs(distance: int) -> bool:
        return any(_recurs(view, sought, table, sign * distance) for view in views)

    found = next(filter(recurs, sorted(tried, reverse=True)), 0)
    step = 1 if found else 0
    while step:
        found, step = (found + step, 2 * step) if recurs(found + step) else (found, step // 2)
    return found


def _recurs(
    view: _View, sought: Columns, table: Columns, distance: int, rows: Numbers | None = None
) -> bool:
    """Whether a column of `sought` is a column of `table`, `distance` rows later.

    Some rows may differ, as where one series ends and the next begins. But the match must be far
    better than the column's with a constant or with itself, which padding and cycles also have.
    """
    first, last = max(0, -distance), min(table.rows, table.rows - distance)
    count = int(np.clip(_SAMPLED_VALUES // table.width, _FEWEST_ROWS, _MOST_ROWS))
    rows = _sample(np.arange(first, last) if rows is None else rows, count)
    if not sought.width or len(rows) < 5:
        return False
    ours, theirs = view(sought, rows), view(table, rows + distance)
    in_order = np.sort(ours, axis=0)
    trivial = np.minimum(
        (ours != view(sought, rows - 1)).sum(axis=0), (ours != in_order[len(rows) // 2]).sum(axis=0)
    )
    # Few rows are enough where no value comes twice.
    telling = np.flatnonzero((trivial >= 16) | (in_order[1:] != in_order[:-1]).all(axis=0))
    if not len(telling) or not theirs.size:
        return False
    affordable = min(len(telling), 4 + _COMPARED_VALUES // theirs.size)
    columns = telling[np.linspace(0, len(telling) - 1, affordable).astype(int)]
    tolerance = 4 if view is Columns.values else 8  # Half of all rises agree by chance.
    misses = tolerance * np.array([(theirs != ours[:, [one]]).sum(axis=0).min() for one in columns])
    is_match = misses < trivial[columns]
    for cycle in range(2, min(_LONGEST_CYCLE, table.rows // 3) + 1):
        if not is_match.any():
            break
        others = np.where(rows < cycle, rows + cycle, rows - cycle)
        changes = (ours[:, columns] != view(sought, others)[:, columns]).sum(axis=0)
        is_match &= np.maximum(misses, len(rows) // 64) < changes
    return bool(is_match.any())


def _is_plain_series(inputs: Columns, targets: Columns) -> bool:
    """A target that is among its own row's inputs is of use only to a function that shifts it."""
    if targets.width != 1 or targets.rows < 16:
        return False
    rows = _sample(np.arange(targets.rows - 1), _FEWEST_ROWS)
    now, following = targets.values(rows), targets.values(rows + 1)
    is_unsorted = (following > now).any() and (following < now).any()
    is_smooth = np.median(abs(following - now)) < np.median(abs(now - np.median(now)))
    return bool(is_unsorted and is_smooth and (inputs.values(rows) == now).all(axis=0).any())


def scattered_neighbours(x: Any) -> Numbers:
    """Some pairs of rows that overlap, if most rows have such a neighbour, wherever it is."""
    for table in map(Columns, Columns(x).parts):
        if not 3 <= table.width <= _SAMPLED_VALUES // _PROBES:
            continue
        probes = _sample(np.arange(table.rows), _PROBES)
        values = table.values(probes)
        if (values[:, [0, -1]] == values[0, [0, -1]]).all(axis=0).any():
            continue  # Nothing enters or leaves: this is a picture that moves within its border.
        neighbours = _Neighbours(table)
        found = [(probe, *neighbours.of(row)) for probe, row in zip(probes, values, strict=True)]
        pairs = [(probe, other) for probe, other, shift in found if shift]
        # Rows of few values overlap by chance, and then do so backwards too.
        by_chance = sum(neighbours.of(row[::-1])[1] != 0 for row in values)
        if len(pairs) > max(8, len(probes) // 2, 4 * by_chance):
            return np.array(pairs)
    return np.empty((0, 2), int)


class _Neighbours:
    """An index of the rows by the few values in their middle."""

    def __init__(self, table: Columns) -> None:
        self._table, self._length = table, int(np.clip(table.width // 3, 2, 16))
        self._start = (table.width - self._length) // 2
        middle = np.arange(self._start, self._start + self._length)
        (part,) = table.parts
        cells = (slice(None), *np.unravel_index(middle, part.shape[1:]))
        middles = Columns(getattr(part, "iloc", part)[cells]).values(np.arange(table.rows))
        hashes = row_hashes(middles, table.rows)
        keys, rows, counts = np.unique(hashes, return_index=True, return_counts=True)
        self._keys, self._rows = keys[counts == 1], rows[counts == 1]

    def of(self, row: Numbers) -> tuple[int, int]:
        """A row that is this one shifted, and by how many values. The shift is 0 if none is."""
        pieces = sliding_window_view(row, self._length)
        hashes = row_hashes(pieces, len(pieces))
        places = np.searchsorted(self._keys, hashes)
        known = np.flatnonzero(places < len(self._keys))
        for start in _sample(known[self._keys[places[known]] == hashes[known]], 8):
            other, shift = self._rows[places[start]], start - self._start
            (values,) = self._table.values(other[None])
            early, late = (row, values) if shift > 0 else (values, row)
            if shift and np.array_equal(early[abs(shift) :], late[: -abs(shift)]):
                return int(other), int(shift)
        return 0, 0


def is_shuffled_subset(steps: NDArray[Any]) -> bool:
    """Whether a column begins with rows that were taken from all over their source.

    It is known by where it rises and falls, so it may have been scaled since.
    """
    for origin in origins():
        for rows in origin.rows, np.sort(origin.rows):  # Sorting leaves the holes.
            rows = rows[: min(len(steps), _COMPARED_ROWS)]
            if 2 * np.count_nonzero(np.diff(rows) != 1) > len(rows):
                taken = _courses(rows_from(origin.source, rows))
                if taken and not taken.isdisjoint(_courses(steps[: len(rows)])):
                    return True
    return False


def _courses(table: Any) -> set[bytes]:
    """The ups and downs of each column that has too many of both to match by chance."""
    columns = Columns(table)
    if not columns.width:
        return set()
    values = columns.values(np.arange(columns.rows))
    courses = rises(values[:-1], values[1:]).T
    is_telling = np.minimum((courses > 0).sum(axis=1), (courses < 0).sum(axis=1)) >= 8
    return {course.tobytes() for course in courses[is_telling]}


def _sample(rows: Numbers, count: int) -> Numbers:
    """Always the same ones, but not evenly spaced, which could fall in step with a cycle."""
    if len(rows) <= count:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
