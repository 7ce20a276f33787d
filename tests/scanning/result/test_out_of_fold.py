"""Each prediction is for its own row, in the form that its model expects, or there is none."""

import json

import keras
import numpy as np
import pytest
import talos
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold
from support.scans import X, Y, linear_model, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError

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
    defaults = {"params": {"a": [1]}, "x": RAW, "cv": HALVES, "refit": False}
    return quick_scan(function, **defaults | options)


def as_released(result, function, **options):
    """The result from records with no note of their rows, as those of the first releases."""
    journal = result.path / "journal.jsonl"
    records = [json.loads(line) for line in journal.read_text().splitlines()]
    for record in records:
        for name in "input_digests", "validating_fit", "row_marks", "scaling", "curves":
            record.pop(name, None)
    journal.write_text("".join(json.dumps(record) + "\n" for record in records))
    return scan_of(function, **options)


def sorting(x_train, y_train, x_val, y_val, params):
    order = np.argsort(x_val[:, 0])
    return unmoved(scaled(x_train, x_train), y_train, scaled(x_train, x_val)[order], y_val[order])


def scaling(x_train, y_train, x_val, y_val, params):
    return unmoved(scaled(x_train, x_train), y_train, scaled(x_train, x_val), y_val)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 10

    def __getitem__(self, index):
        return self.x[10 * index : 10 * index + 10], self.y[10 * index : 10 * index + 10]


def streaming(x_train, y_train, x_val, y_val, params):
    model = linear_model(0.0)
    model.set_weights([KERNEL, np.zeros(1)])
    held_out = Batches(scaled(x_train, x_val), y_val)
    return model.fit(Batches(scaled(x_train, x_train), y_train), validation_data=held_out), model


SORTED_LABELS = np.repeat([[0.0], [1.0]], 20, axis=0).astype("float32")


@pytest.mark.parametrize(
    ("function", "y"), [(sorting, Y), (scaling, SORTED_LABELS), (streaming, Y)]
)
def test_prepared_rows_get_their_own_predictions(function, y):
    result = scan_of(function, y=y)
    np.testing.assert_allclose(result.out_of_fold(), expected(), atol=1e-5)
    if function is not sorting:
        released = as_released(result, function, y=y)
        np.testing.assert_allclose(released.out_of_fold(), expected(), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "prepare"), [("predict", scaled), ("evaluate", lambda x_train, x: x)]
)
@pytest.mark.filterwarnings("ignore:`out_of_fold` needs rows")
def test_a_function_that_scores_for_itself_runs_again_only_for_prepared_rows(
    method, prepare, capsys
):
    def function(x_train, y_train, x_val, y_val, params):
        print("called")
        _, model = unmoved(prepare(x_train, x_train), y_train)
        model.predict(prepare(x_train, x_train), verbose=0)
        rows = (prepare(x_train, x_val), y_val)[: 1 + (method == "evaluate")]
        return float(np.mean(getattr(model, method)(*rows, verbose=0))), model

    result = scan_of(function, metric="miss", direction="min")
    capsys.readouterr()
    np.testing.assert_allclose(result.out_of_fold(), expected(prepare), atol=1e-5)
    assert ("called" in capsys.readouterr().out) == (prepare is scaled)


def test_a_stateful_model_predicts_each_fold_from_a_fresh_state():
    def summing(x_train, y_train, x_val, y_val, params):
        options = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
        memory = keras.layers.SimpleRNN(1, None, stateful=True, **options)
        model = keras.Sequential([keras.Input(batch_shape=(1, 1, 1)), memory])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model.fit(x_train, y_train, 1, validation_data=(x_val, y_val), verbose=0), model

    result = scan_of(summing, x=Y[:8, None], y=Y[:8], cv=[(np.arange(4), np.arange(4, 8))])
    np.testing.assert_allclose(result.out_of_fold()[4:, 0], Y[4:8].cumsum(), atol=1e-5)


def test_targets_that_the_function_encodes_do_not_spoil_a_released_run():
    def function(x_train, y_train, x_val, y_val, params):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
        validation = scaled(x_train, x_val), np.eye(3)[y_val]
        rows = scaled(x_train, x_train), np.eye(3)[y_train]
        return model.fit(*rows, 20, validation_data=validation, verbose=0), model

    labels = np.arange(40) % 3
    result = as_released(scan_of(function, y=labels), function, y=labels)
    loss = -np.log(result.out_of_fold()[np.arange(40), labels]).mean()
    assert loss == pytest.approx(result.data["val_loss"][0], 1e-4)


def test_a_model_that_trained_on_raw_rows_gets_those():
    def function(x_train, y_train, x_val, y_val, params):
        _, model = unmoved(x_train[::-1], y_train[::-1])
        return {"val_loss": [np.mean((x_val @ KERNEL - y_val) ** 2)]}, model

    np.testing.assert_allclose(scan_of(function).out_of_fold(), RAW @ KERNEL, atol=1e-5)


def test_rows_that_were_reordered_within_their_labels_are_refused():
    def function(x_train, y_train, x_val, y_val, params):
        pca, order = PCA().fit(x_train), np.lexsort((x_val[:, 0], y_val[:, 0]))
        return unmoved(pca.transform(x_train), y_train, pca.transform(x_val)[order], y_val[order])

    with pytest.raises(TpuMagicError, match="which row of `x` each prediction is for"):
        scan_of(function, y=SORTED_LABELS).out_of_fold()


def test_a_function_that_is_called_again_sees_its_own_trial_and_spares_its_files():
    def function(x_train, y_train, x_val, y_val, params):
        trial = tpu_magic.trial()
        print(trial)
        with (trial.folder / "log").open("a") as log:
            log.write("once")
        return unmoved(x_train + trial.number, y_train, x_val + trial.number + trial.fold, y_val)

    result = scan_of(function, params={"a": [1, 2]}, together=1)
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


def noisy(x):
    return x + np.random.normal(size=x.shape).astype("float32")


def preparing(x_train, y_train, x_val, y_val, params):
    x_train, x_val = {
        "sampled": (np.tanh(x_train[:12]), np.tanh(x_val)),
        "augmented": (noisy(x_train), x_val),
        "scaled and augmented": (noisy(x_train / 255), x_val / 255),
    }[params["how"]]
    return unmoved(x_train, y_train[: len(x_train)], x_val, y_val)


def test_folds_that_are_prepared_alike_keep_their_average():
    result = scan_of(preparing, params={"how": ["sampled", "augmented", "scaled and augmented"]})
    for row in result.data.index:
        np.testing.assert_allclose(result.load_model(row)(RAW), RAW @ KERNEL, atol=1e-4)
    with pytest.raises(TpuMagicError, match=r"differently prepared rows.*`best_model\(\)`"):
        result.ensemble(3)


@pytest.mark.parametrize("function", [scaling, streaming])
def test_folds_with_a_scaler_of_their_own_are_not_averaged(function):
    result = tpu_magic.load(scan_of(function).path)
    for ask in (
        result.best_model,
        result.ensemble,
        lambda: result.best_models(1),
        lambda: result.load_model(0),
        lambda: talos.Predict(result).predict(RAW, "val_loss", asc=True),
    ):
        with pytest.raises(TpuMagicError, match=r"differently prepared rows.*`refit=True`"):
            ask()
