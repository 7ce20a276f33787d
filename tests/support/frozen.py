"""A small frozen base, heads for it, and a record of the rows that pass through fronts."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import keras
import numpy as np
from keras import layers
from support.fitting import seeded

from tpu_magic.fitting import device_memory

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(28, 8, 8, 3)).astype("float32"), _random.integers(0, 3, 28)


def base_of(*middle):
    """Its weights are always the same, as if it were loaded from a file."""
    base = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.Conv2D(16, 3, activation="relu"),
            layers.BatchNormalization(),
            *middle,
            layers.Conv2D(16, 3, activation="tanh"),
            layers.GlobalAveragePooling2D(),
        ]
    )
    base.set_weights([0.3 * w if w.ndim > 1 else w for w in seeded(base).get_weights()])
    base.trainable = False
    return base


def head_on(base, *hidden, before=(), rate=0.1):
    stack = [keras.Input(X.shape[1:]), *before, base, *hidden, layers.Dense(3, "softmax")]
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.SGD(rate, 0.5), "sparse_categorical_crossentropy")
    return seeded(model)


@contextmanager
def rows_through_fronts():
    """For each time that a front runs: how many rows, and the shapes of a row's features.

    The base above counts as worth it, and the devices start empty.
    """
    from tpu_magic.fitting.on_jax import features

    runs, original = [], features.Features.of

    def noting(self, x):
        arrays = original(self, x)
        runs.append((len(arrays[0]), [array.shape[1:] for array in arrays]))
        return arrays

    device_memory.drop_tables()
    with least_work_of_a_front(1000), mock.patch.object(features.Features, "of", noting):
        yield runs


@contextmanager
def least_work_of_a_front(work):
    from tpu_magic.fitting.on_jax import cutting

    with ExitStack() as stack:
        for function in (cutting.cut, cutting.seeds_in_the_way):
            function.cache_clear()
            stack.callback(function.cache_clear)
        stack.enter_context(mock.patch.object(cutting, "MIN_WORK_A_ROW", work))
        yield
