"""`confirm`: the best trials run again, and the winner is named with what the data can tell."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.model_selection import KFold, TimeSeriesSplit
from support.old_runs import as_format_1
from support.scans import Calls, noticing, quick_scan

import tpu_magic
from tpu_magic import storage
from tpu_magic.search.confirmation import compare, summary_of
from tpu_magic.storage import Ranking

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
ROWS = np.arange(40)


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
        assert re.search(r"Trial 0 wins with 1\.0\d+ \(0\.9\d+ to 1\.1\d+\), steadily", repr(shown))
    assert len(calls.params) == 64


def test_a_later_scan_without_confirm_keeps_the_winner_or_says_why_not():
    calls = Lucky()
    confirmed(calls)
    for params in {"a": [1, 2, 3, 4]}, {"a": [1, 2, 3, 4, 5]}:
        for shown in confirmed(calls, params, confirm=None), tpu_magic.load("quick"):
            assert shown.best_params == {"a": 1}
            assert len(shown.confirmation) == 3
    assert tpu_magic.runs("quick")["best"][0] == shown.data["val_loss"][0]

    result, said = noticing(calls, {"a": [1, 2, 3, 0.5]}, ROWS, ROWS / 7, seed=0)
    assert "confirmation no longer counts" in said
    for shown in result, tpu_magic.load("quick"):
        assert (shown.best_params, shown.confirmation) == ({"a": 3}, None)
        assert "confirmation no longer counts" in repr(shown)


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
    assert "The confirmation did not finish" in repr(tpu_magic.load("quick"))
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


def one_feature(x_train, y_train, x_val, y_val, params):
    """Least squares on one column. Its scores on splits of one data set are truly correlated."""
    seen, unseen = x_train[:, params["column"]], x_val[:, params["column"]]
    return {"val_loss": np.mean((y_val - unseen * (seen @ y_train) / (seen @ seen)) ** 2)}


def names_a_lead(seed, weights, **options):
    random = np.random.default_rng(seed)
    x = random.normal(size=(200, 2))
    y = x @ weights + random.normal(size=200)
    options |= {"name": f"set {seed}", "x": x, "y": y, "together": 1, "save_weights": False}
    table = confirmed(one_feature, {"column": [0, 1]}, confirm=2, **options).confirmation
    return table["trial"][0] if not table["tied"].all() else None


@pytest.mark.parametrize("options", [{}, {"cv": 5}], ids=["a hold-out", "folds"])
def test_equal_settings_seldom_get_a_lead_and_a_better_one_does(options):
    """Without the correction, about half of the equal pairs would."""
    leads = [names_a_lead(seed, [1, 1], **options) for seed in range(20)]
    assert leads.count(None) >= 17
    assert [names_a_lead(seed, [1, 3], **options) for seed in range(20, 23)] == [1] * 3


def judged(scores, splits=range(20), overlap=0.25):
    scores = {number: np.array(own, float) for number, own in scores.items()}
    return compare(Ranking(), scores, list(splits), overlap)


def test_the_interval_has_nadeau_and_bengio_s_variance():
    scores = np.random.default_rng(0).normal(1, 0.1, 20)
    error = scores.std(ddof=1) * np.sqrt(1 / 20 + 0.25)
    table = judged({0: scores})
    assert (table.low[0], table.high[0]) == pytest.approx(
        stats.t.interval(0.95, 19, scores.mean(), error)
    )


def test_a_split_that_repeats_is_one_sample():
    scores = np.tile([1.0, 2.0, 4.0], 6) + np.repeat([-0.1, 0.1], 9)
    repeated, once = judged({0: scores}, [0, 1, 2] * 6), judged({0: [1, 2, 4]}, range(3))
    assert repeated.low + repeated.high == pytest.approx(once.low + once.high)


def test_on_one_split_the_seeds_are_the_samples_and_the_sentence_says_so():
    result = confirmed(Lucky(), x_val=ROWS[:5], y_val=ROWS[:5])
    assert "ahead of trials 1 and 2. Only the seeds varied" in " ".join(repr(result).split())
    assert "Only the seeds" not in repr(confirmed(Lucky()))


def test_a_lone_finalist_is_not_called_confirmed():
    text = " ".join(repr(confirmed(Lucky(), {"a": [1]})).split())
    assert text.count("confirmed") == text.count("not confirmed") == 1


def test_a_finalist_above_a_tied_one_is_tied():
    noise = np.random.default_rng(0).normal(0, 1, (2, 20))
    noise -= noise.mean(1, keepdims=True)
    table = judged({0: noise[0] / 1e3, 1: np.full(20, 0.1), 2: 0.2 + noise[1], 3: np.full(20, 9)})
    assert (table.numbers, table.tied) == ([0, 1, 2, 3], [True, True, True, False])


def test_pairing_finds_a_difference_that_the_splits_would_hide():
    random = np.random.default_rng(0)
    split = random.normal(0, 1, 20)
    table = judged(
        {n: split + gap + random.normal(0, 0.01, 20) for n, gap in enumerate([0, 0.05, 0])}
    )
    assert dict(zip(table.numbers, table.tied, strict=True)) == {0: True, 1: False, 2: True}
    assert table.low[2] < table.high[0]


def test_the_sentence():
    noise = np.tile([-0.012, 0.012], 10)
    scores = {4: 0.082 - noise, 17: 0.081 + noise, 9: 0.083 - noise, 2: 0.2 + noise}
    assert summary_of(judged(scores), {n: n for n in scores}) == (
        "Trial 17 wins with 0.081 (0.0624 to 0.0996); trials 4 and 9 are as good, as far as this "
        "data can tell."
    )


class SeedsItself(Calls):
    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        np.random.seed(42)
        curve = np.random.rand(5) + arguments[4]["a"] * (100 + arguments[2].mean())
        return {"val_loss": curve.tolist()}, None


@pytest.mark.parametrize("together", ["auto", 1])
def test_copies_of_one_run_confirm_nothing(together):
    calls, options = SeedsItself(), {"x_val": ROWS[:5], "y_val": ROWS[:5], "together": together}
    for _ in range(2):
        result, said = noticing(calls, {"a": [1, 2]}, ROWS, ROWS, confirm=2, **options)
        assert len(calls.params) == 2 + 2 * 3
        assert "same result with every seed" in said
    for shown in result, tpu_magic.load("quick"):
        assert shown.confirmation["tied"].all()
        assert shown.confirmation[["low", "high"]].isna().all(axis=None)
        assert "not confirmed" in " ".join(repr(shown).split())


def test_with_its_own_seed_a_function_is_still_judged_by_the_splits_that_differ():
    table = confirmed(SeedsItself(), {"a": [1, 2]}, cv=TimeSeriesSplit(3)).confirmation
    assert table[["evaluations", "tied"]].values.tolist() == [[5, True], [5, False]]


@pytest.mark.parametrize("cv", [None, 2])
def test_repeats_that_are_copies_end_at_the_second(cv):
    calls, folds = SeedsItself(), cv or 1
    result, said = noticing(calls, {"a": [1, 2]}, ROWS, ROWS, repeats=6, cv=cv, together=1)
    assert "same result with every seed" in said
    assert len(result.folds) == len(calls.params) == 2 * 2 * folds
    assert quick_scan(calls, {"a": [1, 2]}, ROWS, ROWS, repeats=6, cv=cv).details["reused"] == 2


def test_copies_are_seen_although_the_first_run_rounded_otherwise():
    def model(*call):
        trial = tpu_magic.trial()
        is_first = trial.repeat == 0
        return {"val_loss": (np.arange(1, 6) * (1.01 if is_first else 1)).tolist()}, None

    options = {"x_val": ROWS[:5], "y_val": ROWS[:5], "together": 1}
    result, said = noticing(model, {"a": [1, 2]}, ROWS, ROWS, repeats=6, confirm=2, **options)
    assert (len(result.folds), "same result" in said) == (2 * 3, True)
    assert result.confirmation["evaluations"].tolist() == [3, 3]


def test_an_accuracy_that_comes_twice_is_no_copy():
    def model(*call):
        return {"val_loss": [0.5, 0.5, 0.25][tpu_magic.trial().repeat]}

    result, said = noticing(model, {"a": [1]}, repeats=3)
    assert (len(result.folds), "same result" in said) == (3, False)


@pytest.mark.parametrize(
    "options", [{}, {"cv": 5}, {"x_val": ROWS[:5], "y_val": ROWS[:5]}], ids=list
)
def test_a_confirmation_of_the_second_release_is_judged_again(options):
    result = confirmed(Lucky(), **options)
    evaluations = storage.read_run(result.path).evaluations
    as_format_1(
        result.path, "splits", "overlap", "split", low=[0] * 3, high=[0] * 3, tied=[True] * 3
    )
    assert storage.read_run(result.path).evaluations == evaluations
    pd.testing.assert_frame_equal(tpu_magic.load("quick").confirmation, result.confirmation)


@pytest.mark.parametrize(
    ("metric", "scores", "text"),
    [
        ("val_loss", [0.01, 0.02, 0.4], r"0\.1433 \(0 to 0\.6956\)"),
        ("val_accuracy", [1, 1, 0.9], r"\(0\.\d+ to 1\)"),
        ("val_r2", [0.01, 0.02, 0.4], r"\(-0\.409 to"),
        ("val_loss", [4e-14, 4.1e-14, 4.2e-14], r"4\.1e-14 \(3\.852e-14 to 4\.348e-14\)"),
        ("val_loss", [2, 2 + 1e-8, 2 + 2e-8], r"2\.00000001 \(1\.99999999 to 2\.00000003\)"),
    ],
)
def test_an_interval_keeps_to_the_values_that_its_metric_can_have(metric, scores, text):
    table = compare(Ranking(metric), {0: np.array(scores)}, [0, 1, 2], 0)
    assert re.search(text, summary_of(table, {0: 0}))
