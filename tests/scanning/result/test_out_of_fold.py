"""Each prediction is for its own row, in the form that its model expects, or there is none."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold
from support.scans import X, Y, linear_model, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning
from tpu_magic.common.notices import recording
from tpu_magic.evaluation import seen_rows
from tpu_magic.scanning.result.row_order import origins

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
HALVES = KFold(2, shuffle=True, random_state=0)
RAW = 3 * X + 1
KERNEL = np.array([[1.0], [-1.0], [2.0]], "float32")


def unmoved(x_train, y_train, *validation):
    """A model that `fit` leaves at KERNEL, so that its predictions are known."""
    model = linear_model(0.0)
    model.set_weights([KERNEL, np.zeros(1)])
    return model.fit(x_train, y_train, 20, verbose=0, validation_data=validation or None), model


def scaled(x_train, x):
    return (x - x_train.mean(axis=0)) / x_train.std(axis=0)


def expected(prepare=scaled):
    guesses = np.empty_like(Y)
    for fit, score in HALVES.split(RAW):
        guesses[score] = prepare(RAW[fit], RAW[score]) @ KERNEL
    return guesses


def scan_of(function, **options):
    return quick_scan(function, **{"params": {"a": [1]}, "x": RAW, "cv": HALVES, **options})


def as_stored(result, function, state, **options):
    """The result as the scan's own process has it, as a later one, or as an earlier release."""
    if state in ("released", "first"):
        journal = result.path / "journal.jsonl"
        records = [json.loads(line) for line in journal.read_text().splitlines()]
        for record in records:
            for name in "input_digests", "row_marks", "model_parts":
                record.pop(name, None)
            if state == "first":  # It stored only the scores that the function returned.
                record.pop("curves", None)
        journal.write_text("".join(json.dumps(record) + "\n" for record in records))
    if state == "live":
        return result
    seen_rows._held.clear()
    return scan_of(function, **options)


def sorting(x_train, y_train, x_val, y_val, params):
    order = np.argsort(x_val[:, 0])
    return unmoved(scaled(x_train, x_train), y_train, scaled(x_train, x_val)[order], y_val[order])


def returning_its_score(x_train, y_train, x_val, y_val, params):
    history, model = unmoved(scaled(x_train, x_train), y_train, scaled(x_train, x_val), y_val)
    return history.history["val_mae"][-1], model


@pytest.mark.parametrize("state", ["live", "resumed", "released", "first"])
@pytest.mark.parametrize("function", [sorting, returning_its_score])
def test_prepared_rows_get_their_own_predictions(function, state):
    options = {"metric": "val_mae", "direction": "min"} if function is returning_its_score else {}
    result = as_stored(scan_of(function, **options), function, state, **options)
    np.testing.assert_allclose(result.out_of_fold(), expected(), atol=1e-5)


@pytest.mark.parametrize("method", ["evaluate", "predict"])
@pytest.mark.parametrize("prepare", [scaled, lambda x_train, x: x], ids=["scaled", "raw"])
def test_a_function_that_scores_for_itself_is_not_called_again(method, prepare, capsys):
    def function(x_train, y_train, x_val, y_val, params):
        print("called")
        _, model = unmoved(prepare(x_train, x_train), y_train)
        rows = (prepare(x_train, x_val), y_val)[: 1 + (method == "evaluate")]
        return float(np.mean(getattr(model, method)(*rows, verbose=0))), model

    result = scan_of(function, metric="miss", direction="min")
    capsys.readouterr()
    np.testing.assert_allclose(result.out_of_fold(), expected(prepare), atol=1e-5)
    assert "called" not in capsys.readouterr().out


def test_targets_that_the_function_encodes_do_not_spoil_a_released_run():
    def function(x_train, y_train, x_val, y_val, params):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
        validation = scaled(x_train, x_val), np.eye(3)[y_val]
        rows = scaled(x_train, x_train), np.eye(3)[y_train]
        return model.fit(*rows, 20, validation_data=validation, verbose=0), model

    labels = np.arange(40) % 3
    result = as_stored(scan_of(function, y=labels), function, "released", y=labels)
    loss = -np.log(result.out_of_fold()[np.arange(40), labels]).mean()
    assert loss == pytest.approx(result.data["val_loss"][0], 1e-4)


def test_a_model_that_gives_its_stored_loss_on_raw_rows_gets_those():
    def function(x_train, y_train, x_val, y_val, params):
        _, model = unmoved(x_train[::-1], y_train[::-1])
        return {"val_loss": [np.mean((x_val @ KERNEL - y_val) ** 2)]}, model

    np.testing.assert_allclose(scan_of(function).out_of_fold(), RAW @ KERNEL, atol=1e-5)


def test_rows_that_were_mixed_beyond_recognition_are_refused():
    def function(x_train, y_train, x_val, y_val, params):
        pca = PCA().fit(x_train)
        return unmoved(pca.transform(x_train), y_train, pca.transform(x_val)[::-1], y_val[::-1])

    with pytest.raises(TpuMagicError, match="which row of `x` each prediction is for"):
        scan_of(function, y=(Y > 0).astype("float32")).out_of_fold()


def test_a_function_that_is_called_again_sees_its_own_trial_and_spares_its_files():
    def function(x_train, y_train, x_val, y_val, params):
        trial = tpu_magic.trial()
        print(trial)
        with (trial.folder / "log").open("a") as log:
            log.write("once")
        return unmoved(x_train + trial.number, y_train, x_val + trial.number + trial.fold, y_val)

    options = {"params": {"a": [1, 2]}, "together": 1}
    result = as_stored(scan_of(function, **options), function, "resumed", **options)
    folds = np.zeros_like(Y)
    folds[list(HALVES.split(RAW))[1][1]] = 1
    np.testing.assert_allclose(result.out_of_fold(1), (RAW + 1 + folds) @ KERNEL, atol=1e-4)
    assert {path.read_text() for path in result.path.glob("trials/*/log")} == {"once"}


class Dividing(keras.Model):
    """It divides its rows itself, before Keras's methods get them."""

    def __init__(self, divisor, **options):
        super().__init__(**options)
        self.divisor, self.dense = divisor, keras.layers.Dense(1, kernel_initializer="ones")

    def call(self, x):
        return self.dense(x)

    def get_config(self):
        return {"divisor": self.divisor, "name": self.name}

    def evaluate(self, x, y, **options):
        return super().evaluate(x / self.divisor, y, **options)

    def predict(self, x):
        return super().predict(x / self.divisor, verbose=0)


def test_a_models_own_methods_prepare_its_rows():
    def function(x_train, y_train, x_val, y_val, params):
        model = Dividing(params["divisor"])
        model.compile("sgd", "mse")
        return {"val_loss": [model.evaluate(x_val, y_val, verbose=0)]}, model

    result, sums = scan_of(function, params={"divisor": [2, 4]}), RAW.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(result.out_of_fold(0), sums / 2, atol=1e-5)
    best, both = result.best_model(), result.ensemble(2)
    np.testing.assert_allclose(best.predict(RAW), sums / 4, atol=1e-5)
    assert best.evaluate(RAW, Y, verbose=0) == pytest.approx(np.mean((sums / 4 - Y) ** 2), 1e-4)
    np.testing.assert_allclose(both.predict(RAW), 3 * sums / 8, atol=1e-5)
    with pytest.raises(TpuMagicError, match="prepare the same rows differently"):
        both.evaluate(RAW, Y)
    both.save("both.keras")
    again = keras.saving.load_model("both.keras", {"Dividing": Dividing})
    np.testing.assert_allclose(again.predict(RAW), 3 * sums / 8, atol=1e-5)


def test_an_average_of_models_that_expect_different_rows_says_so():
    def function(x_train, y_train, x_val, y_val, params):
        prepare = scaled if params["fitted"] else lambda x_train, x: x / 255
        order = np.random.permutation(len(x_train))
        rows = prepare(x_train, x_train)[order], y_train[order], prepare(x_train, x_val), y_val
        return {"val_loss": [params["fitted"]]}, unmoved(*rows)[1]

    result = scan_of(function, params={"fitted": [0, 1]})
    with recording() as notices:
        result.best_model()
    assert not notices
    with pytest.warns(TpuMagicWarning, match="differently prepared rows"):
        tpu_magic.load(result.path).best_model(asc=False)


LABELS = np.arange(40) // 8  # Sorted, as a table of patients is.
TURNED = np.arange(40).reshape(5, 8)[:, ::-1].ravel()  # Each label's rows change places.
MIXED = X @ np.random.default_rng(0).normal(size=(3, 3))
NAMES = pd.Series(list("edcba")).iloc[LABELS]


@pytest.mark.parametrize(
    ("prepared", "fold", "places"),
    [
        ((MIXED, np.eye(5)[LABELS]), (X, NAMES), range(40)),
        ((MIXED, np.exp(Y)), (X, Y), range(40)),
        ((RAW, RAW), (pd.DataFrame(X).assign(name=NAMES.to_numpy()), None), range(40)),
        ((RAW[TURNED], LABELS), (X, LABELS), TURNED),
        ((MIXED[TURNED], Y[TURNED]), ({"a": X}, Y), TURNED),
        ((RAW[:1], Y[:1]), (X[:1], Y[:1]), [0]),
        ((MIXED[TURNED], np.exp(Y)[TURNED]), (X, Y), None),
        ((MIXED, None), (X, Y), None),
        ((np.c_[X[:, :2], X[TURNED, 2]], None), (X, Y), None),
        ((RAW[:30], Y[:30]), (X, Y), None),
    ],
)
def test_prepared_rows_are_traced_by_their_targets_and_columns(prepared, fold, places):
    np.testing.assert_array_equal(origins(prepared, fold), places)
