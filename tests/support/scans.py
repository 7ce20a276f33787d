"""Scans of a formula, which take milliseconds, and of a tiny Keras model."""

import resource
from contextlib import contextmanager

import numpy as np

import tpu_magic
from tpu_magic.common.notices import recording

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
Y = X @ np.array([[1.0], [-2.0], [0.5]], dtype="float32")
GRID = {"a": [1, 2, 3], "b": [10, 20]}


class Calls:
    """The calls of a model function. Its state is outside of what a scan takes for its code."""

    __slots__ = ("data", "faults", "params")

    def __init__(self):
        self.params, self.data, self.faults = [], [], {}

    def __call__(self, x_train, y_train, x_val, y_val, params):
        self.params.append(params)
        self.data.append((x_train, y_train, x_val, y_val))
        if fault := self.faults.pop(len(self.params), None):
            raise fault
        return formula(x_train, y_train, x_val, y_val, params)


def formula(x_train, y_train, x_val, y_val, params):
    """Lowest at a=2, b=10."""
    loss = abs(params.get("a", 2) - 2) + params.get("b", 0) / 100
    history = {"loss": [9, loss / 2], "val_loss": [9, loss], "val_accuracy": [0, 1 / (1 + loss)]}
    return history, None


def quick_scan(model=formula, params=GRID, x=X, y=Y, name="quick", **options):
    return tpu_magic.scan(x, y, params, model, name, **{"disable_progress_bar": True, **options})


def noticing(*arguments, **options):
    """A quick scan's result, and its notices as one text."""
    with recording() as notices:
        return quick_scan(*arguments, **options), "\n".join(notices)


def linear_model(rate=0.05, *layers):
    import keras

    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse", metrics=["mae"])
    return model


def regression(x_train, y_train, x_val, y_val, params):
    model = linear_model(params["rate"])
    history = model.fit(
        x_train, y_train, validation_data=(x_val, y_val), batch_size=24, epochs=4, verbose=0
    )
    return history, model


def points(result, names=("a", "b")):
    return list(zip(*(result.data[name].tolist() for name in names), strict=True))


@contextmanager
def disk_that_holds(size):
    """The system cuts a write short at `size` bytes and then fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
