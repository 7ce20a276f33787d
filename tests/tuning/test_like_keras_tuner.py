"""Seeded, unshuffled searches, against KerasTuner's own."""

from functools import partial

import keras
import keras_tuner
import numpy as np
import pytest
from keras_tuner import Objective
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

pytestmark = [
    pytest.mark.usefixtures("runtime"),
]


@pytest.fixture(autouse=True)
def _lighter_keras_tuner(monkeypatch):
    """For each model it collects garbage, which is slow here, and imports TensorBoard."""
    monkeypatch.setattr(keras_tuner.Tuner, "_configure_tensorboard_dir", lambda *_: None)
    monkeypatch.setattr("keras_tuner.src.engine.tuner.gc", type("gc", (), {"collect": int}))


def compare(make, *args, **kwargs):
    plain = make(project_name="plain")
    plain.search(*args, **kwargs)
    with magic():
        tuner = make(project_name="scanned")
        result = tuner.search(*args, **kwargs)
    assert_same_trials(tuner, plain)
    assert_same_weights(tuner.get_best_models()[0], plain.get_best_models()[0])
    assert result.best_params == plain.get_best_hyperparameters()[0].values
    assert not any("keep=" in text for trial in result._trials for text in trial.notices)
    return result


def test_random_search_with_names_made_in_a_loop():
    result = compare(partial(random_search, deep, max_trials=4), X, Y, epochs=2, **FIT)
    assert "units_0" in result.params


def test_grid_search_with_conditional_scopes():
    def build(hp):
        kind = hp.Choice("kind", ["slow", "wild"])
        with hp.conditional_scope("kind", ["slow"]):
            slow = hp.Float("slow", 0.01, 0.03, step=0.01)
        with hp.conditional_scope("kind", ["wild"]):
            wild = hp.Choice("wild", [0.3, 0.9])
        return network(slow if kind == "slow" else wild)

    result = compare(partial(keras_tuner.GridSearch, build, "val_mae"), X, Y, epochs=4, **FIT)
    assert result.details["together"] > 2 or keras.backend.backend() != "jax"


def test_hyperband_goes_on_from_the_parents():
    make = partial(keras_tuner.Hyperband, linear, "val_loss", max_epochs=4, seed=1)
    result = compare(make, X, Y, **FIT)
    assert result.data["tuner/trial_id"].count() > 1


def test_bayesian_optimization_waits_for_its_first_trials():
    def build(hp):
        return network(hp.Float("rate", 0.005, 0.05, step=0.005))

    options = {"max_trials": 4, "num_initial_points": 3, "seed": 2}
    compare(partial(keras_tuner.BayesianOptimization, build, "val_loss", **options), X, Y, **FIT)


class OwnFit(keras_tuner.HyperModel):
    def build(self, hp):
        return linear(hp)

    def fit(self, hp, model, x, y, validation_data=None, **kwargs):
        if hp.Boolean("halve"):
            x, validation_data = x / 2, (validation_data[0] / 2, validation_data[1])
        return model.fit(x, y, validation_data=validation_data, shuffle=False, **kwargs)


class OwnScores(OwnFit):
    def fit(self, hp, model, x, y, validation_data, **kwargs):
        model.fit(x, y, shuffle=False, **kwargs)
        error = model.predict(validation_data[0], verbose=0) - validation_data[1]
        return self.scores(float(np.abs(error).mean()))

    def scores(self, error):
        return {"closeness": -error, "distance": error}


class OneNumber(OwnScores):
    def scores(self, error):
        return error


class OwnLoop(OwnFit):
    def fit(self, hp, model, x, y, validation_data, callbacks, **kwargs):
        scores = []
        for epoch, target in enumerate([y, -y]):  # The second epoch spoils the first.
            model.train_on_batch(x, target)
            scores.append(model.evaluate(*validation_data, verbose=0)[0])
            for callback in callbacks:
                callback.set_model(model)
                callback.on_epoch_end(epoch, {"mine": scores[-1]})
        return min(scores)


@pytest.mark.parametrize(
    ("kind", "objective"),
    [
        (OwnFit, [Objective("val_loss", "min"), Objective("val_mae", "min")]),
        (OwnScores, Objective("closeness", "max")),
        (OneNumber, None),
        (OwnLoop, Objective("mine", "min")),
    ],
)
def test_a_hypermodel_with_its_own_fit(kind, objective):
    make = partial(random_search, kind(), objective=objective, max_trials=3)
    compare(make, x=X[:36], y=Y[:36], validation_data=(X[36:], Y[36:]), epochs=2, verbose=0)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 12

    def __getitem__(self, number):
        return self.x[12 * number :][:12], self.y[12 * number :][:12]


def test_streams_executions_and_given_hyperparameters():
    def make(**options):
        given = keras_tuner.HyperParameters()
        given.Choice("rate", [0.02, 0.04])
        options |= {"hyperparameters": given, "tune_new_entries": False, "loss": "huber"}
        return random_search(deep, max_trials=2, executions_per_trial=2, metrics=["mae"], **options)

    held_out = Batches(X[36:], Y[36:])
    result = compare(make, Batches(X[:36], Y[:36]), validation_data=held_out, shuffle=False)
    assert list(result.folds["repeat"]) == [0, 1, 0, 1]
