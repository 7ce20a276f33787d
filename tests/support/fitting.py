"""Scopes on some of the virtual devices, small models, and plain Keras to compare them with."""

import functools
from contextlib import contextmanager

import keras
import numpy as np

from tpu_magic.backends import load_backend
from tpu_magic.connection import Runtime
from tpu_magic.fitting.context import fit_context

BACKEND = keras.config.backend()


@functools.cache
def runtime_of(replicas):
    kind, strategy, _ = load_backend(BACKEND).emulate(replicas)
    return Runtime(kind, BACKEND, replicas, strategy)


@contextmanager
def on(replicas, fast=True):
    with runtime_of(replicas).scope(), fit_context(fast=fast) as context:
        yield context


def rows_of(count, seed=0):
    """Four features, one of three classes, and a weight."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 4)).astype("float32")
    return x, random.integers(0, 3, count), random.uniform(0.5, 2, count).astype("float32")


def seeded(model):
    """The model, with weights that depend on nothing but their shapes."""
    random = np.random.default_rng(1)
    for variable in model.trainable_variables:
        variable.assign(random.normal(0, 0.5, variable.shape).astype(variable.dtype))
    return model


def classifier(*middle, optimizer="sgd", **options):
    penalty = keras.regularizers.L2(0.01)
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(5, "tanh", kernel_regularizer=penalty, kernel_initializer="zeros"),
            *middle,
            keras.layers.Dense(3, "softmax", kernel_initializer="zeros"),
        ]
    )
    defaults = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    model.compile(optimizer, **defaults | options)
    return seeded(model)


def tally(rows):
    """A model that counts how often it trains on each row, and the data for it.

    Row `i` is the `i`th unit vector. Each visit adds 1 to weight `i`.
    """
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((rows,)), layer])
    model.compile(keras.optimizers.SGD(1.0), _NegativeSum(reduction="sum"))
    return model, np.eye(rows, dtype="float32"), np.zeros((rows, 1), "float32")


class _NegativeSum(keras.Loss):
    def call(self, y_true, y_pred):
        return -y_pred[:, 0]


class Least(keras.Metric):
    """Does not add up over replicas, and does not start at 0."""

    def __init__(self):
        super().__init__(name="least")
        self.least = self.add_variable((), "ones")

    def reset_state(self):
        self.least.assign(1)

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.least.assign(keras.ops.minimum(self.least, 0.6 + keras.ops.min(y_pred) / 4))

    def result(self):
        return self.least.value


def visits(model):
    return model.get_weights()[0][:, 0].round().astype(int)


def steps_taken(model):
    return int(model.optimizer.iterations.numpy())


def outcome(model, history):
    """Everything that a call of `fit` leaves behind."""
    return {"weights": model.get_weights(), "history": history.history}


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    keras.tree.assert_same_structure(actual, expected)
    pairs = zip(keras.tree.flatten_with_path(actual), keras.tree.flatten(expected), strict=True)
    for (path, value), reference in pairs:
        assert np.shape(value) == np.shape(reference), path
        np.testing.assert_allclose(value, reference, rtol, atol, equal_nan=False, err_msg=str(path))
