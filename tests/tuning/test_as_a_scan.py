"""What a search gains from being a scan, and that the tuner names the scan's winner."""

import keras
import keras_tuner
import numpy as np
import pytest
from support.ray_env import loopback_only, no_process_left
from support.tuners import (
    FIT,
    X,
    Y,
    assert_same_trials,
    assert_same_weights,
    deep,
    linear,
    magic,
    network,
    random_search,
)

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning

pytestmark = pytest.mark.usefixtures("runtime")


def searched(make=random_search, flags=None, fit=None, **options):
    with magic(**flags or {}):
        tuner = make(**options)
        return tuner, tuner.search(X, Y, **{**FIT, **(fit or {})})


def hyperband(**options):
    return keras_tuner.Hyperband(linear, "val_loss", **{"max_epochs": 3, "seed": 1, **options})


def test_folds_replace_the_split_and_the_tuner_gives_the_refit():
    stop = keras.callbacks.EarlyStopping(patience=1)
    weights = np.linspace(0.5, 1.5, len(X))
    fit = {"epochs": 4, "callbacks": [stop], "sample_weight": weights}
    _, result = searched(flags={"cv": 3, "refit": True}, fit=fit, max_trials=2)
    row = result.data["val_mae"].idxmin()
    assert np.abs(result.out_of_fold(row) - Y).mean() == pytest.approx(
        result.data["val_mae"][row], rel=1e-3
    )
    assert stop.model is None
    reloaded = random_search(max_trials=2)
    assert reloaded.get_best_hyperparameters()[0].values == result.best_params
    assert_same_weights(reloaded.get_best_models()[0], result.best_model())


def test_the_tuner_names_the_winner_of_a_confirmation():
    class Lucky(keras_tuner.HyperModel):
        def build(self, hp):
            return network(0.01)

        def fit(self, hp, model, *args, **kwargs):
            score = hp.Int("score", 1, 3)
            is_search = "confirm" not in tpu_magic.trial().folder.name
            return score if is_search else 10 - score + np.random.rand() / 10

    def make():
        return keras_tuner.GridSearch(Lucky())

    with magic(confirm=2):
        result = make().search()
    assert result.best_params == {"score": 2}
    best = make().oracle.get_best_trials(3)
    assert [trial.hyperparameters["score"] for trial in best] == [2, 1, 3]
    assert best[0].score == result.confirmation["mean"][0]
    assert "It scored 3.0" in best[2].message


def test_the_tuner_names_the_winner_under_constraints(tmp_path):
    _, free = searched(max_trials=3)
    (notes := tmp_path / "untitled_project/trial_0/notes.txt").write_text("Mine.")
    limit = free.best_params["rate"]
    tuner, result = searched(flags={"constraints": [f"rate != {limit}"]}, max_trials=3)
    assert result.details["reused"] == 3
    assert tuner.get_best_hyperparameters()[0].values == result.best_params != free.best_params
    assert notes.exists()


def test_a_promotion_goes_on_from_the_same_fold_of_its_parent():
    flags = {"cv": 2, "confirm": 2, "refit": True, "together": 1}
    tuner, result = searched(hyperband, flags, {"batch_size": 24})
    (child,) = (trial for trial in result._trials if "tuner/trial_id" in trial.params)
    parent = result._trials[int(child.params["tuner/trial_id"])]
    # With one batch an epoch, the first training loss is that of the weights it starts from.
    for own, before in zip(child.evaluations, parent.evaluations, strict=True):
        x, y, _, _ = result._setup.splits.arguments(own.split)
        start = result._models.of_evaluation(parent, before).evaluate(x, y, verbose=0)[0]
        assert own.history["loss"][0] == pytest.approx(start, rel=1e-3)
    assert_same_weights(tuner.get_best_models()[0], result.best_model())


def test_a_model_that_is_stored_in_parts_reaches_the_tuner_whole(monkeypatch):
    monkeypatch.setattr("tpu_magic.storage.model_files._WORTH_SHARING_BYTES", 1)

    def build(hp):
        base = keras.layers.Dense(8, trainable=False)
        model = keras.Sequential([keras.Input((3,)), base, keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(hp.Float("rate", 0.01, 0.1)), "mse")
        return model

    tuner, result = searched(lambda: keras_tuner.Hyperband(build, "val_loss", 3, seed=1))
    assert all(trial.evaluations[0].model_parts for trial in result._trials)
    for own, expected in zip(tuner.get_best_models(3), result.best_models(3), strict=True):
        assert_same_weights(own, expected)


def test_pruned_trials_rank_last_and_only_kept_models_are_written(tmp_path):
    flags = {"prune": "halving", "keep_models": 1}
    tuner, result = searched(flags=flags, fit={"epochs": 9}, max_trials=9)
    completed = (result.data["status"] == "completed").sum()
    statuses = [trial.status for trial in tuner.oracle.get_best_trials(9)]
    assert statuses == ["COMPLETED"] * completed + ["FAILED"] * (9 - completed)
    assert 0 < completed < 9
    assert len(list(tmp_path.glob("untitled_project/*/*.weights.h5"))) == 1
    assert_same_weights(tuner.get_best_models()[0], result.best_model())


@pytest.mark.parametrize("seed", [None, 3])
def test_more_trials_go_on_as_an_unbroken_search(seed):
    first, _ = searched(build=deep, max_trials=2, seed=seed)
    tuner, result = searched(build=deep, max_trials=4, seed=seed)
    assert result.details["reused"] == 2
    unbroken, _ = searched(build=deep, max_trials=4, seed=first.oracle.seed, project_name="whole")
    assert_same_trials(tuner, unbroken)
    fewer, _ = searched(build=deep, max_trials=1, seed=seed)
    assert_same_trials(fewer, unbroken)


def test_a_time_limit_leaves_a_tuner_that_goes_on():
    tuner, result = searched(hyperband, {"time_limit": "2020-01-01 00:00"})
    assert (len(result.data), tuner.oracle.trials) == (0, {})
    tuner, result = searched(hyperband)
    assert len(tuner.oracle.trials) == len(result.data) == result.details["rounds"] == 6


def test_only_the_clock_ends_a_search_without_max_trials():
    tuner, result = searched(flags={"time_limit": "2s"}, max_trials=None)
    assert len(tuner.oracle.trials) == len(result.data)
    assert result._session.stopped_by == "time_limit"


@pytest.mark.tensorflow
def test_datasets_of_tensorflow_and_a_refit():
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(12)
    with magic(refit=True):
        tuner = random_search(max_trials=2)
        result = tuner.search(rows.take(3), validation_data=rows.skip(3), epochs=2)
    score = result.best_models(1)[0].evaluate(X[36:], Y[36:], verbose=0)[0]
    assert tuner.oracle.get_best_trials()[0].score == pytest.approx(score, rel=1e-4)
    assert_same_weights(tuner.get_best_models()[0], result.best_model())


@pytest.mark.slow
@pytest.mark.once
def test_workers_run_the_same_trials():
    pytest.importorskip("ray")

    def build(hp):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(hp.Float("rate", 0.01, 0.1)), "mse")
        return model

    here, _ = searched(build=build, max_trials=2, project_name="here")
    with loopback_only(), no_process_left():
        there, _ = searched(build=build, flags={"workers": 1}, max_trials=2)
    assert_same_trials(there, here)


EDITS = """
def build(hp):
    return network(hp.Choice("rate", [{rate}]))

class Hyper(keras_tuner.HyperModel):
    def build(self, hp):
        return network(hp.Choice("rate", [0.01]) * self.factor())

    def factor(self):
        return {rate} * 100
"""


@pytest.mark.parametrize("hypermodel", ["build", "Hyper()"])
@pytest.mark.parametrize("in_the_cell", [True, False])
def test_an_edit_never_reuses_trials(hypermodel, in_the_cell):
    def run(rate):
        names = {"__name__": "__main__", "network": network, "keras_tuner": keras_tuner}
        exec(EDITS.format(rate=rate), names)
        if in_the_cell:
            return searched(build=eval(hypermodel, names))
        made = random_search(eval(hypermodel, names))
        return searched(lambda: made)

    runs = [run(0.01), run(0.02), run(0.01)]
    assert [(r.path.name[-1], r.details["reused"]) for _, r in runs] == [
        ("1", 0),
        ("2", 0),
        ("1", 1),
    ]
    edited = runs[1][0]
    assert edited.get_best_models()[0].optimizer.learning_rate.numpy() == pytest.approx(0.02)


def test_overwrite_starts_a_run_beside_the_old_one():
    _, first = searched(max_trials=1, overwrite=True)
    _, second = searched(max_trials=1, overwrite=True)
    assert (second.path.name, second.details["reused"]) == ("run-002", 0)
    assert_same_weights(tpu_magic.load(first.path).best_model(), second.best_model())


def test_skipped_trials_do_not_stop_a_search_that_expects_them():
    def build(hp):
        if hp.Int("size", 0, 4) < 4:
            raise keras_tuner.errors.FailedTrialError("Too small.")
        return network(0.01)

    class Skipping(keras_tuner.HyperModel):
        def build(self, hp):
            return network(0.01)

        def fit(self, hp, model, *args, **kwargs):
            return super().fit(hp, build(hp), *args, **kwargs)

    def make():
        return keras_tuner.GridSearch(Skipping(), "val_loss", max_consecutive_failed_trials=8)

    with pytest.warns(TpuMagicWarning, match="4 of 5 trials failed"):
        tuner, _ = searched(make)
    assert tuner.get_best_hyperparameters()[0].values == {"size": 4}
    assert "Too small." in tuner.oracle.trials["0000"].message


@pytest.mark.parametrize(
    ("make", "flags", "fit", "words"),
    [
        (random_search, {"round_limit": 3}, {}, "`--round-limit` does not.*`max_trials=`"),
        (hyperband, {"prune": "halving"}, {}, "`--prune` does not apply.*Hyperband"),
        (random_search, {"cv": 3}, {"validation_data": (X, Y)}, "`--cv` and `validation_data`"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_at_once(make, flags, fit, words, tmp_path):
    with pytest.raises(TpuMagicError, match=words):
        searched(make, flags, fit)
    assert not list(tmp_path.glob("*-scan"))


def test_a_name_that_comes_after_training_is_refused():
    class Late(keras_tuner.HyperModel):
        def build(self, hp):
            return linear(hp)

        def fit(self, hp, model, *args, **kwargs):
            model.fit(*args, **kwargs)
            return hp.Float("threshold", 0, 1)

    with pytest.raises(TpuMagicError, match=r"'threshold' only after.*Ask for it before"):
        searched(build=Late())


def test_a_tuner_with_its_own_run_trial_is_left_alone_and_so_are_its_trials():
    class Own(keras_tuner.RandomSearch):
        def run_trial(self, trial, *args, **kwargs):
            return trial.hyperparameters.Float("x", -1, 1) ** 2

    with pytest.raises(TpuMagicError, match=r"`--cv` needs a scan.*own `run_trial`"), magic(cv=3):
        Own(max_trials=2).search()
    with magic(), pytest.warns(TpuMagicWarning, match="runs as KerasTuner's own"):
        assert Own(max_trials=2).search() is None
    with pytest.raises(TpuMagicError, match=r"ran itself.*`overwrite=True`"):
        searched()
    assert len(Own(max_trials=2).oracle.trials) == 2
