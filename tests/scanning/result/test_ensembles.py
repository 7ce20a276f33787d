"""Averaging models, and predicting each row by the models that did not train on it."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import talos
from sklearn.model_selection import KFold, TimeSeriesSplit
from support.scans import X, Y, linear_model, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning
from tpu_magic.evaluation.averaging import obstacle_to_average
from tpu_magic.scanning.result.ensembles import averaged
from tpu_magic.storage import read_run

pytestmark = pytest.mark.usefixtures("runtime")
# Each fold trains on 24 rows, which TensorFlow's replicas divide without filling up a batch.
ORDER = np.random.default_rng(0).permutation(40)
FOLDS = [(np.roll(ORDER, -start)[16:], np.roll(ORDER, -start)[:16]) for start in (0, 12, 24)]


def trained(x_train, y_train, x_val, y_val, params):
    """It has no random draws, so that a hand-written loop must give the same."""
    model = linear_model(params["rate"])
    model.set_weights([np.full((3, 1), 0.1), np.zeros(1)])
    options = {"batch_size": 12, "epochs": 2, "shuffle": False, "verbose": 0}
    return model.fit(x_train, y_train, validation_data=(x_val, y_val), **options), model


def standardising(x_train, y_train, x_val, y_val, params):
    mean, deviation = x_train.mean(axis=0), x_train.std(axis=0)
    return trained((x_train - mean) / deviation, y_train, (x_val - mean) / deviation, y_val, params)


def standardising_in_place(x_train, y_train, x_val, y_val, params):
    mean, deviation = x_train.mean(axis=0), x_train.std(axis=0)
    for x in x_train, x_val:
        x -= mean
        x /= deviation
    return trained(x_train, y_train, x_val, y_val, params)


def predicted(model, x):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(x))


@pytest.fixture(scope="module")
def folded(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("folded")
    return quick_scan(trained, {"rate": [0.01, 0.1]}, cv=FOLDS, directory=folder)


@pytest.fixture(scope="module")
def by_hand():
    """For each fold, its validation rows and plain Keras's model at the best rate."""
    return [
        (score, trained(X[fit], Y[fit], X[score], Y[score], {"rate": 0.1})[1])
        for fit, score in FOLDS
    ]


def test_out_of_fold_equals_a_loop_in_plain_keras(folded, by_hand):
    guesses = np.full((3, *Y.shape), np.nan)
    for guess, (rows, model) in zip(guesses, by_hand, strict=True):
        guess[rows] = predicted(model, X[rows])
    np.testing.assert_allclose(folded.out_of_fold(), np.nanmean(guesses, axis=0), atol=1e-4)


def test_with_folds_the_best_model_averages_them_for_talos_too(folded, by_hand):
    expected = np.mean([predicted(model, X) for _, model in by_hand], axis=0)
    loss = folded.best_model().evaluate(X, Y, verbose=0, return_dict=True)["loss"]
    assert loss == pytest.approx(np.mean((expected - Y) ** 2), 1e-4)
    stored = tpu_magic.load(folded.path)
    guess = talos.Predict(stored).predict(X, "val_loss", asc=True, saved=True)
    np.testing.assert_allclose(guess, expected, atol=1e-4)
    restored = talos.Restore(talos.Deploy(stored, "deployed", "val_loss", asc=True).path)
    np.testing.assert_allclose(predicted(restored.model, X), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.once
def test_an_ensemble_of_trials_opens_without_this_package(folded):
    with pytest.warns(TpuMagicWarning, match="only 2 completed trials"):
        best, second = (predicted(model, X) for model in folded.best_models(3))
    assert np.mean((best - Y) ** 2) < np.mean((second - Y) ** 2)
    folded.ensemble(2).save("ensemble.keras")
    np.save("x.npy", X)
    script = """
import sys; sys.modules["tpu_magic"] = None
import keras, numpy as np
np.save("y.npy", keras.saving.load_model("ensemble.keras")(np.load("x.npy")))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_allclose(np.load("y.npy"), (best + second) / 2, atol=1e-5)


def functional(as_dict):
    left, right = keras.Input((3,), name="left"), keras.Input((2,), dtype="int32", name="right")
    codes = keras.layers.Flatten()(keras.layers.Embedding(4, 1)(right))
    joined = keras.layers.Concatenate()([left, codes])
    size, kind = (
        keras.layers.Dense(n, name=name)(joined) for n, name in [(1, "size"), (2, "kind")]
    )
    if as_dict:
        return keras.Model({"right": right, "left": left}, {"size": size, "kind": kind})
    return keras.Model([left, right], [size, kind])


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras.layers.Dense(1)

    def call(self, inputs):
        return self.dense(inputs[0]) + keras.ops.take(keras.ops.arange(4.0), inputs[1])


CODES = np.arange(80).reshape(40, 2) % 4


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: functional(as_dict=False), [X, CODES]),
        (lambda: functional(as_dict=True), {"left": X, "right": CODES}),
        (Subclassed, [X, CODES]),
    ],
    ids=["lists", "dicts", "subclass"],
)
def test_an_ensemble_keeps_several_inputs_and_outputs(build, x):
    members = [build(), build()]
    expected = keras.tree.map_structure(
        lambda a, b: (a + b) / 2, *(predicted(m, x) for m in members)
    )
    averaged(members, x).save("both.keras")
    ensemble = keras.saving.load_model("both.keras", {"Subclassed": Subclassed})
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), predicted(ensemble, x), expected
    )
    if build is not Subclassed:
        assert sorted(ensemble.output_names) == ["kind", "size"]


@pytest.mark.once
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 2), (4, 1)])
def test_models_of_other_shapes_are_not_averaged(inputs, outputs):
    other = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(outputs)])
    with pytest.raises(TpuMagicError, match="cannot be averaged"):
        averaged([linear_model(), other])


@pytest.mark.once
def test_an_average_of_copies_has_their_penalty():
    def penalised():
        layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
        return keras.Sequential([keras.Input((3,)), layer])

    ensemble = averaged([penalised(), penalised()])
    ensemble.save("both.keras")
    for model in ensemble, keras.saving.load_model("both.keras"):
        assert sum(map(float, model.losses)) == pytest.approx(3 * 0.01)


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.ops.mean(keras.ops.abs(y - y_pred))


def with_ids():
    rows = keras.Input((3,))
    return keras.Model(rows, keras.ops.argmax(keras.layers.Dense(4)(rows), -1))


@pytest.mark.once
@pytest.mark.parametrize(
    ("build", "cause"),
    [(lambda: OwnLoss([keras.Input((3,)), keras.layers.Dense(1)]), "own loss"), (with_ids, "ids")],
)
def test_an_average_needs_float_outputs_and_a_loss_that_it_can_keep(build, cause):
    def function(x_train, y_train, x_val, y_val, params):
        return {"val_loss": [float(np.mean(y_val))]}, build()

    result = quick_scan(function, {"a": [1]}, cv=2, refit=False)
    assert cause in obstacle_to_average(list(read_run(result.path).evaluations.values()))
    with pytest.raises(TpuMagicError, match=f"{cause}.*`refit=True`"):
        result.best_model()


@pytest.mark.once
def test_out_of_fold_averages_repeats_and_leaves_unvalidated_rows_blank():
    def answering_its_repeat(x_train, y_train, x_val, y_val, params):
        model = linear_model()
        level = len(x_train) + tpu_magic.trial().repeat
        model.set_weights([np.zeros((3, 1)), np.array([level])])
        return {"val_loss": [model.evaluate(x_val, y_val, verbose=0)[0]]}, model

    result = quick_scan(answering_its_repeat, {"a": [1]}, cv=TimeSeriesSplit(3), repeats=2)
    np.testing.assert_allclose(
        result.out_of_fold(0)[:, 0], np.repeat([np.nan, 10.5, 20.5, 30.5], 10)
    )


@pytest.mark.once
@pytest.mark.parametrize("function", [standardising, standardising_in_place])
def test_out_of_fold_uses_the_rows_as_the_function_prepares_them(function):
    halves = KFold(2)
    result = quick_scan(function, {"rate": [0.1]}, x=3 * X + 1, cv=halves)
    result.out_of_fold()  # It calls the function again, which must leave the rows as they were.
    errors = (result.out_of_fold() - Y) ** 2
    losses = [errors[rows].mean() for _, rows in halves.split(X)]
    assert losses == pytest.approx(result.folds["val_loss"].tolist(), 1e-4)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:`out_of_fold` needs rows")
def test_out_of_fold_refuses_where_it_cannot_be_right(folded):
    def scoring_in_secret(x_train, y_train, x_val, y_val, params):
        model = linear_model()
        model.fit(2 * x_train, y_train, verbose=0)
        return {"val_loss": [np.mean((predicted(model, 2 * x_val) - y_val) ** 2)]}, model

    def untrained(*call):
        return {"val_loss": [1.0]}, linear_model()

    for result, trial, message in [
        (quick_scan(scoring_in_secret, {"a": [1]}), None, "cannot tell how the model function"),
        (quick_scan(untrained, {"a": [1]}, x_val=X, y_val=Y), None, "did not divide `x`"),
        (tpu_magic.load(folded.path), None, "needs the scan's data"),
        (folded, 2, "a row of `data`, from 0 to 1"),
    ]:
        with pytest.raises(TpuMagicError, match=message):
            result.out_of_fold(trial)
