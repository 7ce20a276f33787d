"""The fast path of `predict` on JAX, against plain Keras."""

import sys

import keras
import numpy as np
import pytest
from support.fitting import assert_close, classifier, on, rows_of

from tpu_magic.common.process import process_state

pytestmark = pytest.mark.jax


@pytest.fixture
def fetches(monkeypatch):
    """An entry for each result that the fast path fetched from the device."""
    from tpu_magic.fitting.on_jax import requests

    counts, each_batch = [], requests._each_batch

    def counting(outputs, count):
        counts.append(count)
        return each_batch(outputs, count)

    monkeypatch.setattr(requests, "_each_batch", counting)
    return counts


def test_many_batches_take_few_calls(replicas, fetches):
    x = rows_of(8 * 300 + 3)[0]
    expected = classifier().predict(x, len(x), verbose=0)
    with on(replicas):
        assert_close(classifier().predict(x, 8, verbose=0), expected)
    assert fetches == [256, 44, 1]


def test_batch_statistics_follow_keras_own_batches(several, fetches):
    class Centred(keras.Layer):
        def call(self, x):
            return x - keras.ops.mean(x, axis=0)

    def results():
        inputs = keras.Input(batch_shape=(3, 2, 2))
        model = keras.Model(inputs, {"centred": Centred()(inputs)})
        x = rows_of(12)[0].reshape(-1, 2, 2)
        return [model.predict(x, 3, verbose=0) for _ in range(2)]

    expected = results()
    with on(several):
        assert_close(results(), expected)
    assert fetches == [4, 4]


def test_equal_models_keep_their_own_names_as_keys():
    with on(1):
        for layer in (keras.layers.Dense(1), keras.layers.Dense(1)):
            inputs = keras.Input((4,))
            model = keras.Model(inputs, {layer.name: layer(inputs)})
            assert list(model.predict(rows_of(2)[0], verbose=0)) == [layer.name]


def test_a_function_that_is_replaced_inside_keras_reaches_an_equal_model(monkeypatch):
    x = rows_of(2)[0]
    with on(1):
        classifier().predict(x, verbose=0)
        ops = sys.modules[keras.layers.Dense.__module__].ops
        monkeypatch.setattr(ops, "matmul", lambda a, b: 0 * keras.ops.dot(a, b))
        model = classifier()
        assert_close(model.predict(x, verbose=0), np.asarray(model(x)))


def test_a_generator_may_use_its_array_again(fetches):
    x = rows_of(40)[0]

    def batches():
        batch = np.empty((8, 4), "float32")
        for part in np.split(x, 5):
            batch[:] = part
            yield (batch,)

    with on(1):
        model = classifier()
        assert_close(model.predict(batches(), verbose=0), np.asarray(model(x)))
    assert fetches == [5]


def test_equal_models_and_other_lengths_share_a_program():
    x = rows_of(80)[0]
    with on(1):
        classifier().predict(x, 8, verbose=0)
        programs = set(process_state()["JAX programs"])
        other = classifier()
        other.set_weights([2 * weight for weight in other.get_weights()])
        predicted = other.predict(x[:24], 8, verbose=0)
    assert set(process_state()["JAX programs"]) == programs
    assert_close(predicted, np.asarray(other(x[:24])))
