"""Which rows each evaluation trains and validates on: the folds, and fresh splits to confirm."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, inform
from tpu_magic.data.arrays import dense, is_stream, leaves
from tpu_magic.data.splits import ScanData, Split, Splits
from tpu_magic.data.time_series import Gap, gap_of_series, scattered_neighbours
from tpu_magic.identity.fingerprint import digest_of, hash_of

MOST_FOLDS = 1000
CONFIRMING_EVALUATIONS = 20  # The most that each finalist gets.
_FEWER_FOLDS = "Pass fewer folds, shorter windows, or `x_val` and `y_val`."
_FORMS = (
    "Pass a number of folds, such as 5, a scikit-learn splitter, or a list of "
    "(training rows, validation rows)."
)


class Folds:
    """`cv`, or `val_split` without it, as a rule that draws splits from a seed."""

    def __init__(self, cv: Any, data: ScanData) -> None:
        self._data = data
        self._cv = _checked(cv, data)
        self._gap: Gap | None = None  # None unless the rows are a series, or its windows.
        self.digest = None
        if cv is None and data.val_split is None:
            return
        if not (hasattr(cv, "split") or isinstance(cv, Iterable)):  # One's own may take few rows.
            data.require_room(data.rows)
        self._gap = gap_of_series(data.x, data.y, data.groups)
        folds = self._draw(0)
        data.require_room(len(folds[-1].training) + len(folds[-1].validation))
        if self._gap is None:
            _require_unscattered(scattered_neighbours(data.x), folds)
        # By the rows, which is all that can be known of a user's splitter. A stored run does not
        # say how `val_split` divided a series, so only one that has this digest is trusted.
        if cv is not None or self._gap:
            pairs = ((split.training, split.validation) for split in folds)
            is_ours = self._gap and isinstance(self._cv, int | None)
            self.digest = hash_of("series" if is_ours else "list", list(map(digest_of, pairs)))

    def splits(self, seed: int, *, confirms: bool) -> Splits:
        data = self._data
        if self._cv is None and data.val_split is None:
            return Splits(data, [])
        folds = self._draw(seed)
        fresh = self._fresh(seed, len(folds)) if confirms else []
        # Sorted rows mislead `validation_split` and `shuffle=False`. Only the user's order stays.
        is_sorted = isinstance(self._cv, int) or (self._cv is None and data.groups is not None)
        if is_sorted and not self._gap:
            folds, fresh = (
                [replace(split, shuffle_seed=seed) for split in each] for each in (folds, fresh)
            )
        return Splits(data, folds, fresh)

    def _fresh(self, seed: int, folds: int) -> list[Split]:
        """Whole sets of folds, so that every row counts equally, or else a spread of one set."""
        seeds = np.random.SeedSequence(seed).generate_state(max(1, CONFIRMING_EVALUATIONS // folds))
        fresh = [split for each in seeds for split in self._draw(int(each), anew=True)]
        chosen = np.linspace(0, len(fresh) - 1, min(len(fresh), CONFIRMING_EVALUATIONS))
        return [fresh[round(place)] for place in chosen]

    def _draw(self, seed: int, *, anew: bool = False) -> list[Split]:
        """`anew` also overrides a splitter's own `random_state`."""
        splits = self._divide(seed, anew=anew)
        return [_with_gap(split, self._gap) for split in splits] if self._gap else splits

    def _divide(self, seed: int, *, anew: bool) -> list[Split]:
        data, cv = self._data, self._cv
        if self._gap and data.groups is None and isinstance(cv, int | None):
            return _splits_by_time(data, cv)
        if cv is None:
            return [_hold_out(data, seed)]
        if isinstance(cv, int):
            return _shuffled_folds(data, cv, seed % 2**32)
        if isinstance(cv, list):
            return cv
        splitter = copy.deepcopy(cv)
        shuffles = hasattr(splitter, "random_state") and getattr(splitter, "shuffle", True)
        if shuffles and (anew or splitter.random_state is None):
            splitter.random_state = seed % 2**32
        try:
            with _numpy_seeded(seed % 2**32):
                pairs = splitter.split(leaves(data.x)[0], _targets(data), data.groups)
                return _checked_pairs(pairs, data.rows, data.groups)
        except (TypeError, ValueError) as error:
            raise TpuMagicError(
                f"`cv={cv!r:.80}` cannot divide this data: {error} Change the splitter, or pass "
                "the `groups=` that it needs."
            ) from error


def _checked(cv: Any, data: ScanData) -> Any:
    units = counted(_count_of_units(data), "row" if data.groups is None else "group")
    if cv is None:
        if data.groups is not None and _count_of_units(data) < 2:
            raise TpuMagicError(f"`groups` has {units}, so none is left to validate on. Pass two.")
        return None
    if isinstance(cv, str | bytes | type | bool):
        raise TpuMagicError(f"`cv` is {cv!r:.60}. {_FORMS}")
    if hasattr(cv, "split"):
        with suppress(AttributeError, TypeError, ValueError):  # Drawing its folds says why.
            _require_few_enough(cv.get_n_splits(leaves(data.x)[0], _targets(data), data.groups))
        return cv
    if isinstance(cv, Iterable):
        return _checked_pairs(cv, data.rows, data.groups)
    count = positive_integer("cv", cv)
    if not 2 <= count <= MOST_FOLDS:
        raise TpuMagicError(f"`cv` is {cv!r}. Pass 2 to {MOST_FOLDS:,} folds, such as 5.")
    if count > _count_of_units(data):
        raise TpuMagicError(f"`cv` asks for {count} folds of {units}. Pass fewer folds.")
    return count


def _checked_pairs(pairs: Iterable[Any], rows: int, groups: Any) -> list[Split]:
    checked = []
    for pair in itertools.islice(pairs, MOST_FOLDS + 1):
        if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
            raise TpuMagicError(f"`cv` holds {pair!r:.60}. {_FORMS}")
        training, validation = (_row_numbers(part, rows) for part in pair)
        if np.isin(validation, training).any():
            raise TpuMagicError(
                "A fold of `cv` validates on rows that it trains on, which would flatter its "
                "score. Keep each row on one side, as a number such as `cv=5` does."
            )
        if groups is not None and np.isin(groups[validation], groups[training]).any():
            raise TpuMagicError(
                "`cv` ignores `groups`: it puts rows of one group on both sides, which would "
                "flatter the scores. Pass a number as `cv` or a `GroupKFold`, or remove `groups`."
            )
        checked.append(Split.of((training, validation), rows))
    _require_few_enough(len(checked))
    return checked


def _require_few_enough(folds: int) -> None:
    if not 0 < folds <= MOST_FOLDS:
        found = f"over {MOST_FOLDS:,}" if folds else "no"
        raise TpuMagicError(f"`cv` gives {found} folds. {_FORMS}")


def _row_numbers(part: Any, rows: int) -> NDArray[np.integer]:
    numbers = np.asarray(part)
    if numbers.dtype == bool and numbers.shape == (rows,):
        numbers = np.flatnonzero(numbers)
    is_list = numbers.ndim == 1 and numbers.size and numbers.dtype.kind in "iu"
    if not is_list or numbers.min() < 0 or numbers.max() >= rows:
        raise TpuMagicError(
            f"A fold of `cv` has the rows {part!r:.60}. Each side needs at least one row number "
            f"from 0 to {rows - 1:,}."
        )
    return numbers.astype(np.int64)


def _count_of_units(data: ScanData) -> int:
    """The number of things that stay whole in a split: groups, or else rows."""
    if data.groups is not None:
        return int(data.groups.max()) + 1
    return 0 if is_stream(data.x) else data.rows


def _rows_of(data: ScanData, units: NDArray[np.integer]) -> NDArray[np.integer]:
    return units if data.groups is None else np.flatnonzero(np.isin(data.groups, units))


def _hold_out(data: ScanData, seed: int) -> Split:
    """Talos's split, except that at least one group trains."""
    assert data.val_split is not None
    units = _count_of_units(data)
    shuffled = np.random.default_rng(seed).permutation(units)
    training, validation = np.split(shuffled, [max(1, int(units * (1 - data.val_split)))])
    return Split.of((_rows_of(data, training), _rows_of(data, validation)), data.rows)


def _shuffled_folds(data: ScanData, count: int, seed: int) -> list[Split]:
    from sklearn.model_selection import KFold, StratifiedKFold

    classes = _classes(data, count)
    kind = KFold if classes is None else StratifiedKFold
    with warnings.catch_warnings():
        # A class with fewer members than folds is still spread as evenly as it can be.
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        pairs = kind(count, shuffle=True, random_state=seed).split(
            np.empty(_count_of_units(data)), classes
        )
        return [Split(_rows_of(data, validation), data.rows) for _, validation in pairs]


def _classes(data: ScanData, folds: int) -> NDArray[np.integer] | None:
    """The class of each row, or the rarest class of each group. None for a regression."""
    targets = _targets(data)
    if targets is None or targets.ndim != 1:
        return None
    if targets.dtype.kind == "f" and not np.array_equal(targets, targets.round()):
        return None
    classes = pd.factorize(targets, sort=True, use_na_sentinel=False)[0]
    sizes = np.bincount(classes)
    if len(sizes) * folds > len(classes):  # Whole numbers that seldom repeat, such as prices.
        return None
    if data.groups is not None:
        rarity = np.argsort(np.argsort(sizes, kind="stable"))
        classes = pd.Series(rarity[classes]).groupby(data.groups).min().to_numpy()
    return classes if np.bincount(classes).max() >= folds else None


def _targets(data: ScanData) -> NDArray[Any] | None:
    """The first output, with one-hot rows as their class, as scikit-learn's splitters take it."""
    if data.y is None:
        return None
    y = dense(leaves(data.y)[0])
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if y.ndim == 2 and ((y == 1).sum(axis=1) == 1).all() and ((y == 0) | (y == 1)).all():
        return (y == 1).argmax(axis=1)
    return y


def _splits_by_time(data: ScanData, count: int | None) -> list[Split]:
    """Each fold trains on all that came before its validation rows."""
    inform(
        "The rows of `x` are a series or overlapping windows of one, so they are not shuffled: "
        "later rows validate."
    )
    series = [np.arange(data.rows)]
    classes = _classes(data, 2)
    if classes is not None and np.count_nonzero(np.diff(classes)) == classes.max():
        series = np.split(series[0], np.flatnonzero(np.diff(classes)) + 1)  # One for each class.
    if count is None:
        assert data.val_split is not None
        periods = [np.split(rows, [int(len(rows) * (1 - data.val_split))]) for rows in series]
    else:
        periods = [np.array_split(rows, count + 1) for rows in series]
    blocks = [np.concatenate(period) for period in zip(*periods, strict=True)]
    if not all(map(len, blocks)):
        raise TpuMagicError(f"`x` has too few rows to be split by time. {_FEWER_FOLDS}")
    return [
        Split.of((np.sort(np.concatenate(blocks[:place])), blocks[place]), data.rows)
        for place in range(1, len(blocks))
    ]


def _with_gap(split: Split, gap: Gap) -> Split:
    """The split without the training rows that hold a target of the validation rows."""
    training, validation = split.training, np.sort(split.validation)
    first = np.searchsorted(validation, training - gap.after)
    is_clear = first == np.searchsorted(validation, training + gap.before, side="right")
    if is_clear.all():
        return split
    is_scattered = (np.diff(validation) > 1).any()
    if is_clear.mean() <= (0.5 if is_scattered else 0):
        raise TpuMagicError(
            "The rows of `x` are overlapping windows, and most training rows of a split hold "
            "targets that it validates on. Pass a number as `cv`, without `groups`, to fold them "
            f"by time. If they are too few for that: {_FEWER_FOLDS}"
        )
    inform("Windows that hold targets of the validation rows are left out of the training rows.")
    return Split(split.validation, split.rows, training[is_clear])


def _require_unscattered(neighbours: NDArray[np.integer], folds: list[Split]) -> None:
    """Overlapping rows in no known order are sound only where the folds keep them together."""
    validated = leaked = 0
    for split in folds if len(neighbours) else ():
        is_validated = np.isin(neighbours, split.validation)
        validated += int(is_validated.sum())
        leaked += int((is_validated & np.isin(neighbours[:, ::-1], split.training)).sum())
    if 3 * leaked > validated:
        raise TpuMagicError(
            "The rows of `x` are overlapping windows that are shuffled, so a split would validate "
            "on steps that it trains on. Pass them in the order of time, one series after "
            "another: `fit` shuffles them itself. Or pass windows of a later period as `x_val`."
        )


@contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """For a splitter of the user's own that draws from NumPy's global generator."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
