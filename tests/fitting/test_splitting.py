"""Which models' batches TensorFlow's devices split."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from tpu_magic.fitting.engine import build

pytestmark = pytest.mark.tensorflow


def splits(*steps, loss="mse", metrics=None):
    from tpu_magic.fitting.on_tensorflow.replicas import Splitting

    inputs = outputs = keras.Input((3, 2))
    for step in steps:
        outputs = step(outputs)
    model = keras.Model(inputs, outputs)
    model.compile("sgd", loss, metrics=metrics)
    build(model, (np.ones((6, 3, 2), "float32"), np.ones((6, *outputs.shape[1:]), "float32")))
    return Splitting(model, 3).splits(6)


def test_keras_s_ordinary_parts_are_split():
    assert splits(
        layers.Conv1D(2, 1, activation="gelu", kernel_regularizer=lambda kernel: ops.sum(kernel)),
        lambda x: x + 0.5 * layers.MultiHeadAttention(1, 2)(x, x),
        layers.BatchNormalization(),
        layers.Bidirectional(layers.LSTM(2)),
        keras.Sequential([layers.Dropout(0.1), layers.Dense(1, "sigmoid")]),
        loss=keras.losses.Huber(),
        metrics=["accuracy", keras.metrics.AUC()],
    )


MIXING = {
    "a loss of Keras's": lambda: splits(layers.Dense(2), loss="dice"),
    "a user's loss": lambda: splits(layers.Dense(2), loss=lambda y, z: ops.max(z)),
    "a user's metric": lambda: splits(layers.Dense(2), metrics=[lambda y, z: ops.max(z)]),
    "a loss along rows": lambda: splits(layers.Dense(2), loss=keras.losses.CosineSimilarity(0)),
    "a user's activation": lambda: splits(layers.Dense(2, lambda x: x / ops.max(x))),
    "an inner layer along rows": lambda: splits(keras.Sequential([layers.Softmax(axis=0)])),
    "an operation": lambda: splits(lambda x: x - ops.mean(x, axis=0)),
    "attention among rows": lambda: splits(layers.Flatten(), lambda x: layers.Attention()([x, x])),
    "masked statistics": lambda: splits(layers.Masking(), layers.BatchNormalization()),
}


@pytest.mark.parametrize("part", MIXING)
def test_what_may_mix_rows_runs_whole(part):
    assert not MIXING[part]()
