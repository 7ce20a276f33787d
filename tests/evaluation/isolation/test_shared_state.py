"""What exists before a scan, or lies on disk, carries nothing from one trial to the next."""

import keras
import numpy as np
import pytest
from support.scans import X, Y, linear_model, noticing, quick_scan

pytestmark = pytest.mark.usefixtures("runtime")
VALIDATION = {"x_val": X[:13], "y_val": Y[:13], "seed": 0}
TWICE = {"unused": [1, 2]}


def fit(model, epochs=2, **options):
    options = {"validation_data": (X[:13], Y[:13]), "batch_size": 40, "verbose": 0, **options}
    return model.fit(X, Y, epochs=epochs, shuffle=False, **options)


def new_base():
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,)), *layers])


def state_of(base):
    flags = [layer.trainable for layer in base.layers], len(base.trainable_weights)
    return [variable.numpy().tolist() for variable in base.variables], flags


def fine_tuned(base):
    model = keras.Sequential([keras.Input((3,)), base])
    base.layers[-1].trainable = not base.layers[-1].trainable
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return fit(model), model


@pytest.mark.parametrize("among_params", [False, pytest.param(True, marks=pytest.mark.once)])
def test_each_trial_finds_the_base_as_the_scan_did(runtime, among_params):
    with runtime.scope():
        base = new_base()
    base.layers[-1].trainable = False
    before = state_of(base)
    if among_params:
        params = {"base": [base], **TWICE}
        result = quick_scan(lambda *call: fine_tuned(call[-1]["base"]), params, **VALIDATION)
    else:
        result = quick_scan(lambda *call: fine_tuned(base), TWICE, **VALIDATION)
    assert result.round_history[0] == result.round_history[1]
    assert state_of(base) == before
    kept = result.best_model().evaluate(X[:13], Y[:13], verbose=0, batch_size=24)
    assert kept == pytest.approx(result.data["val_loss"][0], 1e-4)


def test_a_model_and_an_optimizer_that_the_first_trial_builds_are_built_anew(runtime):
    with runtime.scope():
        net = keras.Sequential([keras.layers.Dense(1)])
        net.compile(keras.optimizers.Adagrad(0.1), "mse")
    result = quick_scan(lambda *call: (fit(net), net), TWICE, **VALIDATION)
    assert result.round_history[0] == result.round_history[1]
    assert not net.built


@pytest.mark.once
def test_a_base_may_get_new_adapters_in_each_trial_and_is_put_back_on_an_interrupt(runtime):
    with runtime.scope():
        base = linear_model()
    before, ranks = state_of(base), []

    def model(*call):
        base.layers[0].enable_lora(call[-1]["rank"])
        ranks.append(base.layers[0].lora_kernel_a.shape[-1])
        if call[-1]["rank"] == 2:
            raise KeyboardInterrupt
        return {"val_loss": 1.0}

    with pytest.raises(KeyboardInterrupt):
        quick_scan(model, {"rank": [1, 2]})
    assert ranks == [1, 2]
    assert state_of(base) == before


@pytest.mark.once
def test_a_trials_layers_get_other_names_than_those_of_a_plain_cell():
    keras.backend.clear_session(free_memory=False)
    first, second = keras.layers.Dense(3), keras.layers.Dense(3)

    def model(*call):
        net = linear_model(0.05, first, second, keras.layers.Dense(3))
        net.compile("sgd", "mse", metrics=[keras.metrics.RootMeanSquaredError()])
        return fit(net), net

    result = quick_scan(model, TWICE, **VALIDATION)
    names = [layer.name for layer in result.best_model().layers]
    assert names == ["dense", "dense_1", "dense_2", "dense_3"]
    assert result.data["root_mean_squared_error"].notna().all()


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise MemoryError


def test_a_backup_never_reaches_another_trial():
    backup = keras.callbacks.BackupAndRestore("backup")

    def model(*call):
        callbacks = [backup, Crash()] if call[-1]["crashes"] else [backup]
        return fit(linear_model(), 3, callbacks=callbacks), None

    result, said = noticing(model, {"crashes": [True, False, None]}, **VALIDATION)
    assert result.data["status"].tolist() == ["failed", "completed", "completed"]
    assert result.data["round_epochs"].tolist() == [2, 3, 3]
    assert "BackupAndRestore is left out" in said


class Champion(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.best = np.inf

    def on_train_end(self, logs=None):
        self.best = min(self.best, logs["val_loss"])


def test_only_the_callbacks_of_keras_forget_earlier_trials():
    own, history = Champion(), keras.callbacks.History()
    checkpoint = keras.callbacks.ModelCheckpoint(
        "best.weights.h5", save_best_only=True, save_weights_only=True
    )

    def model(*call):
        net = linear_model(call[-1]["rate"])
        fit(net, 3, callbacks=[own, checkpoint, history])
        net.load_weights("best.weights.h5")
        error = keras.ops.convert_to_numpy(net(X[:13])) - Y[:13]
        return history.history | {"loaded": [np.mean(error**2)]}, None

    result, said = noticing(model, {"rate": [0.3, 0.001]}, **VALIDATION)
    assert result.data["round_epochs"].tolist() == [3, 3]
    np.testing.assert_allclose(result.data["loaded"], result.data["val_loss"], rtol=1e-3)
    assert own.best == result.data["val_loss"][0] < result.data["val_loss"][1]
    assert "share a ModelCheckpoint" in said


def test_a_scan_leaves_the_random_generators_where_they_were():
    def draws(scans):
        keras.utils.set_random_seed(3)
        keras.random.normal(())
        if scans:
            quick_scan(lambda *call: {"val_loss": float(keras.random.normal(()))}, TWICE, seed=0)
        return float(keras.random.normal(())), np.random.rand()

    assert draws(scans=True) == draws(scans=False)
