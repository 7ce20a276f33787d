"""Callbacks that change things between epochs have the effect that they have in plain Keras."""

from types import SimpleNamespace

import keras
import pytest
from keras.callbacks import LambdaCallback
from support.fitting import assert_close, classifier, on, outcome, rows_of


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
    assigning_variables,
    stopping_before_an_epoch,
    wrapping_the_step_function,
]


def train(change):
    x, y, weights = rows_of(48)
    held_x, held_y, _ = rows_of(24, seed=1)
    layer = keras.layers.LeakyReLU(0.1)
    fit = SimpleNamespace(layer=layer, model=classifier(layer, metrics=None), seen=[])
    options = {"sample_weight": weights, "validation_data": (held_x, held_y)}
    history = fit.model.fit(x, y, 24, 4, 0, [change(fit)], shuffle=False, **options)
    return outcome(fit.model, history), fit.seen


@pytest.mark.parametrize("change", CHANGES)
def test_a_callback_has_the_effect_that_it_has_in_plain_keras(change, several):
    expected = train(change)
    with on(several) as context:
        assert_close(train(change), expected)
    assert (context.ordinary_reason is None) == (change is not wrapping_the_step_function)
    with on(1, fast=False):
        assert_close(train(change), expected)


def test_arrays_that_are_changed_in_place_are_read_anew_in_the_next_epoch(several, fast):
    def train(calls, epochs):
        (x, y, weights), (held_x, held_y, _) = rows_of(48), rows_of(24, seed=1)
        model, x, scores = classifier(metrics=None), x.astype("float64"), []

        def change(_, logs):
            scores.append(dict(logs))
            weights[len(scores) :: 3] = 0
            x[:] *= 0.5
            held_x[len(scores)] += 1

        options = {"sample_weight": weights, "validation_data": (held_x, held_y), "shuffle": False}
        for _ in range(calls):
            model.fit(x, y, 24, epochs, 0, [LambdaCallback(on_epoch_end=change)], **options)
        return model.get_weights(), scores

    expected = train(calls=3, epochs=1)
    with on(several, fast):
        assert_close(train(calls=1, epochs=3), expected)
