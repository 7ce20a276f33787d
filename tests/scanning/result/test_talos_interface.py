"""What Talos documents for a finished scan works on ours."""

import csv
import pickle
from datetime import UTC, datetime
from pathlib import Path

import keras
import numpy as np
import optuna
import pandas as pd
import pytest
import talos
from support.scans import Calls, X, Y, formula, linear_model, quick_scan
from talos.utils.recover_best_model import recover_best_model

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning
from tpu_magic.magics.commands import redirecting_talos

pytestmark = pytest.mark.usefixtures("runtime")


def constant(x_train, y_train, x_val, y_val, params):
    """A model that always answers `level`, and claims that as its loss."""
    model = linear_model()
    model.set_weights([np.zeros((3, 1)), np.array([10 / params["level"]])])
    return {"val_loss": [params["level"]]}, model


@pytest.fixture
def constants():
    with pytest.warns(TpuMagicWarning, match="1 of 4 trials failed"):
        return quick_scan(constant, {"level": [1, 0, 5, 2]})


@pytest.mark.once
def test_evaluate_models_scores_the_trials_that_have_a_model(constants):
    constants.evaluate_models(X, 0 * Y, "continuous", metric="val_loss", folds=2, asc=True)
    np.testing.assert_allclose(constants.data["eval_mae_mean"], [10, np.nan, 2, 5])
    assert constants.best_model("eval_mae_mean").get_weights()[1] == [2]
    assert constants.best_params == {"level": 1}
    with pytest.raises(TpuMagicError, match="names 'val_acc'"):
        constants.evaluate_models(X, Y, "continuous")


@pytest.mark.once
def test_saved_models_and_weights_make_the_model_again(constants):
    for result in constants, tpu_magic.load("quick"):
        assert len(result.saved_models) == len(result.saved_weights) == 4
        assert result.saved_models[1] is result.saved_weights[1] is None
        model = keras.models.model_from_json(result.saved_models[-1])
        model.set_weights(result.saved_weights[-1])
        np.testing.assert_allclose(model(X[:1]), [[5]])
        assert result.artifacts[0] == {"backend": "keras", "path": f"{result.path}/models/0.keras"}
    predicted = talos.Predict(constants).predict(X[:1], "level", asc=False, saved=True)
    np.testing.assert_allclose(predicted, [[2]])
    with pytest.raises(TpuMagicError, match="This trial failed, so it has no model"):
        talos.Predict(constants).predict(X, "val_loss", asc=True, model_id=1)


@pytest.mark.once
def test_the_commands_take_the_winner_of_best_model_and_its_refit():
    def counting(x_train, y_train, x_val, y_val, params):
        model = linear_model()
        model.set_weights([np.zeros((3, 1)), np.array([100 * params["level"] + len(x_train)])])
        return {"val_loss": [params["level"]]}, model

    options = {"constraints": ["level >= 2"], "refit": True, "val_split": 0.25}
    result = quick_scan(counting, {"level": [3, 1, 2, 4]}, **options)
    packed = talos.Restore(talos.Deploy(result, "packed", "val_loss", saved=True).path)
    assert packed.model(X[:1]) == result.best_model()(X[:1]) == 240
    assert talos.Predict(result).predict(X[:1], "val_loss", asc=True) == 240
    assert talos.Predict(result).predict(X[:1], "val_loss", asc=True, model_id=2) == 230
    assert talos.Evaluate(result).evaluate(X, 0 * Y, "continuous", "val_loss", folds=1) == [240]
    assert talos.Analyze(result).best_params("val_loss", [])[:, 0].tolist() == [2, 3, 4]
    talos.autom8.AutoPredict(result, X, 0 * Y, X[:1], "continuous", "val_loss", 2, folds=1)
    np.testing.assert_array_equal(result.data["eval_mae_mean"], [330, np.nan, 230, np.nan])
    assert (result.preds_probabilities, result.preds_parameters["level"]) == (240, 2)
    assert result.data.sort_values("val_loss", ascending=False)["level"].tolist() == [4, 3, 2, 1]
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result.data)), result.data)


@pytest.mark.once
def test_round_times_say_when_each_trial_ran():
    before = datetime.now(UTC).replace(microsecond=0)
    result = quick_scan()
    times = tpu_magic.load("quick").round_times
    start, end = (pd.to_datetime(times[name], format="ISO8601") for name in ("start", "end"))
    assert before <= end.min() <= end.max() <= datetime.now(UTC)
    np.testing.assert_allclose((end - start).dt.total_seconds(), times["duration"], atol=1e-5)
    assert times["duration"].equals(result.data["duration"])


def test_the_automl_commands_run_under_the_magic():
    labels = (Y > 0).astype("float32")
    params = talos.autom8.AutoParams(task="binary", network=False, backend="keras").params
    params = {name: values[:1] for name, values in params.items()}
    params |= {"epochs": [1], "batch_size": [32], "hidden_layers": [1], "lr": [1, 5]}

    def start():
        with redirecting_talos():
            automatic = talos.autom8.AutoScan("binary", "auto")
            options = {"backend": "keras", "seed": 0, "disable_progress_bar": True}
            return automatic.start(X, labels, params=params, **options)

    assert start().data["status"].tolist() == ["completed"] * 2
    result = start()
    assert result.details["reused"] == 2
    talos.autom8.AutoPredict(result, X, labels, X[:5], "binary", "val_f1score", folds=2)
    assert result.preds_classes.shape == (5, 1)
    assert result.preds_parameters["eval_f1score_mean"] == result.data["eval_f1score_mean"].max()


@pytest.mark.once
def test_talos_reads_the_csv_as_it_reads_the_result():
    result = quick_scan(params={"a": [1, 2, 3], "loss": ["mse"]})
    stored = talos.Reporting(str(result.run_dir / "results.csv"))
    columns = result.data.columns.drop("error")
    pd.testing.assert_frame_equal(stored.data[columns], result.data[columns])
    best = stored.best_params("val_loss", [], n=1, ascending=True)
    assert best.tolist() == [[2, "mse", 0]]


@pytest.mark.once
def test_recover_best_model_trains_with_the_true_parameters():
    params = {"a": [1, 2], "loss": ["-mse"], "shape": [(4, 2)], "optimizer": [keras.optimizers.SGD]}
    result = quick_scan(params=params | {"nothing": [None], "local": [lambda: 0]})
    seen = []

    def again(*call):
        seen.append(call[4])
        return formula(*call)[0], linear_model()

    log = result.run_dir / "results.csv"
    recover_best_model(X, Y, X, Y, log, again, "val_loss", n_models=1, task="continuous", folds=1)
    assert seen == [result.best_params | {"local": "<lambda>"}]


@pytest.mark.once
@pytest.mark.parametrize("options", [{"constraints": ["a >= 2"]}, {"confirm": 2}], ids=list)
def test_the_readers_of_the_csv_find_the_rankings_winner(options):
    def lucky_once(*call):
        seen.append(a := call[4]["a"])
        is_confirming = "confirm" in tpu_magic.trial().folder.name
        return {"val_loss": [-a + np.random.rand() / 10 if is_confirming else a]}, linear_model()

    seen = []
    result = quick_scan(lucky_once, {"a": [3, 1, 2]}, save_weights=False, **options)
    assert (result.best_params, result.data["val_loss"].tolist()) == ({"a": 2}, [3, 1, 2])
    log = result.run_dir / "results.csv"
    stored = talos.Reporting(str(log))
    assert stored.best_params("val_loss", [], n=1, ascending=True).tolist() == [[2, 0]]
    np.testing.assert_array_equal(stored.data["passed_over__val_loss"], [np.nan, 1, np.nan])
    recover_best_model(X, Y, X, Y, log, lucky_once, "val_loss", n_models=1, task="continuous")
    assert seen[-1] == 2


@pytest.mark.once
@pytest.mark.parametrize("cv", [None, 2])
def test_the_csv_moves_only_the_scores_that_would_beat_the_winner(cv):
    def function(*call):
        a, gain = call[4]["a"], call[4]["gain"]
        if a == 1:
            tpu_magic.trial().report(9, 0)
            raise optuna.TrialPruned
        return {"gain": [min(a, 3) + gain]}, None

    params = {"a": [1, 2, 3, 4, 5], "gain": [1]}
    options = {"metric": "gain", "direction": "max", "constraints": ["a != 3"], "cv": cv}
    result = quick_scan(function, params, **options)
    stored = talos.Reporting(str(result.run_dir / "results.csv"))
    np.testing.assert_array_equal(stored.data["gain"], [np.nan, 3, np.nan, 4, 4])
    np.testing.assert_array_equal(stored.data["passed_over__gain"], [9, np.nan, 4, np.nan, np.nan])
    assert stored.best_params("gain", [], n=1).tolist() == [[*result.best_params.values(), 0]]
    assert tpu_magic.load(result.path).data["gain"].tolist() == [9, 3, 4, 4, 4]


@pytest.mark.once
def test_no_text_in_the_csv_becomes_a_formula():
    texts = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " =1", Path("=2"), 'a;=1,"\n=1', -1.5, None]
    result = quick_scan(params={"=name": texts})
    with (result.path / "results.csv").open(newline="") as file:
        cells = [row["'=name"] for row in csv.DictReader(file)]
    assert cells == [*(f"'{text}" for text in texts[:7]), texts[7], "-1.5", ""]


@pytest.mark.once
def test_an_interrupted_scan_leaves_its_csv():
    calls = Calls()
    calls.faults[3] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        quick_scan(calls)
    assert talos.Reporting("quick/run-001/results.csv").rounds() == 2


@pytest.mark.once
def test_a_csv_that_cannot_be_written_costs_no_trial():
    file = quick_scan().path / "results.csv"
    file.unlink()
    file.mkdir()
    with pytest.warns(TpuMagicWarning, match=r"results\.csv could not be written"):
        assert len(quick_scan().data) == 6
    assert not list(file.parent.glob(".*"))
