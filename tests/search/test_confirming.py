"""`confirm`: the best trials run again, and the winner is named with what the data can tell."""

import re

import numpy as np
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit
from support.scans import Calls, noticing, quick_scan

import tpu_magic
from tpu_magic.data.splits import ScanData
from tpu_magic.search.confirmation import compare, summary_of
from tpu_magic.search.folds import Folds

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
ROWS = np.arange(40)
SCANS = 200


class Lucky(Calls):
    """The truth is `a`, but 3 scores best in the search, which is the first four calls."""

    __slots__ = ("draws",)

    def __init__(self):
        super().__init__()
        self.draws = []

    def __call__(self, *arguments):
        super().__call__(*arguments)
        self.draws.append(np.random.rand())
        a = arguments[4]["a"]
        is_lucky = a == 3 and len(self.params) <= 4
        return {"val_loss": 0 if is_lucky else a + self.draws[-1] / 10}


def confirmed(calls, params=None, **options):
    options = {"confirm": 3, "seed": 0, "x": ROWS, "y": ROWS / 7} | options
    return quick_scan(calls, params or {"a": [1, 2, 3, 4]}, **options)


def test_a_lucky_winner_gives_way_and_the_search_stays_as_it_was():
    calls = Lucky()
    plain = confirmed(calls, confirm=None)
    assert (plain.best_params, plain.confirmation) == ({"a": 3}, None)
    result = confirmed(calls)
    assert len(calls.params) == 4 + 3 * 20
    for shown in result, tpu_magic.load("quick"), confirmed(calls):
        assert shown.best_params == {"a": 1}
        assert shown.data.equals(plain.data)
        assert len(shown.folds) == 4
        table = shown.confirmation
        assert list(table) == ["trial", "mean", "low", "high", "evaluations", "tied"]
        assert table[["trial", "evaluations", "tied"]].values.tolist() == [
            [0, 20, True],
            [1, 20, False],
            [2, 20, False],
        ]
        assert table["low"][0] < 1.05 < table["high"][0]
        assert re.search(r"Trial 0 wins with 1\.0\d+ \(1\.0\d+ to 1\.0\d+\), steadily", repr(shown))
    assert len(calls.params) == 64
    assert confirmed(calls, confirm=None).best_params == {"a": 3}


@pytest.mark.parametrize(
    ("options", "evaluations", "splits"),
    [
        ({}, 20, 20),
        ({"cv": 3}, 18, 18),
        ({"cv": 25}, 20, 20),
        ({"cv": KFold(5, shuffle=True, random_state=0)}, 20, 20),
        ({"cv": TimeSeriesSplit(3)}, 18, 3),
        ({"x_val": ROWS[:5], "y_val": ROWS[:5]}, 20, 1),
    ],
    ids=["a hold-out", "folds", "many folds", "a seeded splitter", "by time", "own rows"],
)
def test_finalists_share_fresh_seeds_and_splits_under_the_users_rule(options, evaluations, splits):
    calls = Lucky()
    searched = len(confirmed(calls, {"a": [1, 2]}, confirm=2, **options).folds)
    seen = [(tuple(data[2]), draw) for data, draw in zip(calls.data, calls.draws, strict=True)]
    search, first, second = seen[:searched], seen[searched::2], seen[searched + 1 :: 2]
    assert first == second
    assert len({draw for _, draw in first} - {draw for _, draw in search}) == evaluations
    fresh, used = {rows for rows, _ in first}, {rows for rows, _ in search}
    assert len(fresh) == splits
    if options.get("cv") != 25:  # Folds of one row come again by chance.
        assert fresh == used if splits < evaluations else fresh.isdisjoint(used)


def test_an_interrupted_confirmation_goes_on_and_a_failed_finalist_cannot_win():
    calls = Lucky()
    calls.faults = {9: ValueError("unstable"), 20: KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        confirmed(calls)
    assert tpu_magic.load("quick").confirmation is None
    result = confirmed(calls)
    assert len(calls.params) == 4 + 2 * 20 + 2 + 1
    assert result.best_params == {"a": 2}
    assert result.confirmation["trial"].tolist() == [1, 2, 0]
    assert "trial 0 failed or diverged when run again" in repr(result)
    assert confirmed(calls, retry=True).best_params == {"a": 1}


def test_a_higher_score_can_win_and_pruning_spares_the_finalists():
    def model(*call):
        return {"val_accuracy": call[4]["a"] + np.random.rand() / 10}

    result = confirmed(model, metric="val_accuracy", cv=2, prune="median", confirm=9)
    assert result.confirmation["trial"].tolist() == [3, 2, 1, 0]
    assert set(result.confirmation["evaluations"]) == {20}


def test_with_no_time_left_the_search_s_winner_stands():
    confirmed(Lucky(), confirm=None)
    result, said = noticing(
        Lucky(),
        {"a": [1, 2, 3, 4]},
        ROWS,
        ROWS / 7,
        seed=0,
        confirm=3,
        time_limit="2020-01-01 00:00",
    )
    assert (result.confirmation, result.best_params) == (None, {"a": 3})
    assert "left no time for `confirm`" in said


def test_equal_settings_are_tied_and_the_winner_s_interval_covers_the_truth():
    """Each of the scans picks 5 of 24 equal settings by luck, and scores them on its own splits.

    A split moves every score alike, and each evaluation adds noise that is skewed like a loss.
    """
    folds = Folds(None, ScanData.given(ROWS, ROWS, None, None, 0.3, False))
    tied, covered = [], []
    for seed in range(SCANS):
        splits = folds.splits(seed, confirms=True, shuffles_windows=False)
        hardness = [splits.arguments(each)[2].mean() - ROWS.mean() for each in (0, *splits.fresh)]
        noise = np.random.default_rng(seed).gamma(8, 0.01, (24, len(hardness))) - 0.08
        scores = 0.5 + np.array(hardness) / 200 + noise
        finalists = {n: scores[n, 1:] for n in np.argsort(scores[:, 0])[:5]}
        confirmation = compare("val_loss", "min", finalists)
        tied.append(all(confirmation.tied))
        covered.append(confirmation.low[0] <= 0.5 <= confirmation.high[0])
    assert np.mean(tied) >= 0.9
    assert np.mean(covered) >= 0.9


def test_pairing_finds_a_difference_that_the_splits_would_hide():
    random = np.random.default_rng(0)
    split = random.normal(0, 1, 20)
    scores = {n: split + gap + random.normal(0, 0.01, 20) for n, gap in enumerate([0, 0.05, 0])}
    confirmation = compare("val_loss", "min", scores)
    assert dict(zip(confirmation.numbers, confirmation.tied, strict=True)) == {
        0: True,
        1: False,
        2: True,
    }
    assert confirmation.low[2] < confirmation.high[0]


def test_the_sentence():
    noise = np.tile([-0.012, 0.012], 10)
    scores = {4: 0.082 - noise, 17: 0.081 + noise, 9: 0.083 - noise, 2: 0.2 + noise}
    assert summary_of(compare("val_loss", "min", scores), {n: n for n in scores}) == (
        "Trial 17 wins with 0.081 (0.073 to 0.089); trials 4 and 9 are as good, as far as this "
        "data can tell."
    )
