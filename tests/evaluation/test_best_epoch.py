"""`keep="best"` on a large frozen base: it is copied only once, and every weight comes back."""

from contextlib import contextmanager
from unittest import mock

import keras
import numpy as np
import pytest
from support.scans import X, Y, linear_model, noticing

from tpu_magic.data import weights
from tpu_magic.evaluation import watcher

pytestmark = pytest.mark.usefixtures("runtime")
OPTIONS = {"x_val": X[:13], "y_val": Y[:13], "seed": 0, "keep": "best"}
KERNEL = (600, 600)


def on_a_base(rate=0.05, *more):
    """The base is the same each time, as if it were loaded."""
    base = [
        keras.layers.Dense(size, None, True, keras.initializers.GlorotUniform(1), trainable=False)
        for size in KERNEL
    ]
    return linear_model(rate, *base, *more)


def fit(model, epochs, *callbacks):
    return model.fit(X, Y, 40, epochs, 0, list(callbacks), validation_data=(X[:13], Y[:13]))


@contextmanager
def kernels_read():
    """How often the large kernel is copied to the host, and how often it is digested."""
    with (
        mock.patch.object(watcher, "on_host", wraps=watcher.on_host) as copying,
        mock.patch.object(weights, "_digest", wraps=weights._digest) as digesting,
    ):
        yield lambda: [
            sum(call.args[0].shape == KERNEL for call in spy.call_args_list)
            for spy in (copying, digesting)
        ]


@pytest.mark.jax
@pytest.mark.parametrize("trials", [1, 3])
def test_the_base_is_copied_once_and_read_once_a_trial(trials):
    def model(x_train, y_train, x_val, y_val, params):
        net = on_a_base(params["rate"])
        return fit(net, 6, keras.callbacks.LambdaCallback()), net

    rates = {"rate": [0.05, 0.06, 0.07][:trials]}
    with kernels_read() as counts:
        result, _ = noticing(model, rates, together=trials, save_weights=False, **OPTIONS)
        copies, digests = counts()
    assert result.details["together"] == trials
    assert copies <= 1  # An earlier scan's may still be there.
    assert digests < 2 * trials  # One that was borrowed in a group comes back as a new array.


def halve_the_base(model):
    kernel = model.layers[1].kernel
    kernel.assign(kernel / 2)


def by_a_callback(net):
    def spoil(epoch, logs):
        if epoch == 3:
            halve_the_base(net)

    return fit(net, 5, keras.callbacks.LambdaCallback(on_epoch_begin=spoil))


def by_the_function(net):
    fit(net, 3)
    net.predict_on_batch(X[:12])  # Keras's own step, which deletes the arrays that it takes.
    net.optimizer.learning_rate = -0.05
    fit(net, 1)
    halve_the_base(net)
    return fit(net, 1)


def by_unfreezing(net):
    fit(net, 3)
    net.trainable = True
    net.compile(keras.optimizers.SGD(-0.02), "mse")
    return fit(net, 2)


@pytest.mark.parametrize(
    ("train", "fast"),
    [
        (by_a_callback, True),
        pytest.param(by_a_callback, False, marks=pytest.mark.once),
        pytest.param(by_the_function, True, marks=pytest.mark.once),
        pytest.param(by_unfreezing, True, marks=pytest.mark.once),
    ],
)
def test_a_frozen_weight_that_changes_after_the_best_epoch_is_put_back(train, fast):
    def model(*call):
        net = on_a_base(0.3, keras.layers.Normalization())  # Its count has no axes.
        return train(net), net

    result, said = noticing(model, {"a": [1]}, fast=fast, **OPTIONS)
    best, scores = result.best_model(), result.round_history[0]["val_loss"]
    assert (np.argmin(scores), result.data["val_loss"][0]) == (2, scores[2])
    assert "`keep='best'`" not in said
    np.testing.assert_array_equal(best.get_weights()[2], on_a_base().get_weights()[2])
    errors = keras.ops.convert_to_numpy(best(X[:13])) - Y[:13]
    assert np.mean(errors**2) == pytest.approx(scores[2], 1e-3)


@pytest.mark.jax
@pytest.mark.once
def test_the_best_epoch_outlives_a_step_that_deletes_its_base():
    def model(*call):
        fit(net := on_a_base(0.3), 3)
        net.predict_on_batch(X[:12])
        halve_the_base(net)
        net.optimizer.learning_rate = 0.0
        return fit(net, 1), net

    result, said = noticing(model, {"a": [1]}, **OPTIONS)
    assert (result.data["val_loss"][0], said) == (result.round_history[0]["val_loss"][2], "")
    kernel = result.best_model().get_weights()[2]
    np.testing.assert_array_equal(kernel, on_a_base().get_weights()[2])
