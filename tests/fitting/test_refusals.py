"""Bad input is refused before any training, with its name and the cure."""

from contextlib import contextmanager

import keras
import numpy as np
import pandas as pd
import pytest
from support.fitting import classifier, on, rows_of, runtime_of, steps_taken

from tpu_magic import TpuMagicError
from tpu_magic.data.arrays import refuse_wrapping
from tpu_magic.data.table import Table
from tpu_magic.fitting.hook import safe_fitting

X, Y, WEIGHTS = rows_of(24)
FRAME = pd.DataFrame(X, columns=list("abcd"))


@contextmanager
def refused(model, message):
    with pytest.raises(TpuMagicError, match=message):
        yield
    assert steps_taken(model) == 0


def batches():
    yield X, Y


CASES = [
    ({"x": FRAME.assign(c="text")}, r"Column 'c' of `x` holds text.*get_dummies"),
    ({"x": FRAME.assign(b=pd.Categorical(["u"] * 24))}, r"Column 'b' of `x` holds text"),
    ({"x": FRAME.assign(d=pd.Timestamp(0))}, r"Column 'd' of `x` holds"),
    ({"y": Y.astype(str)}, r"`y` holds text"),
    ({"x": np.where(X > 0, X, None)}, r"`x` holds text or objects.*astype"),
    (
        {"x": FRAME.assign(a=pd.array([None, *range(23)], "Int64"))},
        r"Column 'a' of `x` has 1 missing value.*fillna",
    ),
    ({"x": np.ma.masked_less(X, 0)}, r"`x` has masked values.*filled"),
    ({"x": [[1.0] * 4, [1.0]] * 12}, r"rows of `x` differ in length.*Pad"),
    ({"y": Y[:20]}, r"`x` has 24 rows and `y` has 20 rows"),
    ({"x": {"u": X, "v": X[:3]}}, r"`x\['v'\]` has 3 rows"),
    ({"sample_weight": WEIGHTS[:2]}, r"`sample_weight` has 2 rows"),
    ({"x": X[:0], "y": Y[:0]}, r"`x` has no rows"),
    ({"y": np.where(Y, Y, np.nan)}, r"`y` contains NaN.*ignore_class"),
    ({"y": 1}, r"`y` is 1, which has no rows"),
    ({"validation_data": (X[:0], Y[:0])}, r"`validation_data\[0\]` has no rows"),
    ({"validation_data": (X, Y[:5])}, r"`validation_data\[1\]` has 5 rows"),
    ({"validation_data": (X, Y, WEIGHTS, Y)}, r"`validation_data` has 4 parts"),
    ({"validation_data": iter([])}, r"`validation_data` yields no batch"),
    ({"validation_split": 0.99}, r"`validation_split=0.99` leaves no rows"),
    ({"batch_size": 0}, r"`batch_size` is 0"),
    ({"steps_per_epoch": 2.5}, r"`steps_per_epoch` is 2.5"),
    ({"class_weight": {0: 2}, "sample_weight": WEIGHTS}, r"Both `class_weight` and sample weights"),
    ({"x": batches, "y": None}, r"`x` is a function.*call it"),
    ({"x": batches()}, r"`x` is a stream, so `y` must be None"),
    ({"x": batches(), "y": None, "validation_split": 0.5}, r"needs arrays.*validation_data"),
    ({"x": batches(), "y": None, "epochs": 2}, r"`x` can be read only once.*steps_per_epoch"),
]


@pytest.fixture(scope="module")
def model(several):
    with on(several):
        return classifier()


@pytest.mark.parametrize(("arguments", "message"), CASES, ids=[message for _, message in CASES])
def test_refusal(model, several, arguments, message):
    with on(several), refused(model, message):
        model.fit(**{"x": X, "y": Y, "verbose": 0} | arguments)


@pytest.mark.jax
def test_integers_that_would_wrap(model, several):
    x = np.full((24, 4), 2**31)
    message = r"`x` holds 2147483648, which would wrap"
    with on(several):
        for call in (model.fit, model.evaluate):
            with refused(model, message):
                call(x, Y)
        with refused(model, message):
            model.predict(x)
        with refused(model, "`x in a batch of x` holds 2147483648"):
            model.fit(iter([(x, Y)]))


def test_integers_that_would_wrap_in_the_model_s_input(several):
    x = np.full((24, 1), 300, "int32")
    with on(several):
        ids = keras.Input((1,), dtype="uint8")
        model = keras.Model(ids, keras.layers.Dense(1)(ids))
        model.compile("sgd", "mse")
        with refused(model, r"`x` holds 300, which would wrap around in the model input's uint8"):
            model.fit(x, Y)


def test_a_generator_on_a_remote_tpu_node(model, several):
    strategy = runtime_of(several).strategy
    with strategy.scope(), safe_fitting(strategy, remote=True):
        with refused(model, r"`x` is a generator.*remote TPU node.*Pass arrays"):
            model.fit(batches())
        with refused(model, r"`validation_data` is a generator"):
            model.fit(X, Y, validation_data=batches())


def test_a_large_array_that_was_mended_in_place_is_accepted(said):
    x = np.zeros((2_200_000, 2), "float32")
    x[7] = np.nan
    ids = np.zeros(len(x), "int64")
    ids[7] = 2**40

    def check():
        Table.read({"x": x})
        refuse_wrapping(ids, "y", np.dtype("int32"))

    with pytest.raises(TpuMagicError, match="would wrap"):
        check()
    x[7] = ids[7] = 0
    check()
    assert len(said()) == 1


def test_nan_gets_one_warning(several, said):
    x = X.copy()
    x[3, 1] = np.nan
    with on(several):
        model = classifier()
        for _ in range(2):
            model.fit(x, Y, 24, 2, 0)
    assert [notice.partition(",")[0] for notice in said()] == ["`x` contains NaN"]


@pytest.mark.jax
def test_a_model_parallel_distribution_that_is_set_in_the_scope():
    devices = keras.distribution.list_devices()[:2]
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], devices)
    parallel = keras.distribution.ModelParallel(layout_map=keras.distribution.LayoutMap(mesh))
    with on(2), parallel.scope():
        model = classifier()
        with refused(model, "ModelParallel.*set_distribution"):
            model.fit(X, Y)
