"""Callbacks that change things between epochs have the effect that they have in plain Keras."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras.callbacks import LambdaCallback
from support.fitting import assert_close, classifier, on, outcome, rows_of


def unaligned(array):
    """A copy that no framework can use in place, so that plain Keras always does the same."""
    memory = np.empty(array.nbytes + 64, "uint8")
    start = (8 - memory.ctypes.data) % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def retracing_each_epoch(fit):
    def change(epoch, logs):
        fit.layer.negative_slope += 0.3
        fit.model.make_train_function(force=True)
        if epoch == 1:
            fit.model.make_test_function(force=True)

    return LambdaCallback(on_epoch_end=change)


def changing_an_attribute_without_a_trace(fit):
    """Each phase keeps what it saw at its first step."""

    def change(*_):
        fit.layer.negative_slope += 0.2

    callback = LambdaCallback(on_epoch_begin=change)
    callback.on_test_begin = change
    return callback


def changing_arrays_in_place(fit):
    def change(epoch, logs):
        fit.weights[epoch::3] = 0
        fit.x *= 0.5
        fit.held_x[epoch] += 1

    return LambdaCallback(on_epoch_end=change)


def assigning_variables(fit):
    def change(epoch, logs):
        fit.model.optimizer.learning_rate = 0.1 * (epoch + 1)
        fit.model.set_weights([0.9 * weight for weight in fit.model.get_weights()])
        fit.seen.append(float(fit.model.metrics[0].result()))

    return LambdaCallback(on_epoch_begin=change)


def stopping_before_an_epoch(fit):
    def change(epoch, logs):
        fit.model.stop_training = epoch == 1

    return LambdaCallback(on_epoch_begin=change)


def wrapping_the_step_function(fit):
    def change(epoch, logs):
        inner = fit.model.train_function
        fit.model.train_function = lambda *args: (fit.seen.append(epoch), inner(*args))[1]

    return LambdaCallback(on_epoch_end=change)


CHANGES = [
    retracing_each_epoch,
    changing_an_attribute_without_a_trace,
    changing_arrays_in_place,
    assigning_variables,
    stopping_before_an_epoch,
    wrapping_the_step_function,
]


def train(change):
    x, y, weights = rows_of(48)
    held_x, held_y, _ = rows_of(24, seed=1)
    layer = keras.layers.LeakyReLU(0.1)
    fit = SimpleNamespace(
        layer=layer,
        model=classifier(layer, metrics=None),
        x=x.astype("float64"),
        weights=unaligned(weights),
        held_x=unaligned(held_x),
        seen=[],
    )
    options = {"sample_weight": fit.weights, "validation_data": (fit.held_x, held_y)}
    history = fit.model.fit(fit.x, y, 24, 4, 0, [change(fit)], shuffle=False, **options)
    return outcome(fit.model, history), fit.seen


@pytest.mark.parametrize("change", CHANGES)
def test_a_callback_has_the_effect_that_it_has_in_plain_keras(change, several):
    expected = train(change)
    with on(several) as context:
        assert_close(train(change), expected)
    assert (context.ordinary_reason is None) == (change is not wrapping_the_step_function)
    with on(1, fast=False):
        assert_close(train(change), expected)
