"""The frames of a result, and the order of its winners."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.scans import formula, linear_model, points, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning, storage
from tpu_magic.common.notices import recording

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("runtime")]


def by_fold(x_train, y_train, x_val, y_val, params):
    evaluation = tpu_magic.trial()
    return {"val_loss": [params["a"] * (1 + evaluation.fold + 2 * evaluation.repeat)]}, None


def test_data_has_the_mean_and_spread_of_the_rows_of_folds():
    result = quick_scan(by_fold, {"a": [2, 1], "val_loss_std": ["x"]}, cv=2, repeats=2)
    for folds in result.folds, tpu_magic.load("quick").folds:
        assert list(folds) == ["trial", "fold", "repeat", "round_epochs", "status", "val_loss"]
        assert folds.query("trial == 1")["val_loss"].tolist() == [1, 3, 2, 4]
    scores = result.folds.groupby("trial")["val_loss"]
    assert result.data["val_loss"].tolist() == scores.mean().tolist() == [5, 2.5]
    assert result.data["val_loss_std"].tolist() == pytest.approx(scores.std().tolist())
    assert result.data["param__val_loss_std"].tolist() == ["x", "x"]


def test_a_plain_scan_has_one_evaluation_a_trial_and_no_spread():
    result = quick_scan()
    assert result.folds["val_loss"].equals(result.data["val_loss"])
    assert not result.data.filter(like="_std").size
    assert result.confirmation is None


def test_the_winner_follows_the_confirmation_whose_trials_are_rows():
    def tagged(*call):
        model = linear_model()
        model.set_weights([np.zeros((3, 1)), np.array([call[4]["a"]])])
        return {"val_loss": [call[4]["a"]]}, model

    path = quick_scan(tagged, {"a": [0, 1, 2, 3, 4]}).path
    with storage.writing(path) as writer:
        writer.add(replace(writer.run.session, left_out=[0]))
        means = [1.0, 2.0, math.nan]
        finalists = [3, 2, 1], means, means, means, [5, 5, 1], [True, False, False]
        writer.add(storage.Confirmation("val_loss", *finalists))
    with pytest.warns(TpuMagicWarning, match="all_trials=True"):
        result = tpu_magic.load(path)
    assert list(result.confirmation) == ["trial", "mean", "low", "high", "evaluations", "tied"]
    assert result.data.loc[result.confirmation["trial"], "a"].tolist() == [3, 2, 1]
    assert result.best_params == {"a": 3}
    assert [model.get_weights()[1][0] for model in result.best_models(4)] == [3, 2, 4, 1]
    assert result.best_model("val_loss", asc=True).get_weights()[1] == [3]
    assert result.best_model("val_loss", asc=False).get_weights()[1] == [4]


def test_load_says_what_it_leaves_out_and_can_include_it():
    quick_scan(params={"a": [1, 2], "b": [10]})
    quick_scan(params={"a": [3], "b": [10]})
    with pytest.warns(TpuMagicWarning, match="also holds 2 trials"):
        assert points(tpu_magic.load("quick")) == [(3, 10)]
    with recording() as notices:
        everything = tpu_magic.load("quick", all_trials=True)
    assert not notices
    assert points(everything) == [(1, 10), (2, 10), (3, 10)]
    assert everything.best_params == {"a": 2, "b": 10}
    with pytest.raises(TpuMagicError, match="`all_trials` is 'no'"):
        tpu_magic.load("quick", all_trials="no")


def test_parameters_of_another_branch_are_blank():
    result = quick_scan(formula, [{"a": [1], "on": [True]}, {"b": [10], "name": [None, "x"]}])
    for data in result.data, tpu_magic.load("quick").data:
        assert data["a"].isna().tolist() == data["on"].isna().tolist() == [False, True, True]
        assert [repr(value) for value in data["name"]] == ["nan", "None", "'x'"]
        assert data["b"].dtype == "Int64"
    assert result.best_params == {"b": 10, "name": None}


def test_a_removed_model_says_why_it_is_gone():
    result = quick_scan(
        lambda *call: ({"val_loss": [call[4]["a"]]}, linear_model()), {"a": [2, 1]}, keep_models=1
    )
    for scan in result, tpu_magic.load("quick"):
        assert scan.best_model().built
        assert scan.saved_weights[0] is None
        with pytest.raises(TpuMagicError, match="removed, because `keep_models=1`"):
            scan.best_models(2)


def test_the_advice_widens_a_range_that_the_score_still_falls_along():
    params = {"a": [2], "b": [10, 20, 30, 40, 50, 60, 70, 80, 90]}
    result = quick_scan(params=params)
    for scan in result, tpu_magic.load("quick"):
        assert list(scan.advice) == ["kind", "parameter", "message"]
        assert scan.advice.query("kind == 'edge'")["parameter"].tolist() == ["b"]
        assert min(scan.next_params["b"]) < 10
    result.next_params["a"].append(3)
    assert params["a"] == [2]


class Depth:
    def __init__(self, layers):
        self.layers = layers


@pytest.mark.once
def test_reused_trials_have_the_scan_s_own_objects_and_no_placeholders():
    def function(*call):
        return {"val_loss": call[4]["depth"].layers}

    quick_scan(function, {"depth": [Depth(2), Depth(1)]})
    depths = [Depth(2), Depth(1)]
    result = quick_scan(function, {"depth": depths})
    assert result.details["reused"] == 2
    assert result.best_params["depth"] is depths[1]
