"""Who wins when the ranking is unknown or changes, and that no change of it destroys work."""

import numpy as np
import pytest
from support.scans import Calls, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
VALUES = {"a": [3, 1, 4, 2]}


class Returning(Calls):
    """Gives `a` under the name that `params` has, or as a bare number, and a model."""

    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        a, name = arguments[4]["a"], arguments[4].get("name", "val_loss")
        is_search = "confirm" not in tpu_magic.trial().folder.name
        score = a if is_search else np.random.rand() / 10 - a
        return {name: [score]} if name else score, linear_model() if is_search else None


def models_of(result):
    return {path.name for path in result.path.glob("models/*")}


@pytest.mark.parametrize(
    ("name", "first", "told", "winner"),
    [
        ("sharpe", {"metric": "sharpe"}, {"metric": "sharpe", "direction": "max"}, 4),
        ("loss", {}, {"metric": "loss"}, 1),
        ("", {}, {"direction": "max"}, 4),
        ("", {"cv": 2}, {"cv": 2, "metric": "val_accuracy"}, 4),
    ],
    ids=["an odd name", "no val_loss", "a bare number", "a bare number that gets a name"],
)
def test_no_trial_wins_until_the_scan_is_told_what_is_better(name, first, told, winner):
    calls, params = Returning(), VALUES | {"name": [name]}
    result, said = noticing(calls, params, confirm=2, refit=True, keep_models=1, **first)
    assert "No trial wins yet" in said
    assert len(models_of(result)) == len(calls.params) == len(result.folds)
    for shown in result, tpu_magic.load("quick"):
        assert "No trial wins yet" in repr(shown)
        assert "best " not in repr(shown)
        with pytest.raises(TpuMagicError, match=r"`direction=|`metric="):
            shown.best_model()
    assert tpu_magic.runs("quick")["best"].isna().all()

    result = quick_scan(calls, params, keep_models=1, **told)
    assert len(calls.params) == len(result.folds) == 4 * len(models_of(result))
    for shown in result, tpu_magic.load("quick"):
        assert shown.best_params["a"] == winner
        assert shown.data[shown.metric].tolist() == VALUES["a"]
        assert shown.folds[shown.metric].max() == 4


@pytest.mark.parametrize("name", ["", "loss"])
@pytest.mark.parametrize("option", [{"prune": "halving"}, {"search": "tpe"}], ids=list)
def test_an_option_that_steers_is_refused_at_the_first_result_without_a_ranking(name, option):
    calls = Returning()
    with pytest.raises(TpuMagicError, match=r"bare number|validation_data"):
        quick_scan(calls, VALUES | {"name": [name]}, together=1, **option)
    assert len(calls.params) == len(tpu_magic.load("quick").data) == 1


@pytest.mark.parametrize(
    ("change", "winner"),
    [
        ({"direction": "max"}, 4),
        ({"constraints": ["a > 2"]}, 3),
        ({"constraints": ["a > 9"]}, None),
        ({"params": {"a": [3, 4]}}, 3),
        ({"confirm": 2}, 2),
        ({"direction": "max", "cv": 2, "refit": True}, 4),
    ],
    ids=str,
)
def test_another_ranking_deletes_no_model_and_its_winner_trains_again(change, winner):
    calls = Returning()
    usual = {"params": VALUES, "keep_models": 1, "cv": change.get("cv"), "refit": "refit" in change}
    before = models_of(quick_scan(calls, **usual))
    changed = quick_scan(calls, **usual | change)
    if winner:
        assert changed.best_params == {"a": winner}
        assert changed.best_model().built
    after, count = models_of(changed), len(calls.params)
    assert after >= before
    assert len(after) == len(before) * (2 if winner else 1)
    for options in usual | change, usual:
        assert models_of(quick_scan(calls, **options)) == after
    assert len(calls.params) == count


class Reporting(Calls):
    """A lower `a` is better at every step. Its recall is known only at the end."""

    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        a = arguments[4]["a"]
        for step in range(1, 11):
            tpu_magic.trial().report(a + 1 / step, step)
        return {"val_loss": a + np.random.rand() / 10, "val_recall": a / 10}


def pruned_scan(calls, values=range(12), **options):
    return quick_scan(calls, {"a": list(values)}, seed=0, **{"prune": "halving"} | options)


@pytest.mark.parametrize("prune", ["halving", "median"])
@pytest.mark.parametrize(
    ("change", "winner"),
    [
        ({"direction": "max"}, 11),
        ({"constraints": ["a >= 9"]}, 9),
        ({"constraints": ["val_recall >= 0.9"]}, 9),
        ({"constraints": ["val_recall >= 0.9"], "time_limit": "1h"}, 9),
        ({"values": range(9, 12)}, 9),
    ],
    ids=str,
)
def test_a_pruner_s_verdicts_follow_the_ranking(prune, change, winner):
    calls = Reporting()
    assert (pruned_scan(calls, prune=prune).data["status"] == "pruned").sum() > 4
    changed = pruned_scan(calls, prune=prune, **change)
    assert (changed.path.name, changed.best_params) == ("run-001", {"a": winner})
    count = len(calls.params)
    pruned_scan(calls, prune=prune, **change)
    assert len(calls.params) == count
    assert pruned_scan(calls, prune=prune, name="fresh", **change).best_params == {"a": winner}


def test_halving_runs_no_trial_twice_where_all_can_win():
    calls = Reporting()
    for _ in range(2):
        pruned_scan(calls, range(40))
    assert len(calls.params) == 40


def test_a_trial_that_fails_late_leaves_the_others_their_chance():
    def model(*call):
        return Reporting()(*call) if call[4]["a"] else Reporting()(*call)["no such score"]

    assert pruned_scan(model, range(4), start_with=[{"a": 0}]).best_params == {"a": 1}


@pytest.mark.parametrize("is_added_later", [False, True])
def test_halving_leaves_confirm_its_finalists(is_added_later):
    options = {"values": range(6), "cv": 2, "start_with": [{"a": 0}]}
    if is_added_later:
        assert pruned_scan(Reporting(), **options).data["status"].tolist().count("completed") == 1
    result = pruned_scan(Reporting(), confirm=3, **options)
    assert result.data["a"][result.confirmation["trial"]].tolist() == [0, 1, 2]


def test_a_parameter_that_is_never_read_is_named_and_one_that_is_seldom_read_is_not():
    def model(*call):
        params = call[4]
        return {"val_loss": params["momentum"] if params["kind"] == "sgd" else 1}

    params = {"kind": ["adam", "sgd"], "momentum": [0, 0.5, 0.9], "depth": [1, 2, 3], "one": [1]}
    result, said = noticing(model, params, cv=2)
    assert "No trial has read `depth` from" in said
    assert "momentum" not in said
    assert "depth" not in result.advice["parameter"].tolist()
