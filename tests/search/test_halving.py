"""`prune="halving"`: Optuna's verdicts, whatever the order in which trials get to a rung."""

import sys

import numpy as np
import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scans import Calls, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic.search.halving import Halving
from tpu_magic.storage import Ranking, Result, TrialRecord

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("runtime")]
SAME = ["rate", "status", "round_epochs"]


def lengths_by_optuna(curves):
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=3, reduction_factor=3)
    study, lengths = optuna.create_study(pruner=pruner), []
    for curve in curves:
        trial = study.ask()
        for step, value in enumerate(curve, 1):
            trial.report(value, step)
            if trial.should_prune():
                break
        study.tell(trial, value)
        lengths.append(step)
    return lengths


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 20))
def test_trials_in_any_order_get_the_verdicts_of_optuna_one_at_a_time(seed, width):
    random = np.random.default_rng(seed)
    curves = [random.integers(0, 9, random.choice([9, 12, 30])).tolist() for _ in range(20)]
    halving, waiting, at, ended, lengths = Halving(Ranking()), list(range(20)), {}, {}, {}
    while len(lengths) < 20:
        while waiting and len(at) < width:
            halving.start(waiting[0], None)
            at[waiting.pop(0)] = 0
        number = random.choice(list(at))
        epoch, left = at[number], len(curves[number]) - at[number] - 1
        at[number] += 1
        if (
            halving.after_epoch(number, 0, epoch, {"val_loss": curves[number][epoch]}, left)
            or not left
        ):
            ended[number] = Result(epochs=at.pop(number))
            for each in sorted(ended):
                if result := halving.settle(each, ended[each]):
                    lengths[each] = result.epochs
                    halving.finish(TrialRecord(number=each, params={}, keys={}))
                    del ended[each]
    assert [lengths[number] for number in range(20)] == lengths_by_optuna(curves)


def test_a_trial_that_starts_again_is_judged_at_the_same_epoch():
    halving = Halving(Ranking())

    def verdicts(number, epochs):
        logs = {"val_loss": float(number)}
        return [halving.after_epoch(number, 0, epoch, logs, 19 - epoch) for epoch in epochs]

    for number in range(2):
        halving.start(number, None)
    assert not any(verdicts(0, range(20)))
    assert verdicts(1, [0, 1, 0, 1, 2]) == [False] * 4 + [True]
    assert halving.settle(1, Result(status="pruned")).history == {"val_loss": [1.0] * 3}


def test_the_scores_of_an_attempt_that_was_taken_back_count_for_nothing():
    halving = Halving(Ranking())

    def falls(number, loss):
        logs = {"val_loss": loss}
        return [halving.after_epoch(number, 0, epoch, logs, 19 - epoch) for epoch in range(3)][-1]

    for number in range(3):
        halving.start(number, None)
    assert [falls(0, 1.0), falls(1, 0.0), falls(2, 2.0)] == [False, False, True]
    assert [falls(1, 3.0), falls(2, 0.5)] == [True, False]


def training(x_train, y_train, x_val, y_val, params):
    model = linear_model(params["rate"])
    options = {"validation_data": (x_val, y_val), "batch_size": 20, "verbose": 0}
    for epochs in params["epochs"]:
        history = model.fit(x_train, y_train, epochs=epochs, **options)
    return history, model


def halved(name, epochs, **options):
    params = {"rate": np.geomspace(1e-3, 0.2, 9).tolist(), "epochs": [epochs]}
    return quick_scan(training, params, name=name, prune="halving", seed=1, **options)


@pytest.mark.parametrize(
    ("epochs", "options", "rungs"),
    [([12], {}, {3, 9}), ([4], {}, {1, 3}), ([3, 9], {}, {1, 3, 9}), ([12], {"cv": 2}, {3, 9})],
    ids=["long", "short", "two fits", "folds"],
)
def test_together_alone_and_resumed_agree(epochs, options, rungs):
    together, alone = halved("a", epochs, **options), halved("b", epochs, together=1, **options)
    halved("c", epochs, performance_target=["val_loss", 1e9, True], **options)
    for other in alone, halved("c", epochs, **options):
        assert other.data[SAME].equals(together.data[SAME])
        np.testing.assert_allclose(other.data["val_loss"], together.data["val_loss"], rtol=1e-3)
    assert together.details["together"] > 2
    pruned = together.folds[together.folds["status"] == "pruned"]
    assert min(rungs) in set(pruned["round_epochs"]) <= rungs
    assert set(pruned["fold"]) == {0}
    assert not together.data["rate"].is_monotonic_increasing
    assert len(list(together.path.glob("models/*"))) == len(together.folds) - len(pruned)


def test_reports_are_judged_at_their_steps_and_need_no_optuna(monkeypatch):
    def model(*call):
        for step in range(0, 40, 2):
            tpu_magic.trial().report(call[4]["a"], step)
        return {"val_loss": call[4]["a"]}

    monkeypatch.setitem(sys.modules, "optuna", None)
    result = quick_scan(model, {"a": [1, 2]}, start_with=[{"a": 1}], prune="halving")
    assert result.data[["status", "val_loss"]].values.tolist() == [["completed", 1], ["pruned", 2]]
    assert result._trials[1].reported == [[0, 2], [2, 2], [4, 2]]


def test_a_function_without_epochs_is_told_that_nothing_is_pruned():
    assert "so none is pruned" in noticing(Calls(), prune="halving")[1]


@pytest.mark.jax
def test_tpe_s_random_trials_go_together_and_the_summary_says_why_the_rest_do_not():
    params = {"rate": optuna.distributions.FloatDistribution(1e-3, 0.2), "epochs": [[1]]}
    options = {"search": "tpe", "round_limit": 21, "seed": 0, "save_weights": False}
    together, said = noticing(training, params, **options)
    alone = quick_scan(training, params, name="alone", together=1, **options)
    assert together.data["rate"].tolist() == alone.data["rate"].tolist()
    assert together.details["together"] == 10
    assert "Most trials ran one at a time, because the sampler needs" in said
