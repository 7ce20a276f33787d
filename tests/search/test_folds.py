"""`cv`, `groups` and `repeats`: which rows each evaluation gets, and what a trial makes of them."""

import tracemalloc

import numpy as np
import optuna
import pandas as pd
import pytest
from scipy import sparse
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    StratifiedShuffleSplit,
    TimeSeriesSplit,
)
from support.scans import Calls, X, Y, linear_model, noticing, points, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError
from tpu_magic.data.splits import ScanData
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search.folds import Folds

pytestmark = pytest.mark.usefixtures("runtime")
ROWS = np.arange(40)
CLASSES = np.repeat([0, 1, 2], [24, 8, 8])
ONE = {"a": [1]}


class ByFold(Calls):
    """A score that depends on the parameter, on the rows, and on the evaluation's seed."""

    __slots__ = ()

    def __call__(self, x_train, y_train, x_val, y_val, params):
        super().__call__(x_train, y_train, x_val, y_val, params)
        return {"val_loss": [9, params["a"] + x_val.mean() + np.random.rand() / 100]}, None


def validated(calls):
    return [np.asarray(call[2]).tolist() for call in calls.data]


def folds_of(y=ROWS / 7, **options):
    calls = Calls()
    quick_scan(calls, ONE, ROWS, y, fresh=True, **options)
    return [(call[0], call[2]) for call in calls.data]


def test_fold_scores_equal_a_hand_written_loop_in_plain_keras(runtime):
    def model(x_train, y_train, x_val, y_val, params):
        net = linear_model(params["rate"])
        net.set_weights([np.full((3, 1), 0.1), np.zeros(1)])
        options = {"validation_data": (x_val, y_val), "shuffle": False, "verbose": 0}
        return net.fit(x_train, y_train, 12, 3, **options), net

    # Several TensorFlow devices would fill up a short last batch, so they get none.
    x, y = (X, Y) if runtime.backend == "jax" else (X[:36], Y[:36])
    splitter, rates = KFold(3, shuffle=True, random_state=0), [0.02, 0.1]
    expected = [
        model(x[fit], y[fit], x[score], y[score], {"rate": rate})[0].history["val_loss"][-1]
        for rate in rates
        for fit, score in splitter.split(x)
    ]
    result = quick_scan(model, {"rate": rates}, x, y, cv=splitter)
    np.testing.assert_allclose(result.folds["val_loss"], expected, rtol=1e-4)
    by_trial = np.reshape(expected, (2, 3))
    np.testing.assert_allclose(result.data["val_loss"], by_trial.mean(1), rtol=1e-4)
    np.testing.assert_allclose(result.data["val_loss_std"], by_trial.std(1, ddof=1), rtol=1e-3)


@pytest.mark.once
class TestRows:
    def test_all_trials_get_the_same_shuffled_folds_from_the_seed(self):
        calls = Calls()
        quick_scan(calls, {"a": [1, 2]}, ROWS, ROWS / 7, cv=4, seed=0)
        first = validated(calls)[:4]
        assert validated(calls)[4:] == first
        assert sorted(np.concatenate(first)) == ROWS.tolist() != np.concatenate(first).tolist()
        assert all(sorted([*call[0], *call[2]]) == ROWS.tolist() for call in calls.data)
        assert [rows.tolist() for _, rows in folds_of(cv=4, seed=0)] == first
        assert [rows.tolist() for _, rows in folds_of(cv=4, seed=1)] != first

    @pytest.mark.parametrize(
        "y",
        [
            CLASSES,
            CLASSES[:, None].astype(float),
            np.eye(3)[CLASSES],
            pd.get_dummies(CLASSES),
            sparse.csr_matrix(np.eye(3)[CLASSES]),
            pd.Series(np.array(["cat", "dog", "eel"])[CLASSES]),
            {"kind": CLASSES, "size": ROWS / 7},
        ],
        ids=["numbers", "a column", "one-hot", "a frame", "sparse", "text", "two outputs"],
    )
    def test_class_labels_are_stratified(self, y):
        counts = [np.bincount(CLASSES[rows]).tolist() for _, rows in folds_of(y, cv=8)]
        assert counts == [[3, 1, 1]] * 8

    @pytest.mark.parametrize("options", [{"cv": 4}, {"cv": GroupKFold(2)}, {}], ids=repr)
    def test_a_group_stays_on_one_side(self, options):
        groups = np.array([f"patient {row // 2}" for row in ROWS])
        for fit, score in folds_of(CLASSES, groups=groups, **options):
            assert not set(groups[fit]) & set(groups[score])
            assert len(fit) + len(score) == 40
            if options == {"cv": 4}:
                assert np.bincount(CLASSES[score]).tolist() == [6, 2, 2]

    @pytest.mark.parametrize(
        "splitter", [TimeSeriesSplit(3), StratifiedShuffleSplit(1, test_size=0.25, random_state=1)]
    )
    def test_a_splitter_or_its_pairs_give_its_own_rows(self, splitter):
        expected = list(splitter.split(ROWS, CLASSES))
        np.testing.assert_equal(folds_of(np.eye(3)[CLASSES], cv=splitter), expected)
        np.testing.assert_equal(folds_of(cv=splitter.split(ROWS, CLASSES)), expected)

    @pytest.mark.parametrize("options", [{"cv": 4}, {"groups": ROWS // 2}], ids=list)
    def test_training_rows_come_shuffled_as_they_do_without_folds(self, options):
        for fit, _ in folds_of(**options):
            assert abs(np.corrcoef(fit, np.arange(len(fit)))[0, 1]) < 0.6

    def test_many_folds_of_many_rows_take_little_memory(self):
        x = np.zeros((20_000, 1))
        data = ScanData.given(x, None, None, None, None, False, has_folds=True)
        tracemalloc.start()
        try:
            with pytest.raises(TpuMagicError, match="over 1,000 folds"):
                Folds(LeaveOneOut(), data)
            for cv in 200, KFold(200):
                Folds(cv, data)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 200 * x.nbytes / 5

    def test_the_folds_digest_is_that_of_their_list(self):
        """As the second release stored it."""
        data = ScanData.given(X, Y, None, None, None, False, has_folds=True)
        assert Folds(4, data).digest == digest_of(
            [*KFold(4, shuffle=True, random_state=0).split(X)]
        )

    def test_an_unseeded_splitter_resumes_and_another_splitter_does_not(self):
        assert quick_scan(cv=KFold(3, shuffle=True)).details["reused"] == 0
        assert quick_scan(cv=KFold(3, shuffle=True)).details["reused"] == 6
        result, said = noticing(cv=KFold(3))
        assert result.details["reused"] == 0
        assert "the folds changed" in said

    def test_frames_and_nests_are_divided_row_by_row(self):
        calls, frame = Calls(), pd.DataFrame({"n": ROWS}, index=ROWS[::-1])
        quick_scan(calls, ONE, [frame, sparse.csr_matrix(ROWS[:, None])], ROWS, cv=2)
        for _, _, (left, right), y_val in calls.data:
            assert left["n"].tolist() == right.toarray()[:, 0].tolist() == y_val.tolist()

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"cv": 3, "x_val": X, "y_val": Y}, "`cv` and `x_val` both"),
            ({"cv": 3, "x": iter([]), "y": None}, "`cv` divides rows, and `x` is a stream"),
            ({"cv": 41}, "41 folds of 40 rows"),
            ({"cv": 5, "groups": ROWS // 10}, "5 folds of 4 groups"),
            ({"cv": 2, "groups": ROWS[:7]}, r"`groups` has the shape \(7,\).*40 rows"),
            ({"groups": [None, *ROWS[1:]]}, "missing values"),
            ({"groups": ROWS * 0}, "`groups` has 1 group"),
            ({"cv": 1}, "`cv` is 1. Pass 2 to"),
            ({"cv": "5"}, "`cv` is '5'. Pass a number of folds"),
            ({"cv": KFold}, "Pass a number of folds"),
            ({"cv": GroupKFold(2)}, "cannot divide this data.*groups"),
            ({"cv": []}, "gives no folds"),
            ({"cv": [([0, 1], [40])]}, "from 0 to 39"),
            ({"cv": [([0, 1], [1, 2])]}, "validates on rows that it trains on"),
            ({"cv": KFold(4), "groups": ROWS % 8}, "ignores `groups`.*GroupKFold"),
            ({"cv": [([0], [8])], "groups": ROWS % 8}, "ignores `groups`"),
            ({"cv": [1, 2]}, "`cv` holds 1"),
            ({"repeats": 0}, "`repeats` is 0"),
            ({"confirm": True}, "`confirm` is True"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_refusals(self, options, message, tmp_path):
        with pytest.raises(TpuMagicError, match=message):
            quick_scan(**options)
        assert not list(tmp_path.iterdir())


def scan_folds(calls, params=None, **options):
    options = {"cv": KFold(4), "seed": 0, "x": ROWS, "y": ROWS} | options
    return quick_scan(calls, params or {"a": [3, 1, 2]}, **options)


@pytest.mark.once
class TestTrials:
    def test_a_row_is_the_mean_of_its_evaluations(self):
        result = scan_folds(ByFold(), repeats=2)
        for shown in result, tpu_magic.load("quick"):
            assert len(shown.folds) == 24 == shown.folds["val_loss"].nunique()
            scores = shown.folds.groupby("trial")["val_loss"]
            np.testing.assert_allclose(shown.data["val_loss"], scores.mean())
            np.testing.assert_allclose(shown.data["val_loss_std"], scores.std())
            assert shown.round_history[0]["val_loss"] == [9, pytest.approx(scores.mean()[0])]
            assert shown.best_params == {"a": 1}

    @pytest.mark.parametrize("status", ["failed", "diverged"])
    def test_one_bad_evaluation_keeps_a_trial_from_winning(self, status):
        def model(x_train, y_train, x_val, y_val, params):
            if params["a"] == 1 and 15 in x_val:
                return {"val_loss": np.nan if status == "diverged" else 1 / 0}
            return {"val_loss": params["a"]}

        result = scan_folds(model)
        assert result.data["status"].tolist() == ["completed", status, "completed"]
        assert np.isnan(result.data["val_loss"][1])
        assert result.folds.query("trial == 1")["status"].tolist() == ["completed", status]
        assert result.best_params == {"a": 2}

    @pytest.mark.parametrize("search", ["grid", "tpe"])
    def test_resuming_loses_no_finished_evaluation(self, search):
        calls = ByFold()
        calls.faults[7] = KeyboardInterrupt()
        with pytest.raises(KeyboardInterrupt):
            scan_folds(calls, search=search)
        resumed = scan_folds(calls, search=search)
        assert len(calls.params) == 13
        whole = scan_folds(ByFold(), search=search, name="whole")
        assert resumed.folds["val_loss"].equals(whole.folds["val_loss"])

    def test_retry_runs_only_what_failed_and_what_came_after(self):
        calls = ByFold()
        calls.faults[7] = ValueError()
        scan_folds(calls)
        assert len(calls.params) == 11
        assert set(scan_folds(calls, retry=True).data["status"]) == {"completed"}
        assert len(calls.params) == 13

    @pytest.mark.parametrize(("cv", "folds"), [(None, 1), (2, 2)])
    def test_changing_repeats_runs_only_new_evaluations(self, cv, folds):
        calls = ByFold()
        once = scan_folds(calls, cv=cv).data["val_loss"]
        thrice = scan_folds(calls, cv=cv, repeats=3)
        assert len(calls.params) == 3 * folds * 3
        whole = scan_folds(ByFold(), cv=cv, repeats=3, name="whole")
        for result in thrice, tpu_magic.load("quick"):
            assert result.folds["val_loss"].equals(whole.folds["val_loss"])
        assert scan_folds(calls, cv=cv).data["val_loss"].equals(once)
        assert scan_folds(calls, cv=cv, repeats=3).data["val_loss"].equals(whole.data["val_loss"])
        assert len(calls.params) == 3 * folds * 3

    def test_repeats_work_on_the_users_own_validation_rows(self):
        result = scan_folds(ByFold(), cv=None, x_val=ROWS[:3], y_val=ROWS[:3], repeats=3)
        assert result.folds["repeat"].tolist() == [0, 1, 2] * 3
        assert (result.data["val_loss_std"] > 0).all()

    def test_a_pruner_judges_like_against_like(self):
        """The first fold is far the easiest, and a=-0.5 is good on that one alone."""

        def model(x_train, y_train, x_val, y_val, params):
            a = params["a"]
            return {"val_loss": x_val.mean() + (abs(a) * 20 if a < 0 and 0 not in x_val else a)}

        result = scan_folds(model, {"a": [1, 2, 3, 4, 5, 9, -0.5, 0]}, prune="median")
        assert result.data["status"].tolist()[5:] == ["pruned", "pruned", "completed"]
        assert result.folds["trial"].value_counts()[[5, 6, 7]].tolist() == [1, 2, 4]

    @pytest.mark.parametrize("make", [lambda: "median", optuna.pruners.SuccessiveHalvingPruner])
    def test_a_resumed_pruner_judges_folds_as_an_unbroken_one(self, make):
        params = {"a": [5, 3, 6, 2, 4, 9, 1, 8, 3.5, 0, 7]}
        whole = scan_folds(ByFold(), params, prune=make(), name="whole")
        assert (whole.data["status"] == "pruned").sum() >= 3
        calls = ByFold()
        calls.faults[len(whole.folds) - 3] = KeyboardInterrupt()
        with pytest.raises(KeyboardInterrupt):
            scan_folds(calls, params, prune=make())
        assert (
            scan_folds(calls, params, prune=make())
            .folds["val_loss"]
            .equals(whole.folds["val_loss"])
        )
        unpruned = scan_folds(calls, params)
        assert len(unpruned.folds) == 44 == len(calls.params) - 1
        assert points(unpruned, "a") == points(whole, "a")
