"""Trials that train together hold one copy of a frozen base, and get the numbers of one alone."""

import keras
import numpy as np
import pytest
from keras import layers
from support.fitting import assert_close, on
from support.frozen import X, Y, base_of, head_on, rows_through_fronts
from support.together import RATES, assert_agree, fit, run

import tpu_magic

pytestmark = pytest.mark.jax

DATA = X[:16], Y[:16], X[20:], Y[20:]


@pytest.fixture(autouse=True)
def _every_base_is_large(monkeypatch):
    from tpu_magic.fitting.on_jax import frozen

    monkeypatch.setattr(frozen, "MIN_BYTES", 0)
    monkeypatch.setattr(frozen, "_MIN_LENT_BYTES", 1000)


def with_lora(*arguments):
    *data, params = arguments
    layer = layers.Dense(8, "tanh")
    model = head_on(layers.Flatten(), layer, rate=params["rate"])
    layer.kernel.assign(layer.kernel * params.get("scale", 0.1))
    layer.enable_lora(2)
    model.compile(model.optimizer, model.loss)
    return fit(model, data, 2, batch_size=8), model


def test_lanes_share_an_equal_base_and_no_other(several):
    points = [*RATES, {"rate": 0.1, "scale": 0.2}]
    ran = run(with_lora, points, devices=several, data=DATA)
    assert ran.together == 3
    assert_agree(ran, run(with_lora, points, 1, data=DATA))


@pytest.mark.once
@pytest.mark.parametrize(("differing", "together"), [("front", 3), ("rest", 1)])
def test_lanes_may_differ_in_their_fronts_and_in_no_other_frozen_weight(differing, together):
    def function(*arguments):
        *data, params = arguments
        base, fixed = base_of(), layers.Dense(4, trainable=False)
        model = head_on(base, layers.Dense(4), fixed)
        fixed.kernel.assign(np.eye(4))
        weight = (base if differing == "front" else fixed).weights[0]
        weight.assign(weight * (1 + params["rate"]))
        return fit(model, data, 2, batch_size=8), model

    with rows_through_fronts() as rows:
        ran = run(function, together=3, data=DATA)
        assert rows
        assert ran.together == together
        assert_agree(ran, run(function, together=1, data=DATA))


def test_a_base_that_each_trial_loads_is_held_once_and_is_its_own_afterwards():
    bases, during = [], []

    def function(*arguments):
        *data, params = arguments
        bases.append(base_of())
        model = head_on(bases[-1], rate=params["rate"])
        return fit(model, data, 2, batch_size=8), model

    def count(*_):
        during.append(len({id(base.layers[-2].kernel.value) for base in bases}))

    with rows_through_fronts() as rows:
        ran = run(function, together=3, data=DATA, listener=count)
    assert (ran.together, min(during), len(rows)) == (3, 1, 2)
    expected = bases[1].predict_on_batch(X[:2])
    for base in bases:  # Keras's own step deletes the arrays that it is given.
        assert_close(base.predict_on_batch(X[:2]), expected)


@pytest.mark.once
def test_a_callback_may_run_a_step_of_keras_s_own_on_such_a_base():
    calls = []

    def function(*arguments):
        *data, params = arguments
        calls.append(params)
        model = head_on(base_of(), rate=params["rate"])
        looking = keras.callbacks.LambdaCallback(None, lambda *_: model.predict_on_batch(X[:2]))
        return fit(model, data, 2, batch_size=8, callbacks=[looking]), model

    with rows_through_fronts():
        ran = run(function, RATES[:2], together=2, data=DATA)
    assert [result.status for result in ran.results] == ["completed"] * 2
    assert (ran.together, calls) == (2, RATES[:2])


def fine_tune(x_train, y_train, x_val, y_val, params):
    model = head_on(base_of(), rate=params["rate"])
    options = {"validation_data": (x_val, y_val), "shuffle": False, "verbose": 0}
    return model.fit(x_train, y_train, 7, 3, **options), model


@pytest.mark.once
def test_a_scan_with_folds_and_pruning_keeps_plain_keras_s_best_epoch():
    folds = [(np.arange(14), np.arange(14, 28)), (np.arange(14, 28), np.arange(14))]
    rates = [0.1, 0.3, 0.2, 0.05, 0.15, 0.25, 30.0]
    options = {"cv": folds, "keep": "best", "prune": "median", "together": 2}
    with rows_through_fronts() as rows, on(1):
        scan = tpu_magic.scan(X, Y, {"rate": rates}, fine_tune, "frozen", seed=0, **options)
    assert rows == [(28, [(16,)])]
    assert scan.details["together"] > 1
    assert list(scan.data["status"])[-1] == "pruned"
    histories = [
        fine_tune(X[inside], Y[inside], X[outside], Y[outside], scan.best_params)[0].history
        for inside, outside in folds
    ]
    expected = np.mean([min(history["val_loss"]) for history in histories])
    assert_close(scan.data["val_loss"].min(), expected)


def test_a_base_that_each_trial_loads_leaves_its_device_once(monkeypatch):
    def function(*arguments):
        model = head_on(base_of(), rate=arguments[-1]["rate"])
        return fit(model, arguments[:4], 1, batch_size=8), model

    monkeypatch.setattr("tpu_magic.storage.model_files._WORTH_SHARING_BYTES", 0)
    first, *others = (outcome.frozen for outcome in run(function, data=DATA).outcomes)
    assert len(first) > 2
    assert all(other[digest] is first[digest] for other in others for digest in first)
