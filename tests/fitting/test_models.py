"""Models of many kinds train on several devices as they do in plain Keras."""

import keras
import numpy as np
import pytest
from keras import layers
from support.fitting import assert_close, classifier, on, outcome, rows_of, seeded

X, Y, WEIGHTS = rows_of(48)
WORDS = np.random.default_rng(0).integers(0, 9, (48, 5))


def compiled(model, loss="sparse_categorical_crossentropy", **options):
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss, **options)
    return seeded(model)


def recurrent():
    words = [keras.Input((5,), dtype="int32"), layers.Embedding(9, 3, mask_zero=True)]
    cell = layers.LSTM(2, recurrent_initializer="zeros")
    return compiled(keras.Sequential([*words, cell, layers.Dense(3, "softmax")])), WORDS, Y


def images():
    stack = [keras.Input((2, 2, 1)), layers.Conv2D(2, 2, padding="same"), layers.MaxPooling2D()]
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(3, "softmax")])
    return compiled(model), X.reshape(-1, 2, 2, 1), Y


def adapted():
    normalisation = layers.Normalization()
    normalisation.adapt(X * 3)
    model = keras.Sequential([keras.Input((4,)), normalisation, layers.Dense(3, "softmax")])
    return compiled(model, jit_compile=True), X, Y


class Reconstruction(layers.Layer):
    def call(self, original, copy):
        self.add_loss(keras.ops.mean((original - copy) ** 2))
        return copy


def without_targets():
    inputs = keras.Input((4,))
    return (
        compiled(keras.Model(inputs, Reconstruction()(inputs, layers.Dense(4)(inputs))), None),
        X,
        None,
    )


def two_heads():
    inputs = keras.Input((4,))
    heads = {"kind": layers.Dense(3, "softmax")(inputs), "size": layers.Dense(1)(inputs)}
    model = compiled(
        keras.Model(inputs, heads),
        {"kind": "sparse_categorical_crossentropy", "size": "mse"},
        loss_weights={"kind": 1.0, "size": 0.3},
        metrics={"kind": ["accuracy"], "size": ["mae"]},
    )
    return model, X, {"kind": Y, "size": WEIGHTS}


def binary():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid")])
    return compiled(model, "binary_crossentropy", metrics=["acc", "precision"]), X, Y == 1


@pytest.mark.parametrize("make", [recurrent, images, adapted, without_targets, two_heads, binary])
def test_model(make, several):
    def train():
        model, x, y = make()
        history = model.fit(x, y, 24, 2, 0, validation_split=0.5, shuffle=False)
        return outcome(model, history), model.predict(x[:5], verbose=0)

    expected = train()
    with on(several) as context:
        assert_close(train(), expected)
    assert context.ordinary_reason is None


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(policy, several):
    def train():
        model = classifier(optimizer=keras.optimizers.SGD(0.5))
        return model.fit(X, Y, 24, 3, 0, shuffle=False).history["loss"], model.get_weights()

    keras.config.set_dtype_policy(policy)
    try:
        expected = train()
        with on(several):
            assert_close(train(), expected, rtol=0.02, atol=0.02)
    finally:
        keras.config.set_dtype_policy("float32")


def test_training_goes_on_from_a_backup_and_from_a_saved_model(several):
    def fail_once(epoch, logs):
        if epoch == 1:
            raise ZeroDivisionError

    def fit(model, epochs, *callbacks):
        model.fit(X, Y, 24, epochs, 0, list(callbacks), shuffle=False)
        return model

    def new():
        return classifier(optimizer=keras.optimizers.SGD(0.1, momentum=0.5))

    expected = fit(new(), 4).get_weights()
    with on(several):
        failing = keras.callbacks.LambdaCallback(on_epoch_begin=fail_once)
        with pytest.raises(ZeroDivisionError):
            fit(new(), 3, keras.callbacks.BackupAndRestore("backup"), failing)
        fit(new(), 3, keras.callbacks.BackupAndRestore("backup")).save("model.keras")
        assert_close(fit(keras.saving.load_model("model.keras"), 1).get_weights(), expected)
