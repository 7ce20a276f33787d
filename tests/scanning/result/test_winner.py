"""The winner loads and predicts wherever the scan's own code is at hand."""

import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import talos
from support.scans import X, Y, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning
from tpu_magic.common.notices import recording

pytestmark = pytest.mark.usefixtures("runtime")
VALIDATION = {"x_val": X[:8], "y_val": Y[:8], "seed": 0}


def fitted(model, x_train, y_train, x_val, y_val):
    history = model.fit(x_train, y_train, 40, validation_data=(x_val, y_val), verbose=0)
    print("trained")
    return history, model


def squared_error(model):
    return float(np.mean((keras.ops.convert_to_numpy(model(X[:8])) - Y[:8]) ** 2))


def with_local_code(x_train, y_train, x_val, y_val, params):
    class Scale(keras.layers.Layer):
        def call(self, x):
            return x * params["scale"]

    def own_loss(truth, guess):
        return keras.ops.mean((truth - guess) ** 2, axis=-1)

    noise = np.random.normal(size=3).astype("float32")
    layers = [keras.layers.Lambda(lambda x, k=k: keras.ops.tanh(x * k) + noise) for k in (1, 2)]
    model = linear_model(0.1, Scale(), *layers, keras.layers.Activation(lambda x: x + 1))
    model.compile("sgd", own_loss)
    return fitted(model, x_train, y_train, x_val, y_val)


def with_a_layer_that_takes_no_name(x_train, y_train, x_val, y_val, params):
    class Wide(keras.layers.Layer):
        def __init__(self, units):
            super().__init__()
            self.inner = keras.layers.Dense(units)

        def call(self, x):
            return self.inner(x)

    model = keras.Sequential([Wide(params["scale"]), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return fitted(model, x_train, y_train, x_val, y_val)


class Wrapper(keras.Model):
    def __init__(self, inner, settings):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


def with_no_configuration(x_train, y_train, x_val, y_val, params):
    model = Wrapper(keras.layers.Dense(1), object())
    model.compile("adam", "mse")
    return fitted(model, x_train, y_train, x_val, y_val)


class Steady(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1


def with_own_schedule(x_train, y_train, x_val, y_val, params):
    model = linear_model()
    model.compile(keras.optimizers.SGD(Steady()), "mse")
    return fitted(model, x_train, y_train, x_val, y_val)


@pytest.mark.parametrize(
    "function", [with_local_code, with_a_layer_that_takes_no_name, with_no_configuration]
)
@pytest.mark.filterwarnings("ignore:Only the weights are stored")
def test_the_winner_loads_without_training_in_a_resumed_scan_too(function, capsys):
    first = quick_scan(function, {"scale": [3]}, **VALIDATION)
    capsys.readouterr()
    resumed = quick_scan(function, {"scale": [3]}, **VALIDATION)
    state = np.random.get_state()
    for result in first, resumed:
        model = result.best_model()
        assert squared_error(model) == pytest.approx(result.data["val_loss"][0], 1e-4)
        assert model.compiled
    assert "trained" not in capsys.readouterr().out
    np.testing.assert_equal(np.random.get_state(), state)
    with pytest.raises(TpuMagicError, match="does not load"):
        tpu_magic.load("quick").best_model()


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Only the weights are stored")
@pytest.mark.parametrize("function", [with_no_configuration, with_own_schedule])
def test_an_average_of_rebuilt_models_is_compiled_as_they_are(function):
    result = quick_scan(function, {"a": [1]}, repeats=2, **VALIDATION)
    with recording() as notices:
        best = result.best_model()
    assert not notices
    assert best.evaluate(X[:8], Y[:8], verbose=0) == pytest.approx(squared_error(best), 1e-4)


@pytest.mark.once
def test_a_lambda_is_never_taken_from_another_model_of_the_function(capsys):
    def three_models(*data_and_params):
        for function in (lambda x, k=5: x - k, *(lambda x, k=k: x + k for k in (1, 5))):
            layer = keras.layers.Lambda(function)
            returned = fitted(linear_model(0.001, layer), *data_and_params[:4])
        return returned

    quick_scan(three_models, {"a": [1]}, **VALIDATION)
    resumed = quick_scan(three_models, {"a": [1]}, **VALIDATION)
    capsys.readouterr()
    with pytest.warns(TpuMagicWarning, match="that `fit` runs again"):
        model = resumed.best_model()
    assert capsys.readouterr().out.count("trained") == 2
    assert squared_error(model) == pytest.approx(resumed.data["val_loss"][0], 1e-4)


def test_talos_metrics_load_anywhere():
    labels = (Y > 0).astype("float32")

    def classifier(*data_and_params):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "sigmoid")])
        metrics = [talos.utils.metrics.f1score, talos.utils.metrics.precision]
        model.compile("sgd", "binary_crossentropy", metrics=metrics)
        return fitted(model, *data_and_params[:4])

    result = quick_scan(classifier, {"a": [1]}, y=labels, x_val=X, y_val=labels, seed=1)
    with recording() as notices:
        assert result.best_model().compiled
        logs = tpu_magic.load("quick").best_model().evaluate(X, labels, verbose=0, return_dict=True)
    assert not notices
    assert logs == pytest.approx({name: result.data[f"val_{name}"][0] for name in logs}, 1e-4)
    assert logs["f1score"] != logs["precision"]


@pytest.mark.once
def test_after_load_an_unknown_loss_costs_only_the_compiling():
    def with_own_loss(*call):
        def own_loss(truth, guess):
            return truth - guess

        model = linear_model()
        model.compile("sgd", own_loss)
        return {"val_loss": [squared_error(model)]}, model

    result = quick_scan(with_own_loss, {"a": [1]})
    with pytest.warns(TpuMagicWarning, match="needs `compile`.*own_loss"):
        model = tpu_magic.load("quick").best_model()
    assert squared_error(model) == pytest.approx(result.data["val_loss"][0], 1e-5)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Only the weights are stored")
def test_rebuilding_leaves_a_layer_of_the_notebook_as_it_is():
    shared = keras.layers.Dense(1)
    shared.build((None, 3))

    def with_shared_layer(*call):
        model = Wrapper(shared, object())
        model(X[:1])
        return {"val_loss": [1.0]}, model

    result = quick_scan(with_shared_layer, {"a": [1]})
    shared.bias.assign([7.0])
    with pytest.raises(TpuMagicError, match="would overwrite a layer of the notebook's"):
        result.best_model()
    assert shared.get_weights()[1] == [7]


@pytest.mark.once
def test_a_replay_leaves_the_notebooks_base_as_it_is():
    base = linear_model()

    def freezing(*call):
        base.trainable = False
        return {"val_loss": [1.0]}, linear_model(0.1, base, keras.layers.Lambda(lambda x: -x))

    quick_scan(freezing, {"a": [1]})
    assert not quick_scan(freezing, {"a": [1]}).best_model().layers[0].trainable_weights
    assert base.trainable


def test_functions_that_share_a_name_with_keras_or_each_other_come_back():
    def mse(truth, guess):
        return keras.ops.mean(keras.ops.abs(truth - guess), axis=-1)

    def relu(x):
        return -x

    def times(factor):
        def scaled(x):
            return factor * x

        return scaled

    def namesakes(*call):
        model = keras.Sequential([keras.Input((3,))])
        for activation in "relu", relu, times(2), times(3):
            model.add(keras.layers.Activation(activation))
        model.compile("sgd", mse, metrics=["mse"])
        return {"val_loss": [1.0]}, model

    truth = -6 * np.maximum(X, 0)
    for _ in "scanned", "resumed":
        model = quick_scan(namesakes, {"a": [1]}).best_model()
        np.testing.assert_allclose(model(X), truth, atol=1e-5)
    assert model.evaluate(X, truth + 2, verbose=0) == pytest.approx([2, 4], 1e-4)
    with pytest.raises(TpuMagicError, match=r"(?s)relu.*custom_objects"):
        tpu_magic.load("quick").best_model()
    own = {"relu": relu, "mse": mse, "scaled": times(2), "scaled'": times(3)}
    model = tpu_magic.load("quick").best_model(custom_objects=own)
    np.testing.assert_allclose(model(X), truth, atol=1e-5)


@pytest.mark.once
def test_a_class_named_like_one_of_keras_is_not_taken_for_it():
    class L2(keras.regularizers.L2):
        def __call__(self, weight):
            return 7.0

    def function(*call):
        layer = keras.layers.Dense(1, kernel_regularizer=L2())
        return {"val_loss": [1.0]}, linear_model(0.1, layer)

    assert quick_scan(function, {"a": [1]}).best_model().losses == [7]
    with pytest.raises(TpuMagicError, match=r"(?s)L2.*custom_objects"):
        tpu_magic.load("quick").best_model()


def test_an_argument_that_get_config_leaves_out_comes_back():
    class Times(keras.layers.Layer):
        def __init__(self, factor=1, **options):
            super().__init__(**options)
            self.inner = keras.layers.Rescaling(factor)

        def call(self, x):
            return self.inner(x)

        def get_config(self):
            return {"name": self.name}

    def function(*call):
        return {"val_loss": [1.0]}, keras.Sequential([keras.Input((3,)), Times(5)])

    stored = tpu_magic.load(quick_scan(function, {"a": [1]}).path)
    np.testing.assert_allclose(stored.best_model(custom_objects={"Times": Times})(X), 5 * X, 1e-5)


@pytest.mark.once
def test_adapters_keep_their_scale():
    def adapted(*call):
        model = linear_model()
        model.layers[0].enable_lora(1, lora_alpha=8)
        model.layers[0].lora_kernel_b.assign([[1.0]])
        return {"val_loss": [squared_error(model)]}, model

    result = quick_scan(adapted, {"a": [1]})
    assert squared_error(result.best_model()) == pytest.approx(result.data["val_loss"][0], 1e-4)


def centring(x_train, y_train, x_val, y_val, params):
    if len(x_train) == len(X) and params["breaks"]:
        raise ValueError("too many rows")
    mean = x_train.mean(axis=0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: x - mean)])
    return {"val_loss": [1.0]}, model


@pytest.mark.once
def test_a_resumed_refit_is_rebuilt_from_all_rows():
    for _ in "scanned", "resumed":
        model = quick_scan(centring, {"breaks": [False]}, refit=True).best_model()
        np.testing.assert_allclose(model(X), X - X.mean(axis=0), atol=1e-5)


@pytest.mark.once
def test_a_function_that_returns_a_bare_number_is_called_again_too():
    def function(*call):
        return 0.3, keras.Sequential([keras.Input((3,)), keras.layers.Lambda(lambda x: -x)])

    for _ in "scanned", "resumed":
        np.testing.assert_allclose(
            quick_scan(function, {"a": [1]}, direction="min").best_model()(X), -X
        )


@pytest.mark.once
def test_no_other_model_stands_in_for_a_refit_that_failed():
    result, _ = noticing(centring, {"breaks": [True]}, refit=True)
    with pytest.raises(TpuMagicError, match=r"(?s)too many rows.*`load_model\(0\)`"):
        result.best_model()
    assert result.load_model(0)(X).shape == X.shape


@pytest.mark.filterwarnings("ignore:Only the weights are stored")
@pytest.mark.filterwarnings("ignore:You are saving a model that has not yet been built")
def test_a_model_that_is_never_called_itself_gets_its_weights():
    class Pair(keras.Model):
        def __init__(self, encoder, decoder):
            super().__init__()
            self.encoder, self.decoder = encoder, decoder

    def function(*call):
        pair = Pair(linear_model(), linear_model())
        if (
            tpu_magic.trial().folder.resolve().is_relative_to(Path.cwd())
        ):  # Only the scan's own call trains.
            pair.decoder.layers[0].bias.assign([7.0])
        return {"val_loss": [1.0]}, pair

    assert quick_scan(function, {"a": [1]}).best_model().decoder.get_weights()[1] == [7]
    with pytest.raises(TpuMagicError, match="no outputs"):
        quick_scan(function, {"a": [1]}, repeats=2, refit=False).best_model()


@pytest.mark.once
def test_a_file_of_another_keras_that_does_not_load_names_both_versions():
    result = quick_scan(lambda *call: ({"val_loss": [1.0]}, linear_model()), {"a": [1]})
    path = result.path / "models/0.keras"
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["metadata.json"] = '{"keras_version": "3.99.0"}'
    parts["config.json"] = parts["config.json"].replace(b'"units"', b'"novelty": 1, "units"')
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    with pytest.raises(
        TpuMagicError, match=f"3.99.0 saved it, and this is Keras {keras.__version__}"
    ):
        tpu_magic.load("quick").best_model()
