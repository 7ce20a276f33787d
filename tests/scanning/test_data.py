"""Every kind of x and y reaches the model function row-aligned, and trains."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support.scans import Calls, X, Y, linear_model, noticing, quick_scan

pytestmark = pytest.mark.usefixtures("runtime")
ROWS = np.arange(40)
INDEX = [f"row {number}" for number in ROWS[::-1]]


def memory_map():
    np.save("rows.npy", ROWS)
    return np.load("rows.npy", mmap_mode="r")


KINDS = {
    "array": lambda: ROWS.astype("uint8"),
    "memory map": memory_map,
    "list": ROWS.tolist,
    "nested list": ROWS[:, None].tolist,
    "series": lambda: pd.Series(ROWS, index=INDEX),
    "frame": lambda: pd.DataFrame({"n": ROWS}, index=INDEX, dtype="Int64"),
    "tensor": lambda: keras.ops.arange(40),
    "sparse": lambda: sparse.coo_matrix(ROWS[:, None]),
    "list of inputs": lambda: [ROWS, pd.Series(ROWS, index=INDEX)],
    "tuple of inputs": lambda: (ROWS, keras.ops.arange(40)),
    "dict of inputs": lambda: {"image": ROWS[:, None, None], "text": ROWS.tolist()},
}


def row_numbers(value):
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [rows for part in parts for rows in row_numbers(part)]
    return [np.ravel(value.toarray() if sparse.issparse(value) else np.asarray(value)).tolist()]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_stay_aligned_and_each_trial_gets_the_same_objects(kind):
    calls = Calls()
    quick_scan(calls, {"a": [1, 2]}, KINDS[kind](), KINDS[kind]())
    first, second = calls.data
    assert all(a is b for a, b in zip(first, second, strict=True))
    train, *others = row_numbers(first[:2])
    validate, *other_validations = row_numbers(first[2:])
    assert all(rows == train for rows in others)
    assert all(rows == validate for rows in other_validations)
    assert (len(train), sorted(train + validate)) == (28, ROWS.tolist())
    assert train != sorted(train)
    assert quick_scan(calls, {"a": [1, 2]}, KINDS[kind](), KINDS[kind]()).details["reused"] == 2


def test_frames_stay_frames_and_given_arrays_are_not_copied():
    calls, frame, mapped = Calls(), pd.DataFrame({"text": INDEX}), memory_map()
    quick_scan(calls, {"a": [1]}, frame, None)
    assert list(calls.data[0][0].columns) == ["text"]
    quick_scan(calls, {"a": [1]}, mapped, Y, x_val=X, y_val=Y)
    assert calls.data[1][0] is mapped


def test_two_inputs_from_pandas_train():
    def two_inputs(x_train, y_train, x_val, y_val, params):
        inputs = {"left": keras.Input((2,), name="left"), "right": keras.Input((1,), name="right")}
        joined = keras.layers.Concatenate()([inputs["left"], inputs["right"]])
        model = keras.Model(inputs, keras.layers.Dense(1)(joined))
        model.compile(keras.optimizers.SGD(0.3), "mse")
        return model.fit(
            x_train, y_train, validation_data=(x_val, y_val), epochs=25, verbose=0
        ), model

    x = {"left": pd.DataFrame(X[:, :2], index=INDEX, dtype="float64"), "right": X[:, 2:].tolist()}
    result = quick_scan(two_inputs, {"a": [1]}, x, pd.Series(Y[:, 0], index=INDEX), seed=0)
    assert result.data["val_loss"][0] < 0.05  # Only aligned rows can be learnt.


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y
        self.order = np.random.permutation(len(x))

    def __len__(self):
        return len(self.x) // 10

    def __getitem__(self, index):
        rows = self.order[index * 10 : index * 10 + 10]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def generator(x, y):
    yield from itertools.cycle([(x[:20], y[:20]), (x[20:], y[20:])])


def tf_data(x, y):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).batch(10)


def on_a_stream(x_train, y_train, x_val, y_val, params):
    model = linear_model()
    validation = x_val if y_val is None else (x_val, y_val)
    history = model.fit(x_train, validation_data=validation, steps_per_epoch=4, epochs=3, verbose=0)
    return history, model


@pytest.mark.parametrize(
    "stream", [Batches, generator, pytest.param(tf_data, marks=pytest.mark.tensorflow)]
)
def test_a_stream_trains_and_resumes(stream):
    def scan(y):
        return quick_scan(on_a_stream, {"a": [1]}, stream(X, y), None, x_val=X, y_val=Y)

    losses = scan(Y).round_history[0]["val_loss"]
    assert losses[-1] < losses[0] / 2
    assert scan(Y).details["reused"] == 1
    assert scan(Y + 1).details["reused"] == 0


def test_a_stream_is_never_read_by_the_scan_itself():
    class Untouchable(Batches):
        def __getitem__(self, index):
            raise AssertionError("A batch was read.")

    calls, stream = Calls(), Untouchable(X, Y)
    _, said = noticing(calls, {"a": [1]}, stream, None)
    assert calls.data == [(stream, None, None, None)]
    assert "`val_split` cannot divide" in said
