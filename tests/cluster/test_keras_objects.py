"""Captured layers and models, sent and received in this process."""

import threading

import keras
import numpy as np
import pytest
from keras import layers

from tpu_magic import TpuMagicError
from tpu_magic.cluster.pickling import pack_function

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def arrived(function):
    return pack_function(function, "model").load()[0]


def assert_same_there(function):
    """The copy runs first: if it were no copy, it would change what the original gives."""
    theirs = arrived(function)()
    np.testing.assert_allclose(theirs, function(), rtol=1e-5, atol=1e-6)


def own_layer():
    class Projection(layers.Layer):
        def __init__(self, gain=1.0, **options):
            super().__init__(**options)
            self.gain, self.matrix = gain, np.random.normal(size=(3, 3)).astype("float32")

        def call(self, inputs):
            return self.gain * keras.ops.matmul(inputs, self.matrix)

    return Projection()


def own_model(inner):
    class Wrapper(keras.Model):
        def __init__(self, inner, **options):
            super().__init__(**options)
            self.inner = inner

        def call(self, inputs):
            return self.inner(inputs)

        def get_config(self):
            return {"inner": keras.saving.serialize_keras_object(self.inner)}

        @classmethod
        def from_config(cls, config):
            return cls(keras.saving.deserialize_keras_object(config["inner"]))

    model = Wrapper(inner)
    model(X)
    return model


def test_a_trained_model_goes_on_with_its_optimizer():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    model.train_on_batch(X, X)

    def function():
        model.train_on_batch(X, X)
        return model(X)

    assert_same_there(function)


@pytest.mark.once
@pytest.mark.parametrize(
    "part_of",
    [
        lambda model: model.layers[0],
        lambda model: model.layers[0].kernel,
        lambda model: model.optimizer,
        lambda model: keras.Sequential(model.layers),
    ],
)
def test_a_part_that_is_captured_beside_its_model_is_refused(part_of):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3)])
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    part = part_of(model)
    with pytest.raises(TpuMagicError, match=r"`model` and `part` share.*inside the function"):
        arrived(lambda: (model, part))


def test_a_model_keeps_its_own_classes_seeds_and_later_changes():
    scale, adapted = 3, layers.Dense(3)
    stack = [own_layer(), layers.Dropout(0.5), layers.Lambda(lambda x: np.float32(scale) * x)]
    model = keras.Sequential([keras.Input((3,)), *stack, adapted])
    model.layers[0].gain = 2.0
    adapted.enable_lora(1)
    adapted.lora_kernel_b.assign(np.ones((1, 3)))
    adapted.bias.trainable = False
    model(X, training=True)

    def function():
        weights = [np.ravel(weight.numpy()) for weight in model.trainable_weights]
        return np.hstack([np.ravel(model(X, training=True)), *weights])

    assert_same_there(function)


def test_a_loss_an_optimizer_and_a_metric_arrive_by_themselves():
    class Scaled(keras.Loss):
        def call(self, y_true, y_pred):
            return 3 * y_pred

    loss, optimizer, mean = Scaled(), keras.optimizers.SGD(0.25), keras.metrics.Mean()
    mean.update_state(4)
    assert_same_there(lambda: [loss(X, X), optimizer.learning_rate.numpy(), mean(2)])


@pytest.mark.once
def test_a_used_callback_leaves_its_last_model_behind():
    stop, model = keras.callbacks.EarlyStopping(patience=7), own_model(layers.Dense(1))
    model.get_config = threading.Lock  # No file could hold it.
    stop.set_model(model)
    there = arrived(lambda: stop)()
    assert (there.patience, there.model, stop.model) == (7, None, model)


@pytest.mark.once
def test_what_cannot_arrive_as_it_is_is_refused_by_name():
    dense = layers.Dense(2)
    left, right = own_model(dense), own_model(dense)
    with pytest.raises(TpuMagicError, match=f"`left` and `right` share `{dense.name}`"):
        arrived(lambda: (left, right))
    features = dense(keras.Input((3,)))
    with pytest.raises(TpuMagicError, match=r"captures `features`.*symbolic tensor"):
        arrived(lambda: features)
    left.get_config = lambda: {"inner": keras.saving.serialize_keras_object(layers.Dense(5))}
    with pytest.raises(TpuMagicError, match=f"cannot rebuild `{left.name}`"):
        arrived(lambda: left)
