"""Small searches whose trials depend on nothing but their hyperparameters."""

from contextlib import contextmanager

import keras
import keras_tuner
import numpy as np

import tpu_magic
from tpu_magic.common.arguments import scan_cell
from tpu_magic.tuning import redirecting_tuners

X = np.random.default_rng(0).normal(size=(48, 3)).astype("float32")
Y = X @ np.array([[1.0], [-2.0], [0.5]], "float32")
FIT = {"validation_split": 0.25, "batch_size": 12, "shuffle": False, "verbose": 0}


@contextmanager
def magic(**flags):
    """What `%%tpu_scan` puts around a cell."""
    with tpu_magic.connect().scope(), scan_cell(flags) as cell, redirecting_tuners(cell):
        yield


def network(rate, widths=()):
    start = keras.initializers.GlorotUniform(seed=1)
    layers = [keras.layers.Dense(units, kernel_initializer=start) for units in (*widths, 1)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.SGD(rate, momentum=0.5), "mse", metrics=["mae"])
    return model


def linear(hp):
    return network(hp.Float("rate", 1e-3, 0.3, sampling="log"))


def deep(hp):
    widths = [hp.Choice(f"units_{layer}", [2, 4]) for layer in range(hp.Int("layers", 0, 2))]
    return network(hp.Choice("rate", [0.01, 0.05]), widths)


def random_search(build=linear, **options):
    return keras_tuner.RandomSearch(build, **{"objective": "val_loss", "seed": 3, **options})


def trials_of(tuner):
    """The values, the status and the best epoch of each trial, and then their scores."""
    trials = sorted(tuner.oracle.trials.items())
    facts = [(key, t.hyperparameters.values, t.status, t.best_step) for key, t in trials]
    return facts, [trial.score or 0.0 for _, trial in trials]


def assert_same_trials(one, other):
    (facts, scores), (expected_facts, expected_scores) = trials_of(one), trials_of(other)
    assert facts == expected_facts
    np.testing.assert_allclose(scores, expected_scores, rtol=2e-3, atol=1e-6)


def assert_same_weights(one, other):
    for own, expected in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-3, atol=1e-5)
