"""Which rows a fold is scored on: a notice for others than its own, and folds of files."""

import keras
import numpy as np
import pytest
from sklearn.model_selection import KFold, train_test_split
from support.scans import X, Y, linear_model, noticing

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
NOTICE = "not from the rows that `cv` holds out"


def fitted(x, y, **validation):
    return linear_model().fit(x, y, batch_size=40, verbose=0, **validation)


def split_by_fit(x, y, x_val, y_val):
    return fitted(x * 2, y * 2, validation_split=0.5)


def split_by_hand(x, y, x_val, y_val):
    x, x_val, y, y_val = train_test_split(x * 2, y, test_size=0.5, random_state=0)
    return fitted(x, y, validation_data=(x_val, y_val))


def on_global_rows(x, y, x_val, y_val):
    return fitted(x * 2, y, validation_data=(X[:20], Y[:20]))


def scaled(x, y, x_val, y_val):
    return fitted(x / x.std(), y - y.mean(), validation_data=(x_val / x.std(), y_val - y.mean()))


def encoded(x, y, x_val, y_val):
    return fitted(x, y > 0, validation_data=(x_val, y_val > 0))


def in_windows(x, y, x_val, y_val):
    """Together they are as many as the training rows, as after a split."""
    return fitted(x[:10], y[10:], validation_data=(x_val[:10], y_val[10:]))


def scored_afterwards(x, y, x_val, y_val):
    net = linear_model()
    net.fit(x, y, batch_size=40, verbose=0, validation_split=0.5)
    return {"val_loss": [net.evaluate(x_val, y_val, verbose=0)[0]]}


@pytest.mark.parametrize(
    ("train", "source"),
    [
        (split_by_fit, "`validation_split`"),
        (split_by_hand, "its `validation_data`"),
        (on_global_rows, "its `validation_data`"),
        *((train, None) for train in (scaled, encoded, in_windows, scored_afterwards)),
    ],
)
def test_a_score_from_other_rows_gets_one_notice(train, source, recwarn):
    noticing(lambda *call: (train(*call[:4]), None), {"a": [1, 2]}, cv=2, seed=0, together=1)
    said = [str(warning.message) for warning in recwarn if NOTICE in str(warning.message)]
    assert [source in notice for notice in said] == ([True] if source else [])


def test_without_folds_the_function_may_split_as_it_likes():
    assert noticing(lambda *call: (split_by_fit(*call[:4]), None), {"a": [1]}, seed=0)[1] == ""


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
    on_disk, said = noticing(from_files, {"a": [1]}, paths, **options)
    in_memory, _ = noticing(from_memory, {"a": [1]}, name="memory", **options)
    np.testing.assert_allclose(on_disk.folds["val_loss"], in_memory.folds["val_loss"], rtol=1e-4)
    assert NOTICE not in said
