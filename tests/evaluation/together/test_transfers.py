"""What callbacks do in each epoch costs a group the same transfers however wide it is."""

from unittest import mock

import jax
import keras
import numpy as np
import pytest
from support.scans import quick_scan
from support.together import RATES, X, Y, assert_agree, fit, network, run, weight_sum

from tpu_magic.data.weights import array_digest, weight_digest
from tpu_magic.upstream.keras_monitors import comparing_on_host

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("runtime")]


def keeping_and_reading(*arguments):
    *data, params = arguments
    model = network(params)
    callbacks = [
        keras.callbacks.EarlyStopping(patience=99, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(patience=99),
    ]
    return fit(model, data, params.get("epochs", 3), callbacks=callbacks), model


def test_keeping_weights_and_reading_rates_take_no_transfer_for_each_trial(monkeypatch):
    makers = []  # Of arrays on the devices: those that Keras's variables and we use.
    for module, name in [(jax, "device_put"), (jax.numpy, "asarray"), (jax.numpy, "zeros")]:
        makers.append(mock.Mock(wraps=getattr(module, name)))
        monkeypatch.setattr(module, name, makers[-1])

    def uploads(trials, epochs):
        params = {"rate": [0.001 * (n + 1) for n in range(trials)], "epochs": [epochs]}
        name, options = f"{trials}-{epochs}", {"seed": 0, "val_split": 0.27, "keep": "best"}
        before = sum(maker.call_count for maker in makers)
        scan = quick_scan(keeping_and_reading, params, X, Y, name, **options)
        assert scan.details["together"] == trials
        return sum(maker.call_count for maker in makers) - before

    def in_two_epochs(trials):
        uploads(trials, 2)  # Some are made only once in a process.
        return uploads(trials, 5) - uploads(trials, 3)

    assert in_two_epochs(12) <= in_two_epochs(4)


def test_a_rate_that_was_set_is_the_one_that_is_read_and_trained_with():
    def function(*arguments):
        *data, params = arguments
        model, seen = network(params), []

        def set_rate(epoch, logs):
            rate = model.optimizer.learning_rate
            if epoch != 1 or params["rate"] > 0.05:
                rate.assign(float(rate) / 3)
            with keras.StatelessScope():
                rate.assign(7.0)
                seen.append(float(rate))
            rate.numpy().fill(0)
            seen.extend([float(rate.numpy()), float(rate * 2)])

        callbacks = [keras.callbacks.LambdaCallback(None, set_rate)]
        history = fit(model, data, callbacks=callbacks).history
        last = float(model.optimizer.learning_rate)
        return history | {"seen": [*seen, last], "weights": [weight_sum(model)]}, model

    ran = run(function)
    assert ran.together == len(RATES)
    assert_agree(ran, run(function, together=1))


def test_variables_that_are_read_on_the_host_keep_their_types_and_digests():
    def function(*arguments):
        *data, params = arguments
        model, seen = network(params), []

        def read(epoch, logs):
            variables = [*model.variables, *model.optimizer.variables]
            seen.append(all(each.numpy().dtype == each.dtype for each in variables))
            digests = [weight_digest(each) for each in variables]
            seen.append(digests == [array_digest(each.value) for each in variables])

        history = fit(model, data, callbacks=[keras.callbacks.LambdaCallback(None, read)]).history
        return history | {"agrees": [float(all(seen))]}, model

    ran = run(function)
    assert ran.together == len(RATES)
    assert [result.metrics["agrees"] for result in ran.results] == [1, 1, 1]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("min_delta", [0, 0.1])
def test_the_host_judges_an_improvement_as_the_device_does(mode, min_delta):
    scores = [0.0, 1e-40, 0.2, 0.3, 0.3 + 1e-9, 0.3 + 1e-7, 0.4, -0.3, 1e39, np.inf, np.nan]

    def verdicts():
        callback = keras.callbacks.EarlyStopping(mode=mode, min_delta=min_delta)
        callback._set_monitor_op()
        with np.errstate(over="ignore"):
            return [bool(callback._is_improvement(a, b)) for a in scores for b in [None, *scores]]

    expected = verdicts()
    with comparing_on_host(np.float32):
        assert verdicts() == expected
