"""State that Keras keeps on TensorFlow is kept on JAX too. The values follow from the formulas."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.fitting import assert_close, on
from support.scans import quick_scan

from tpu_magic import TpuMagicError

ONES, ZEROS = np.ones((8, 1), "float32"), np.zeros((8, 1), "float32")
LambdaCallback = keras.callbacks.LambdaCallback


def running_sum(size, **options):
    """Each batch of ones adds 1 to its output."""
    ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    adder = layers.SimpleRNN(1, None, stateful=True, **ones)
    model = keras.Sequential([keras.Input(batch_shape=(size, 1, 1)), adder])
    model.compile(keras.optimizers.SGD(0.0), "mae", **options)
    return model, adder


def identity(loss, rate=0.0, metrics=None, **options):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(rate), loss, metrics=metrics)
    return model


@pytest.mark.parametrize("path", ["fast", "ordinary", "eager"])
def test_a_stateful_layer_goes_on_from_batch_to_batch(several, path):
    x = ONES[:, None]
    with on(1 if path == "eager" else several, fast=path == "fast"):
        model, adder = running_sum(2, run_eagerly=path == "eager")
        reset = LambdaCallback(on_epoch_end=lambda epoch, logs: epoch or adder.reset_states())
        options = {"shuffle": False, "validation_data": (x, ZEROS), "callbacks": [reset]}
        history = model.fit(x, ZEROS, 2, 3, 0, **options).history
        assert_close(history, {"loss": [2.5, 2.5, 10.5], "val_loss": [6.5, 6.5, 14.5]})
        assert_close(model.predict(x, 2, verbose=0)[::2, 0], np.arange(17, 21))
        assert_close(adder.states[0].numpy(), np.full((2, 1), 20))


def test_a_stateful_layer_in_a_loop_of_single_batches():
    with on(1):
        model, adder = running_sum(8)
        model.train_on_batch(ONES[:, None], ZEROS)
        model.test_on_batch(ONES[:, None], ZEROS)
        assert_close(model.predict_on_batch(ONES[:, None]), 3 * ONES)
        adder.reset_states()
        assert_close(model.predict_on_batch(ONES[:, None]), ONES)


def test_each_part_of_a_step_follows_a_variable(fast):
    traces = []
    with on(1, fast):
        factor = keras.Variable(1.0, trainable=False)

        def loss(true, guess):
            traces.append(None)
            return factor * guess

        def of_factor(true, guess):
            return factor + 0 * guess

        def of_rate(true, guess):
            return model.optimizer.learning_rate + 0 * guess

        def grow(epoch, logs):
            traces.append(epoch)
            factor.assign(factor * 2)
            model.optimizer.learning_rate.assign(0.25)

        class Penalty(keras.Regularizer):
            def __call__(self, kernel):
                return 10 * factor * ops.sum(kernel)

        model = identity(loss, 0.0, [of_factor, of_rate], kernel_regularizer=Penalty())
        callbacks = [LambdaCallback(on_epoch_end=grow)]
        history = model.fit(ONES, ZEROS, 8, 2, 0, callbacks=callbacks).history
    assert_close(history, {"loss": [11, 22], "of_factor": [1, 2], "of_rate": [0, 0.25]})
    assert_close(model.get_weights()[0].item(), 1 - 0.25 * 22)
    assert traces[-2:] == [0, 1]  # The change cost no trace.


def test_a_layer_follows_a_variable_in_each_batch_and_in_each_prediction():
    with on(1):
        factor = keras.Variable(1.0, trainable=False)
        model = identity("mae", activation=lambda x: x * factor)
        grow = LambdaCallback(on_train_batch_end=lambda batch, logs: factor.assign_add(1.0))
        assert_close(model.fit(ONES, ZEROS, 2, 1, 0, callbacks=[grow]).history["loss"], [2.5])
        assert_close(model.predict(ONES, verbose=0), 5 * ONES)
        factor.assign(7.0)
        assert_close(model.predict(ONES, verbose=0), 7 * ONES)


@pytest.mark.jax
def test_a_target_outlives_the_weight_that_was_assigned_to_it(fast, monkeypatch):
    monkeypatch.setattr("tpu_magic.fitting.on_jax.programs._DONATE_ABOVE_BYTES", 0)
    with on(1, fast):
        target = keras.Variable([[0.0]], trainable=False)
        model = identity(lambda true, guess: guess + target, 0.25)
        follow = LambdaCallback(on_epoch_begin=lambda epoch, logs: target.assign(model.weights[0]))
        history = model.fit(ONES, ZEROS, 8, 2, 0, callbacks=[follow]).history
    assert_close((history["loss"], target.numpy().item()), ([2, 1.5], 0.75))


def test_what_a_loss_assigns_is_kept():
    with on(1):
        total = keras.Variable(0.0, trainable=False)

        def loss(true, guess):
            total.assign_add(ops.sum(guess))
            return guess

        identity(loss).fit(ONES, ZEROS, 3, 2, 0)
    assert float(total) == 16


@pytest.mark.jax
def test_a_variable_that_is_read_as_a_number_is_refused():
    factor = keras.Variable(1.0, trainable=False, name="factor")
    with on(1), pytest.raises(TpuMagicError, match=r"factor.*keras\.ops"):
        identity(lambda true, guess: float(factor) * guess).fit(ONES, ZEROS, verbose=0)


@pytest.mark.jax
def test_trials_that_train_together_have_a_state_each(tmp_path, monkeypatch):
    def trial(x_train, y_train, x_val, y_val, params):
        factor = keras.Variable(1.0, trainable=False)
        model, adder = running_sum(2)
        model.compile(keras.optimizers.SGD(0.0), lambda true, guess: factor * guess)

        def next_epoch(epoch, logs):
            factor.assign(factor * params["growth"])
            if epoch == params["reset"]:
                adder.reset_states()

        callbacks = [LambdaCallback(on_epoch_end=next_epoch)]
        return model.fit(ONES[:, None], ZEROS, 2, 2, 0, callbacks, shuffle=False), model

    monkeypatch.chdir(tmp_path)
    scan = quick_scan(trial, {"growth": [2.0, 3.0], "reset": [0, 1]}, metric="loss")
    assert scan.details["together"] == 4
    expected = scan.data["growth"] * np.where(scan.data["reset"], 6.5, 2.5)
    assert_close(scan.data["loss"].to_numpy(), expected.to_numpy())
