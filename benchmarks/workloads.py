"""The scans that speed is measured on: ordinary Talos code that knows nothing of tpu_magic.

`WORKLOADS[name]()` returns (x_train, y_train, x_val, y_val, params, model_function).
"""

import numpy as np
from sklearn.datasets import load_diabetes, load_digits, load_iris
from sklearn.model_selection import train_test_split


def _split(x, labels):
    y = np.eye(labels.max() + 1, dtype="float32")[labels]
    x_train, x_val, y_train, y_val = train_test_split(
        x.astype("float32"), y, test_size=0.3, random_state=0, stratify=labels
    )
    return x_train, y_train, x_val, y_val


def _fit(model, optimizer, loss, x_train, y_train, x_val, y_val, params):
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"])
    history = model.fit(
        x_train,
        y_train,
        validation_data=(x_val, y_val),
        batch_size=params["batch_size"],
        epochs=params["epochs"],
        verbose=0,
    )
    return history, model


def iris():
    """32 trials in 16 distinct programs: compilation is nearly all of the work."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        net = keras.Sequential(
            [
                keras.Input((4,)),
                keras.layers.Dense(32, activation=params["activation"]),
                keras.layers.Dense(3, activation="softmax"),
            ]
        )
        return _fit(net, params["optimizer"], "log_cosh", x_train, y_train, x_val, y_val, params)

    params = {
        "activation": ["relu", "elu"],
        "optimizer": ["Nadam", "Adam"],
        "batch_size": [24, 32, 40, 48],
        "epochs": [10, 20],
    }
    return (*_split(*load_iris(return_X_y=True)), params, model)


def digits():
    """48 trials in 2 distinct programs: the usual learning-rate and dropout sweep."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        net = keras.Sequential(
            [
                keras.Input((64,)),
                keras.layers.Dense(params["units"], activation="relu"),
                keras.layers.Dropout(params["dropout"]),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        optimizer = keras.optimizers.Adam(params["lr"])
        return _fit(
            net, optimizer, "categorical_crossentropy", x_train, y_train, x_val, y_val, params
        )

    params = {
        "units": [32, 64],
        "dropout": [0.1, 0.2, 0.3, 0.4],
        "lr": [3e-4, 1e-3, 2e-3, 3e-3, 1e-2, 3e-2],
        "batch_size": [32],
        "epochs": [20],
    }
    x, labels = load_digits(return_X_y=True)
    return (*_split(x / 16, labels), params, model)


def sweep():
    """128 trials of 50 epochs in one program: a fine grid of dropout and learning rates."""
    *data, _, model = digits()
    params = {
        "units": [64],
        "dropout": [percent / 100 for percent in range(5, 45, 5)],
        "lr": [float(rate) for rate in np.geomspace(1e-4, 3e-2, num=16)],
        "batch_size": [32],
        "epochs": [50],
    }
    return (*data, params, model)


def conv():
    """4 trials of a small CNN with batch normalisation: arithmetic is most of the work."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        net = keras.Sequential(
            [
                keras.Input((16, 16, 1)),
                keras.layers.Conv2D(32, 3, activation="relu"),
                keras.layers.BatchNormalization(momentum=0.9),
                keras.layers.Conv2D(32, 3, activation="relu"),
                keras.layers.Flatten(),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        optimizer = keras.optimizers.Adam(params["lr"])
        return _fit(
            net, optimizer, "categorical_crossentropy", x_train, y_train, x_val, y_val, params
        )

    params = {"lr": [3e-4, 1e-3, 2e-3, 3e-3], "batch_size": [64], "epochs": [8]}
    x, labels = load_digits(return_X_y=True)
    images = (x / 16).reshape(-1, 8, 8, 1).repeat(2, axis=1).repeat(2, axis=2)
    return (*_split(images, labels), params, model)


def diabetes():
    """24 regression trials with a custom layer and loss and early stopping: each must be traced."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        class Gate(keras.layers.Layer):
            def call(self, inputs):
                return inputs * keras.ops.sigmoid(params["sharpness"] * inputs)

        def pseudo_huber(y_true, y_pred):
            return keras.ops.mean(keras.ops.sqrt(1 + (y_true - y_pred) ** 2) - 1, axis=-1)

        inputs = keras.Input((10,))
        penalty = keras.regularizers.L2(params["l2"])
        hidden = Gate()(keras.layers.Dense(params["units"], kernel_regularizer=penalty)(inputs))
        net = keras.Model(inputs, keras.layers.Dense(1)(hidden))
        net.compile(keras.optimizers.RMSprop(3e-3), pseudo_huber, metrics=["mae"])
        history = net.fit(
            x_train,
            y_train,
            validation_data=(x_val, y_val),
            batch_size=16,
            epochs=60,
            callbacks=[keras.callbacks.EarlyStopping(patience=8)],
            verbose=0,
        )
        return history, net

    params = {"units": [16, 64], "l2": [1e-5, 1e-4, 1e-3, 1e-2], "sharpness": [0.7, 1.7, 3.0]}
    x, y = load_diabetes(return_X_y=True)
    x, y = (x / x.std(axis=0)).astype("float32"), ((y - y.mean()) / y.std()).astype("float32")
    x_train, x_val, y_train, y_val = train_test_split(x, y[:, None], test_size=0.3, random_state=0)
    return x_train, y_train, x_val, y_val, params, model


WORKLOADS = {"iris": iris, "digits": digits, "sweep": sweep, "conv": conv, "diabetes": diabetes}
