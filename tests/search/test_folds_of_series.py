"""A series and its windows are split by time, and what only looks like them is not."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.preprocessing import scale
from support.scans import Calls, quick_scan

from tpu_magic import TpuMagicError, windows
from tpu_magic.data.time_series import Gap, gap_of_series, scattered_neighbours

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("runtime")]
CHANCE = np.random.default_rng(0)
WALKS = CHANCE.normal(size=(400, 3)).cumsum(axis=0)
WALK, ROWS, ONE = WALKS[:, 0], np.arange(400), {"a": [1]}
X, Y = map(np.array, windows(WALK, 10))
X3, Y3 = map(np.array, windows(WALKS, 10))
LETTERS = np.eye(12)[CHANCE.integers(12, size=400)]
LAGS = pd.DataFrame({"shop": "a", "noise": CHANCE.random(390), **{n: X[:, -n] for n in (1, 2, 3)}})

# x, y, and how many rows before and after a row hold its targets.
SERIES = {
    "a loop": (X, Y, 0, 10),
    "few rows": (X[:8, -3:], Y[:8], 0, 3),
    "a stride": (*windows(WALK, 10, stride=5), 0, 2),
    "a horizon": (*windows(WALK, 10, horizon=30), 0, 39),
    "one step": (WALK[:-1], WALK[1:], 0, 1),
    "several targets": (X[:-3], sliding_window_view(Y, 4), 3, 13),
    "labels": (X, X[:, -1] < Y, 9, 9),
    "features": (X3, Y3, 0, 10),
    "flat": (X3.reshape(390, -1), Y3[:, 1], 0, 10),
    "time last": (X3.transpose(0, 2, 1), Y3, 0, 10),
    "two inputs": ({"long": X, "short": X3[:, -2:]}, Y, 0, 10),
    "lag columns": (LAGS, pd.Series(Y), 0, 3),
    "scaled columns": (scale(X), scale(Y), 0, 10),
    "scaled rows": (X / X[:, :1].clip(1) - X[:, :1], Y - X[:, 0], 10, 10),
    "one-hot letters": (*windows(LETTERS, 10), 0, 10),
    "ten series": (X[ROWS[:390] % 39 < 29], Y[ROWS[:390] % 39 < 29], 0, None),
    "a plain series": (WALKS, WALK, 0, 0),
}


def sprites():
    images, sprite = np.zeros((300, 24, 24)), CHANCE.random((8, 8))
    for image, (top, left) in zip(images, CHANCE.integers(1, 15, (300, 2)), strict=True):
        image[top : top + 8, left : left + 8] = sprite
    return images


TOKENS = CHANCE.zipf(1.5, (400, 12)) * (np.arange(12) < CHANCE.integers(1, 12, (400, 1)))
LOOKALIKES = {
    "constant": np.ones((400, 5)),
    "repeated": WALKS.repeat(4, axis=0),
    "tiled": np.tile(X[:5], (80, 1)),
    "identity": np.eye(40),
    "weekdays": np.c_[np.eye(7)[ROWS % 7], CHANCE.random(400)],
    "classes in turn": 9 * np.eye(3)[ROWS % 3] + CHANCE.random((400, 3)),
    "one-hot": LETTERS,
    "bits": CHANCE.integers(2, size=(200, 8)),
    "all bits": ROWS[:256, None] >> np.arange(8) & 1,
    "small numbers": CHANCE.integers(4, size=(400, 5)),
    "sorted": np.c_[ROWS, ROWS**2, np.sin(ROWS / 50), np.cos(ROWS / 50)],
    "padded after": TOKENS,
    "padded before": TOKENS[:, ::-1],
    "pairs": WALKS[CHANCE.integers(400, size=(400, 2))],
    "sprites": sprites(),
    "digits": load_digits().images,
    "iris": load_iris().data,
}


def calls_of(x=X, y=Y, **options):
    calls = Calls()
    quick_scan(calls, options.pop("params", ONE), x, y, fresh=True, **options)
    return calls.data


@pytest.mark.parametrize("kind", SERIES)
def test_a_series_is_known_by_its_values(kind):
    x, y, before, after = SERIES[kind]
    gap = gap_of_series(x, y, None)
    assert gap == Gap(before, gap.after if after is None else after)


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_other_rows_are_not_taken_for_one(kind):
    x = LOOKALIKES[kind]
    assert gap_of_series(x, np.arange(len(x)) % 2, None) is None
    assert not len(scattered_neighbours(x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cv": 3, "confirm": 2, "params": {"a": [1, 2]}},
        {"cv": TimeSeriesSplit(3)},
        {"cv": KFold(3)},
        {"cv": 3, "groups": ROWS[:387] // 50},
    ],
    ids=list,
)
def test_no_training_row_holds_a_validation_target(options):
    for x, y, _, y_val in calls_of(*SERIES["several targets"][:2], **options):
        assert len(x) > 80
        assert not np.isin(y_val, np.c_[x, y]).any()


def test_later_rows_validate_and_a_sound_splitter_keeps_its_rows():
    ((_, y, _, y_val),) = calls_of()
    np.testing.assert_equal([y, y_val], [Y[:273], Y[273:]])
    for cv in TimeSeriesSplit(4), 4:
        ends = [len(y) + len(y_val) for _, y, _, y_val in calls_of(cv=cv)]
        assert ends == [156, 234, 312, 390]


def test_each_class_that_was_recorded_in_one_piece_is_on_both_sides():
    ((_, y, _, y_val),) = calls_of(X, ROWS[:390] // 130)
    assert set(y) == set(y_val) == {0, 1, 2}


def test_groups_that_are_series_of_their_own_keep_their_splits():
    x = np.concatenate([windows(part, 5)[0] for part in np.split(WALK, 10)])
    options = {"groups": ROWS[:350] // 35, "cv": 2}
    assert [len(call[0]) for call in calls_of(x, x[:, 0], **options)] == [175, 175]
    order = CHANCE.permutation(350)
    assert len(calls_of(x[order], x[order, 0], cv=GroupKFold(2), groups=order // 35)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": KFold(3, shuffle=True)}, "overlapping windows.*Pass a number as `cv`"),
        ({"x": CHANCE.permutation(X3)[:300], "y": Y[:300]}, "shuffled.*order of time"),
        ({"x": windows(np.zeros(4_000_000), 2_000_000)[0], "y": None}, "would copy.*`x_val`"),
    ],
    ids=["a splitter", "shuffled", "giant"],
)
def test_refusals(options, message, tmp_path):
    with pytest.raises(TpuMagicError, match=message):
        calls_of(**options)
    assert not list(tmp_path.iterdir())


def test_a_run_that_shuffled_windows_is_not_continued(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("tpu_magic.search.folds.gap_of_series", lambda *_: None)
        earlier.setattr("tpu_magic.search.folds._require_unscattered", lambda *_: None)
        quick_scan(x=X, y=Y)
    assert [quick_scan(x=X, y=Y).details["reused"] for _ in range(2)] == [0, 6]


def cutting(x, y, x_val, y_val, params):
    return {"val_loss": float(len(windows(scale(x), 5)[0]) + len(windows(x_val, 5)[0]))}


def test_windows_refuses_rows_that_the_scan_has_shuffled():
    for cv in None, KFold(3, shuffle=True):
        with pytest.raises(TpuMagicError, match=r"has shuffled.*TimeSeriesSplit"):
            quick_scan(cutting, ONE, WALKS, WALKS, cv=cv)
    for y, cv in (WALKS, TimeSeriesSplit(3)), (WALK, None):
        assert quick_scan(cutting, ONE, WALKS, y, cv=cv).data["status"][0] == "completed"
