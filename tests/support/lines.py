"""Models whose metrics are known in advance, for tests of following."""

import numpy as np

# 45 rows, so that the last batch is short. Their mean is 22.
X = np.arange(45, dtype="float32").reshape(-1, 1)
Y = np.zeros((45, 1), "float32")


def line(slope, compiled=True):
    """Predicts `slope * x`, so its loss on X and Y is `22 * slope`."""
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.full((1, 1), slope)])
    if compiled:
        model.compile("sgd", "mae", metrics=["mse"])
    return model
