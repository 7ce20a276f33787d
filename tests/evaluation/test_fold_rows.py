"""Which rows an evaluation is scored on: its own held-out rows, or the scan is refused."""

import keras
import numpy as np
import pytest
from sklearn.model_selection import KFold, train_test_split
from support.scans import X, Y, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
FOLDS = [(np.arange(20), np.arange(20, 40)), (np.arange(20, 40), np.arange(20))]
ONE = {"a": [1]}


def fitted(x, y, **validation):
    net = linear_model()
    return net.fit(x, y, batch_size=40, verbose=0, **validation), net


def split_by_fit(x, y, x_val, y_val, params):
    return fitted(x, y, validation_split=0.5)


def split_by_hand(x_train, y_train, x_val, y_val, params):
    x_train, x_val, y_train, y_val = train_test_split(x_train, y_train, test_size=0.5)
    return fitted(x_train * 2, y_train, validation_data=(x_val * 2, y_val))


def never_validated(x, y, x_val, y_val, params):
    return fitted(x.copy(), y)


def on_its_training_rows(x, y, x_val, y_val, params):
    return fitted(x, y, validation_data=(x, y))


@pytest.mark.parametrize("model", [split_by_fit, never_validated, on_its_training_rows])
def test_a_model_that_takes_the_rows_as_they_are_is_scored_on_the_fold(model):
    result, said = noticing(model, ONE, cv=FOLDS[:1])
    errors = result.best_model().predict(X[20:], verbose=0) - Y[20:]
    assert (result.data["val_loss"][0], said) == (pytest.approx(np.mean(errors**2), 1e-4), "")
    assert result.data["val_mae"][0] == pytest.approx(np.mean(abs(errors)), 1e-4)


def scaled_and_split_by_fit(x, y, x_val, y_val, params):
    return fitted(x * 2, y, validation_split=0.5)


def scaled_in_place(x, y, x_val, y_val, params):
    x *= 2
    return fitted(x, y, validation_split=0.5)


def scored_by_its_own_split(x, y, x_val, y_val, params):
    return {"val_loss": min(fitted(x, y, validation_split=0.5)[0].history["val_loss"])}


def on_the_notebooks_rows(x, y, x_val, y_val, params):
    return fitted(x * 2, y, validation_data=(X[:20] + 1, Y[:20] + 1))


def trained_on_all(x, y, x_val, y_val, params):
    return fitted(X * 2, Y, validation_data=(x_val * 2, y_val))


def trained_on_all_and_scored_afterwards(x, y, x_val, y_val, params):
    return {"val_loss": np.mean((fitted(X, Y)[1].predict(x_val) - y_val) ** 2)}


LEAKS = [trained_on_all, trained_on_all_and_scored_afterwards]
OTHER_ROWS = [
    *(scaled_and_split_by_fit, scaled_in_place, scored_by_its_own_split),
    *(split_by_hand, on_the_notebooks_rows),
]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {"cv": FOLDS}) for model in LEAKS + OTHER_ROWS),
        *((model, {"val_split": 0.25}) for model in LEAKS),
        (scaled_and_split_by_fit, {"groups": np.arange(40) // 4}),
    ],
)
def test_any_other_score_is_refused_at_the_first_evaluation(model, options):
    with pytest.raises(TpuMagicError, match="`x_val` and `y_val` to `fit`"):
        quick_scan(model, {"a": [1, 2]}, **options)
    assert tpu_magic.load("quick").data.empty


def scaled(x, y, x_val, y_val, params):
    return fitted(x / x.std(), y - y.mean(), validation_data=(x_val / x.std(), y_val - y.mean()))


def encoded(x, y, x_val, y_val, params):
    return fitted(x, y > 0, validation_data=(x_val, y_val > 0))


def coarsened(x, y, x_val, y_val, params):
    """Of eight kinds of row, nearly all are on both sides."""
    return fitted(np.sign(x), y, validation_data=(np.sign(x_val), y_val))


def sampled(x, y, x_val, y_val, params):
    return fitted(x[::2] * 2, y[::2], validation_data=(x_val[::2] * 2, y_val[::2]))


def augmented(x, y, x_val, y_val, params):
    x_val, y_val = np.vstack([x_val, -x_val]), np.vstack([y_val, -y_val])
    return fitted(np.vstack([x, -x]), np.vstack([y, -y]), validation_data=(x_val, y_val))


def in_windows(x, y, x_val, y_val, params):
    """Together they are as many as the training rows, as after a split."""
    return fitted(x[:10], y[10:], validation_data=(x_val[:10], y_val[10:]))


@pytest.mark.parametrize("model", [scaled, encoded, coarsened, sampled, augmented, in_windows])
def test_a_function_may_prepare_its_rows(model):
    result, said = noticing(model, ONE, cv=FOLDS[:1])
    assert (result.data["val_loss"][0], said) == (result.round_history[0]["val_loss"][-1], "")


def test_other_rows_may_steer_the_training_of_a_model_that_is_scored_afterwards():
    def model(x, y, x_val, y_val, params):
        net = fitted(x * 2, y, validation_split=0.5)[1]
        return {"val_loss": net.evaluate(x_val * 2, y_val)[0], "model": net}

    result = quick_scan(model, ONE, cv=FOLDS[:1])
    errors = result.best_model().predict(X[20:] * 2, verbose=0) - Y[20:]
    assert result.data["val_loss"][0] == pytest.approx(np.mean(errors**2), 1e-4)


def test_rows_that_repeat_by_nature_are_no_leak():
    def model(x, y, x_val, y_val, params):
        return fitted(x * 2, y, validation_data=(x_val * 2, y_val))

    result = quick_scan(model, ONE, np.tile(X[:4], (10, 1)), np.tile(Y[:4], (10, 1)), cv=FOLDS)
    assert result.data["status"].tolist() == ["completed"]


def test_without_folds_the_function_may_split_as_it_likes():
    result, said = noticing(scaled_and_split_by_fit, ONE, seed=0)
    assert (result.data["val_loss"][0], said) == (result.round_history[0]["val_loss"][-1], "")


class Files(keras.utils.PyDataset):
    def __init__(self, paths, targets, batch_size=8):
        super().__init__()
        self.paths, self.targets, self.batch_size = paths, targets, batch_size

    def __len__(self):
        return -(-len(self.paths) // self.batch_size)

    def __getitem__(self, index):
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return np.stack([np.load(path) for path in self.paths[rows]]), self.targets[rows]


def test_paths_as_x_give_the_folds_that_the_rows_in_memory_have():
    paths = [f"{number}.npy" for number in range(len(X))]
    for path, row in zip(paths, X, strict=True):
        np.save(path, row)

    def from_files(x_train, y_train, x_val, y_val, params):
        net, validation = linear_model(), Files(x_val, y_val)
        options = {"epochs": 2, "shuffle": False, "verbose": 0}
        return net.fit(Files(x_train, y_train), validation_data=validation, **options), net

    def from_memory(x_train, y_train, x_val, y_val, params):
        net, options = linear_model(), {"epochs": 2, "shuffle": False, "verbose": 0}
        return net.fit(x_train, y_train, 8, validation_data=(x_val, y_val), **options), net

    options = {"cv": KFold(2, shuffle=True, random_state=0), "seed": 0}
    on_disk, _ = noticing(from_files, {"a": [1]}, paths, **options)
    in_memory, _ = noticing(from_memory, {"a": [1]}, name="memory", **options)
    np.testing.assert_allclose(on_disk.folds["val_loss"], in_memory.folds["val_loss"], rtol=1e-4)
