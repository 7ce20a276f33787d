"""Seeded mixtures of options and callbacks. Most faults lie where two features meet."""

import itertools
import random
from contextlib import suppress
from functools import partial
from unittest import mock

import keras
import numpy as np
import pytest
import talos
from keras.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, ReduceLROnPlateau
from support.scans import quick_scan

import tpu_magic
from tpu_magic import storage
from tpu_magic.evaluation import context

pytestmark = pytest.mark.usefixtures("runtime")

# With few rows of much noise, the validation loss turns at another epoch in each fold.
_chance = np.random.default_rng(1)
X = _chance.normal(size=(24, 8)).astype("float32")
Y = X[:, :1] + _chance.normal(size=(24, 1)).astype("float32")
GROUPS = np.arange(24) // 2
RATES = {"rate": [0.01, 0.03, 0.1, 0.2]}
EPOCHS = 9
ONE_BATCH = {"batch_size": 24, "verbose": 0}  # So the order of the rows does not matter.


class OwnStopper(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.lowest = np.inf

    def on_epoch_end(self, epoch, logs):
        if logs["val_loss"] < self.lowest:
            self.lowest, self.weights = logs["val_loss"], self.model.get_weights()
        else:
            self.model.stop_training = True

    def on_train_end(self, logs=None):
        self.model.set_weights(self.weights)


def checkpoint():
    return tpu_magic.trial().folder / "best.weights.h5"


# For each: its callbacks, whether the best epoch is restored, and whether weights are averaged.
CATALOGUE = {
    "nothing": (list, False, False),
    "stopping": (lambda: [EarlyStopping(patience=1)], False, False),
    "restoring": (lambda: [EarlyStopping(patience=2, restore_best_weights=True)], True, False),
    "slowing": (lambda: [ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.05)], False, False),
    "checkpoint": (
        lambda: [ModelCheckpoint(checkpoint(), save_best_only=True, save_weights_only=True)],
        True,
        False,
    ),
    "own stopper": (lambda: [OwnStopper()], True, False),
    "averaging": (list, False, True),
    "averaging and restoring": (lambda: [EarlyStopping(restore_best_weights=True)], True, True),
}


def network(rate, averages):
    net = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    net.compile(keras.optimizers.SGD(rate, use_ema=averages, ema_momentum=0.5), "mse")
    return net


def training_with(name):
    def training(x_train, y_train, x_val, y_val, params):
        callbacks, _, averages = CATALOGUE[name]
        net, rates = network(params["rate"], averages), []

        def note_rate(epoch, logs):
            rates.append(float(keras.ops.convert_to_numpy(net.optimizer.learning_rate)))

        callbacks = [*callbacks(), LambdaCallback(on_epoch_begin=note_rate)]
        options = {"validation_data": (x_val, y_val), "callbacks": callbacks, **ONE_BATCH}
        history = net.fit(x_train, y_train, epochs=EPOCHS, **options).history
        if name == "checkpoint":
            net.load_weights(checkpoint())
        held_out = float(np.sum(2.0 ** np.flatnonzero(np.isin(Y, y_val))))  # A bit for each row.
        return history | {"rates": rates, "held_out": [held_out]}, net

    return training


CASES = 16
CHOICES = {
    "cv": [None, 3],
    "groups": [None, GROUPS],
    "keep": ["last", "best"],
    "prune": [None, "halving"],
    "constraints": [(), (), ["rate <= 0.05"], ["rate >= 0.02", "val_loss < 100"]],
    "confirm": [None, None, None, 2],
    "refit": [None, True, True, True],
    "keep_models": [None, 1],
}


def drawn_options(case):
    """Over all cases, each listed value is drawn equally often."""
    return {
        name: values[random.Random(name).sample(range(CASES), CASES)[case] % len(values)]
        for name, values in CHOICES.items()
    }


def killed_after(epochs):
    effects = itertools.chain([None] * epochs, itertools.repeat(KeyboardInterrupt))
    return mock.patch.object(context, "raise_lost_interrupt", side_effect=effects)


def predictions(model):
    return keras.ops.convert_to_numpy(model(X))


def assert_scores_are_the_models(result, row):
    model = result.load_model(row)
    members = [layer for layer in model.layers if isinstance(layer, keras.Model)] or [model]
    losses = []
    for member, bits in zip(members, result.folds.query("trial == @row")["held_out"], strict=True):
        rows = [number for number in range(len(X)) if int(bits) >> number & 1]
        losses.append(np.mean((predictions(member) - Y)[rows] ** 2))
    assert result.data["val_loss"][row] == pytest.approx(np.mean(losses), 1e-4)


def winning_row(result, options):
    allowed = result.data.query(" and ".join(["status == 'completed'", *options["constraints"]]))
    ranked = allowed.sort_values("val_loss", kind="stable").index
    if not options["confirm"]:
        return ranked[0]
    assert set(result.confirmation["trial"]) == set(ranked[:2])
    assert len(result.confirmation) == 2
    return result.confirmation.sort_values("mean")["trial"].iloc[0]


def refits_by_hand(result, row, name, keep):
    """One for each fold of median length. That of an average is not in its history."""
    _, restores, averages = CATALOGUE[name]
    restores |= keep == "best"
    run = storage.read_run(result.path)
    histories = [each.history for each in run.shown_trials()[row].evaluations]
    lengths = [np.argmin(h["val_loss"]) + 1 if restores else len(h["loss"]) for h in histories]
    for history, length in zip(histories, lengths, strict=True):
        if averages or length == np.median(lengths):
            net = network(0.0, averages and not restores)
            rates = keras.callbacks.LearningRateScheduler(lambda n, h=history: h["rates"][n])
            net.fit(X, Y, epochs=int(length), callbacks=[rates], **ONE_BATCH)
            yield net


# TensorFlow traces each of a confirmation's models anew, so it takes half of the cases.
@pytest.mark.parametrize(
    "case", [*range(8), *(pytest.param(n, marks=pytest.mark.jax) for n in range(8, CASES))]
)
def test_scores_winner_and_refit_agree(runtime, case):
    options, name = drawn_options(case), list(CATALOGUE)[case % len(CATALOGUE)]
    scan = partial(quick_scan, training_with(name), RATES, X, Y, seed=case, **options)
    with killed_after(random.Random(case).randrange(60)), suppress(KeyboardInterrupt):
        scan(constraints=())
    result = scan()
    assert result.path.name == "run-001"

    row, loaded = winning_row(result, options), tpu_magic.load("quick")
    assert result.best_params == loaded.best_params == {"rate": result.data["rate"][row]}
    assert tpu_magic.runs("quick")["best"][0] == result.data["val_loss"][row]
    with runtime.scope():
        completed = result.data.query("status == 'completed'").index
        for each in [row] if options["keep_models"] else completed:
            assert_scores_are_the_models(result, each)
        final = predictions(result.best_model())
        np.testing.assert_allclose(predictions(loaded.best_model()), final, atol=1e-6)
        by_talos = talos.Predict(result).predict(X, "val_loss", asc=True, verbose=0)
        np.testing.assert_allclose(by_talos, final, atol=1e-5)
        expected = [result.load_model(row)]
        if options["refit"]:
            expected = refits_by_hand(result, row, name, options["keep"])
        assert min(abs(predictions(net) - final).max() for net in expected) < 1e-4
