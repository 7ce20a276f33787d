"""Searches in real kernels: the cases of KerasTuner's getting-started guide, and a kill."""

import pytest
from support.kernel import Kernel

pytestmark = pytest.mark.slow

IMAGES = """
import keras
import numpy as np
from keras import layers

x = np.random.default_rng(0).random((60, 4, 4, 1), "float32")
y = keras.utils.to_categorical(x.mean(axis=(1, 2, 3)) > 0.5, 2)
rows = dict(x=x[:48], y=y[:48], validation_data=(x[48:], y[48:]))

def build_model(hp):
    model = keras.Sequential([layers.Flatten()])
    for i in range(hp.Int("num_layers", 1, 2)):
        activation = hp.Choice("activation", ["relu", "tanh"])
        model.add(layers.Dense(hp.Int(f"units_{i}", 4, 8, step=4), activation))
    if hp.Boolean("dropout"):
        model.add(layers.Dropout(0.25))
    model.add(layers.Dense(2, "softmax"))
    optimizer = keras.optimizers.Adam(hp.Float("lr", 1e-4, 1e-2, sampling="log"))
    model.compile(optimizer, "categorical_crossentropy", metrics=["accuracy"])
    return model
"""
FIRST_SEARCH = """%%tpu_scan
import keras_tuner

tuner = keras_tuner.RandomSearch(
    hypermodel=build_model, objective="val_accuracy", max_trials=2, executions_per_trial=2,
    overwrite=True, directory="my_dir", project_name="helloworld", distribution_strategy=strategy,
)
tuner.search_space_summary()
tuner.search(x[:48], y[:48], epochs=2, validation_data=(x[48:], y[48:]))
models = tuner.get_best_models(num_models=2)
tuner.results_summary()
build_model(tuner.get_best_hyperparameters(5)[0]).fit(x, y, verbose=0)
"""
PREPROCESSING = """%%tpu_scan --cv 2
class Cropping(keras_tuner.HyperModel):
    def build(self, hp):
        size = hp.Int("size", 2, 4)
        stack = [keras.Input((size, size, 1)), layers.Flatten(), layers.Dense(2, "softmax")]
        model = keras.Sequential(stack)
        model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
        return model

    def fit(self, hp, model, x, y, validation_data=None, **kwargs):
        if hp.Boolean("normalize"):
            x = layers.Normalization()(x)
        size = hp.get("size")
        x_val, y_val = validation_data
        return model.fit(
            x[:, :size, :size], y, shuffle=hp.Boolean("shuffle"),
            validation_data=(x_val[:, :size, :size], y_val), **kwargs,
        )

tuner = keras_tuner.RandomSearch(Cropping(), "val_accuracy", 3, seed=1, project_name="cropping")
search = tuner.search(x, y, epochs=2, validation_split=0.2)
Cropping().fit(best := tuner.get_best_hyperparameters()[0], Cropping().build(best), **rows)
"""
OWN_METRIC = """%%tpu_scan
class Distance(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(keras.ops.abs(y_true - y_pred))

def build_regressor(hp):
    hidden = layers.Dense(hp.Int("units", 2, 3))
    model = keras.Sequential([layers.Flatten(), hidden, layers.Dense(2)])
    model.compile("adam", "mse", metrics=[Distance(name="distance")])
    return model

objective = keras_tuner.Objective("val_distance", direction="min")
tuner = keras_tuner.Hyperband(build_regressor, objective, 2, factor=2, project_name="own")
search = tuner.search(**rows)
score = tuner.get_best_models()[0].evaluate(*rows["validation_data"], verbose=0)[1]
"""
BLACK_BOX = """%%tpu_scan
class MyTuner(keras_tuner.RandomSearch):
    def run_trial(self, trial, *args, **kwargs):
        return trial.hyperparameters.Float("x", -1.0, 1.0) ** 2 + 1

tuner = MyTuner(max_trials=3, project_name="anything")
tuner.search()
"""


def test_the_getting_started_guide(runtime):
    with Kernel() as kernel:
        kernel.check(f"%load_ext tpu_magic\n%tpu --emulate {runtime.replicas}")
        kernel.check(IMAGES)
        first = kernel.check(FIRST_SEARCH)
        assert "\nWarning" not in first.text
        assert kernel.value("[model.output_shape[1] for model in models]") == [2, 2]
        kernel.check(PREPROCESSING)
        assert kernel.value("list(search.params)") == ["size", "normalize", "shuffle"]
        assert kernel.value("list(search.folds['status'])") == ["completed"] * 6
        kernel.check(OWN_METRIC)
        best, score = kernel.value("[search.data['val_distance'].min(), score]")
        assert score == pytest.approx(best, rel=1e-4)
        own = kernel.check(BLACK_BOX).text
        assert own.startswith("This search runs as KerasTuner's own")
        assert "started no scan" not in own


SETUP = """
import os, signal
import keras, keras_tuner, numpy as np

x = np.random.default_rng(0).normal(size=(48, 3)).astype("float32")
y = x.sum(axis=1, keepdims=True)

def build(hp):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(hp.Float("rate", 1e-3, 0.1, sampling="log")), "mse")
    return model

def make(name):
    return keras_tuner.Hyperband(build, "val_loss", max_epochs=9, seed=5, project_name=name)

def facts(tuner):
    trials = sorted(tuner.oracle.trials.items())
    best = tuner.get_best_models()[0].get_weights()
    return [[[key, t.hyperparameters.values, t.score] for key, t in trials], best]
"""
SEARCH = """%%tpu_scan --cv 2 --refit --together 1
tuner = make("{}")
search = tuner.search(x, y, batch_size=12, callbacks=[keras.callbacks.EarlyStopping(patience=2)])
"""
# In the second epoch of a promotion, once the first has been saved.
KILL = """
from tpu_magic.evaluation.progress import saving
from tpu_magic.scanning.trial_loop import Loop

saving.SECONDS_BETWEEN_SAVES, saving.LARGEST_SHARE_OF_TIME = 0, np.inf

def hear(loop, key, event, hear=Loop._hear):
    if getattr(event, "epoch", None) == 1 and loop._in_flight[key].trial.number == 10:
        os.kill(os.getpid(), signal.SIGKILL)
    return hear(loop, key, event)

Loop._hear = hear
"""


@pytest.mark.once
def test_a_killed_search_goes_on_and_opens_without_tpu_magic(tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        for cell in ("%load_ext tpu_magic", SETUP, KILL):
            kernel.check(cell)
        with pytest.raises(AssertionError, match="The kernel died"):
            kernel.check(SEARCH.format("killed"))
    assert list(tmp_path.glob("killed-scan/run-001/progress/10-*/*"))
    with Kernel(cwd=tmp_path) as kernel:
        for cell in ("%load_ext tpu_magic", SETUP, SEARCH.format("unbroken")):
            kernel.check(cell)
        unbroken = kernel.value("facts(tuner)")
        kernel.check(SEARCH.format("killed"))
        assert kernel.value("search.details['reused']") == 10
        assert kernel.value("search.best_model().get_weights()") == unbroken[1]
    with Kernel(cwd=tmp_path) as kernel:
        kernel.check(SETUP)
        assert kernel.value("facts(make('killed'))") == unbroken
        assert not kernel.value("'tpu_magic' in __import__('sys').modules")
