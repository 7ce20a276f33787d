"""Every ordinary in-memory input trains as the same numbers in plain arrays do."""

import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support.fitting import assert_close, classifier, on, outcome, rows_of, seeded

from tpu_magic.data.arrays import as_arrays

# Small whole numbers, which every type holds exactly.
X = np.random.default_rng(0).integers(0, 2, (48, 4))
Y = rows_of(48)[1]
BACKWARDS = np.arange(48)[::-1] * 7


def mapped(array):
    np.save("array.npy", array)
    return np.load("array.npy", mmap_mode="r")


KINDS = {
    "float64": lambda: (X.astype("float64"), Y.astype("float64")),
    "float16": lambda: (X.astype("float16"), Y.astype("uint8")),
    "bool": lambda: (X.astype(bool), Y),
    "big-endian, Fortran order": lambda: (np.asfortranarray(X.astype(">f4")), Y.astype(">i8")),
    "memory map": lambda: (mapped(X.astype("float32")), Y),
    "nested lists": lambda: (X.astype(float).tolist(), Y.tolist()),
    "frame with any index": lambda: (
        pd.DataFrame(X.astype(float), index=BACKWARDS),
        pd.Series(Y, index=[f"row {number}" for number in range(48)]),
    ),
    "nullable and boolean columns": lambda: (
        pd.DataFrame(X).astype({0: "Int64", 1: "boolean", 2: bool, 3: "Float32"}),
        pd.Series(Y, dtype="Int64"),
    ),
    "objects that are numbers": lambda: (pd.DataFrame(X > 0).astype(object), Y.astype(object)),
    "tensors": lambda: tuple(map(keras.ops.convert_to_tensor, (X.astype("float32"), Y))),
    "sparse": lambda: (scipy.sparse.coo_matrix(X.astype("float32")), Y),
}


def train(x, y):
    model = classifier()
    history = model.fit(x, y, 24, 2, 0, validation_data=(x, y), shuffle=False)
    return outcome(model, history), model.predict(x, 24, verbose=0)


@pytest.fixture(scope="module")
def expected(runtime):
    return train(X.astype("float32"), Y)


@pytest.mark.parametrize("kind", KINDS)
def test_input(kind, several, expected, said):
    x, y = KINDS[kind]()
    with on(several):
        assert_close(train(x, y), expected)
    assert said() == []


def two_by_two(nest):
    """Outputs that equal their targets only while all four arrays stay row-aligned."""
    left, right = keras.Input((1,), name="left"), keras.Input((2,), name="right")
    ones = {"kernel_initializer": "ones", "use_bias": False}
    total = keras.layers.Dense(1, name="total", **ones)(keras.layers.concatenate([left, right]))
    first = keras.layers.Dense(1, name="first", **ones)(left)
    model = keras.Model(nest(left=left, right=right), nest(first=first, total=total))
    model.compile("sgd", nest(first="mse", total="mse"))
    return model


@pytest.mark.parametrize("nest", [dict, lambda **parts: [*parts.values()]], ids=["dict", "list"])
def test_several_inputs_and_outputs_stay_aligned_through_split_and_shuffle(nest, replicas):
    rows = np.random.default_rng(0).integers(0, 9, (53, 3)).astype("float32")
    x = nest(left=rows[:, :1], right=pd.DataFrame(rows[:, 1:], index=np.arange(53)[::-1]))
    y = nest(first=pd.Series(rows[:, 0]), total=rows.sum(axis=1, keepdims=True))
    with on(replicas):
        model = two_by_two(nest)
        history = model.fit(x, y, 16, 2, 0, validation_split=0.2, sample_weight=np.ones(53))
        predicted = model.predict(x, 53, verbose=0)
    assert history.history["loss"] == history.history["val_loss"] == [0, 0]
    assert_close(predicted, nest(first=rows[:, :1], total=rows.sum(axis=1, keepdims=True)))


def test_arrays_and_plain_frames_are_not_copied():
    array = np.ones((10, 3), "float32")
    frame = pd.DataFrame(array, copy=False)
    assert as_arrays(array, "x") is array
    assert np.shares_memory(as_arrays(frame, "x"), array)


def test_an_array_over_2_gb_is_read_a_batch_at_a_time(several, fast):
    row = np.linspace(0, 1, 1 << 10, dtype="float32")
    x = np.broadcast_to(row, (530_000, len(row)))
    y = np.broadcast_to(np.float32(1), (len(x), 1))
    assert x.nbytes > 2**31

    def weights(x, y):
        dense = keras.layers.Dense(1, kernel_initializer="zeros")
        model = seeded(keras.Sequential([keras.Input(row.shape), dense]))
        model.compile(keras.optimizers.SGD(1e-3), "mse")
        model.fit(x, y, 24, 1, 0, steps_per_epoch=3)
        return model.get_weights()

    with on(several, fast):
        expected = weights(x[:72], y[:72])
        tracemalloc.start()
        try:
            trained = weights(x, y)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert_close(trained, expected)
    assert peak < x.nbytes / 20


@pytest.mark.jax
@pytest.mark.skipif(not hasattr(keras.config, "x64_mode"), reason="This Keras has no x64_mode")
def test_integers_keep_their_64_bits_where_keras_is_told_to(several, fast):
    import jax

    x = 2**40 + np.arange(24)[:, None]
    y, before = (x % 7).astype("float32"), jax.config.jax_explicit_x64_dtypes
    keras.config.set_x64_mode("explicit_x64")
    try:
        with on(several, fast):
            inputs = keras.Input((1,), dtype="int64")
            weekday = keras.ops.cast(inputs % 7, "float32")
            model = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(weekday))
            model.compile("sgd", "mse")
            assert model.fit(x, y, 8, verbose=0).history["loss"] == [0]
            assert_close(model.predict(x, 8, verbose=0), y)
    finally:
        keras.config.set_x64_mode("off")
        jax.config.update("jax_explicit_x64_dtypes", before)
