"""The scans that speed is measured on: ordinary Talos code that knows nothing of tpu_magic.

`WORKLOADS[name]()` returns (x_train, y_train, x_val, y_val, params, model_function). `params` is a
grid, or a list of grids of one point each.
"""

import itertools
import random

import numpy as np
from sklearn.datasets import (
    load_breast_cancer,
    load_diabetes,
    load_digits,
    load_iris,
    make_classification,
)
from sklearn.model_selection import train_test_split


def _split(x, labels):
    y = np.eye(labels.max() + 1, dtype="float32")[labels]
    x_train, x_val, y_train, y_val = train_test_split(
        x.astype("float32"), y, test_size=0.3, random_state=0, stratify=labels
    )
    return x_train, y_train, x_val, y_val


def _drawn(grid, count):
    draw, points = random.Random(0), []
    while len(points) < count:
        point = {name: [draw.choice(values)] for name, values in grid.items()}
        points += [] if point in points else [point]
    return points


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


def typical():
    """40 trials drawn from a large grid, as most people write one: few share a program."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        net = keras.Sequential([keras.Input((30,))])
        for width in [params["first_neuron"]] + [params["hidden_neuron"]] * params["hidden_layers"]:
            net.add(
                keras.layers.Dense(
                    width, params["activation"], kernel_initializer=params["initializer"]
                )
            )
            net.add(keras.layers.Dropout(params["dropout"]))
        net.add(keras.layers.Dense(2, activation="softmax"))
        optimizer = getattr(keras.optimizers, params["optimizer"])(params["lr"])
        return _fit(
            net, optimizer, "categorical_crossentropy", x_train, y_train, x_val, y_val, params
        )

    grid = {
        "first_neuron": [8, 16, 32, 64],
        "hidden_neuron": [16, 32],
        "hidden_layers": [0, 1, 2],
        "activation": ["relu", "elu", "tanh"],
        "initializer": ["glorot_uniform", "he_normal"],
        "dropout": [0.0, 0.2, 0.4],
        "optimizer": ["Adam", "Nadam", "RMSprop"],
        "lr": [3e-4, 1e-3, 3e-3],
        "batch_size": [16, 32, 64],
        "epochs": [50],
    }
    x, labels = load_breast_cancer(return_X_y=True)
    return (*_split((x - x.mean(axis=0)) / x.std(axis=0), labels), _drawn(grid, 40), model)


def tabular():
    """36 trials in 12 programs, on 3,000 rows in small batches: the steps are most of the work."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        net = keras.Sequential(
            [
                keras.Input((20,)),
                keras.layers.Dense(params["width"], activation="relu"),
                keras.layers.Dropout(params["dropout"]),
                keras.layers.Dense(params["width"] // 2, activation="relu"),
                keras.layers.Dense(3, activation="softmax"),
            ]
        )
        return _fit(
            net,
            params["optimizer"],
            "categorical_crossentropy",
            x_train,
            y_train,
            x_val,
            y_val,
            params,
        )

    params = {
        "width": [24, 48, 96],
        "batch_size": [20, 50],
        "optimizer": ["adam", "rmsprop"],
        "dropout": [0, 0.2, 0.4],
        "epochs": [40],
    }
    return (
        *_split(*make_classification(3000, n_informative=10, n_classes=3, random_state=0)),
        params,
        model,
    )


def recurrent():
    """16 trials of an LSTM or a GRU, on digits read as 16 steps of 4 pixels."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        net = keras.Sequential(
            [
                keras.Input((16, 4)),
                getattr(keras.layers, params["cell"])(params["units"]),
                keras.layers.Dropout(params["dropout"]),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        optimizer = keras.optimizers.Adam(params["lr"])
        return _fit(
            net, optimizer, "categorical_crossentropy", x_train, y_train, x_val, y_val, params
        )

    grid = {
        "cell": ["LSTM", "GRU"],
        "units": [16, 32, 48],
        "batch_size": [16, 32],
        "dropout": [0.1, 0.3],
        "lr": [3e-3, 1e-2],
        "epochs": [20],
    }
    x, labels = load_digits(return_X_y=True)
    return (*_split(x.reshape(-1, 16, 4) / 16, labels), _drawn(grid, 16), model)


def filters():
    """12 trials of a small CNN, each with its own program."""

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        net = keras.Sequential(
            [
                keras.Input((8, 8, 1)),
                keras.layers.Conv2D(
                    params["filters"], params["kernel"], activation="relu", padding="same"
                ),
                keras.layers.MaxPooling2D(),
                keras.layers.Conv2D(2 * params["filters"], 3, activation="relu", padding="same"),
                keras.layers.Flatten(),
                keras.layers.Dropout(0.25),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        return _fit(net, "adam", "categorical_crossentropy", x_train, y_train, x_val, y_val, params)

    params = {"filters": [8, 16, 24], "kernel": [3, 5], "batch_size": [32, 64], "epochs": [15]}
    x, labels = load_digits(return_X_y=True)
    return (*_split(x.reshape(-1, 8, 8, 1) / 16, labels), params, model)


def pipeline():
    """The digits scan, with the tf.data pipeline that TPU tutorials teach. Needs TensorFlow."""
    import tensorflow as tf

    def model(x_train, y_train, x_val, y_val, params):
        import keras

        size = params["batch_size"]
        train = (
            tf.data.Dataset.from_tensor_slices((x_train, y_train)).cache().shuffle(2048).repeat()
        )
        train = train.batch(size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
        validation = tf.data.Dataset.from_tensor_slices((x_val, y_val)).batch(size)
        net = keras.Sequential(
            [
                keras.Input((64,)),
                keras.layers.Dense(params["units"], activation="relu"),
                keras.layers.Dropout(params["dropout"]),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        net.compile(
            keras.optimizers.Adam(params["lr"]), "categorical_crossentropy", metrics=["accuracy"]
        )
        steps = len(x_train) // size
        history = net.fit(
            train,
            validation_data=validation,
            epochs=params["epochs"],
            steps_per_epoch=steps,
            verbose=0,
        )
        return history, net

    *data, params, _ = digits()
    return (*data, params, model)


def folder():
    """8 heads on a frozen ResNet-18, on augmented image files. Needs KerasHub."""
    import tempfile
    from pathlib import Path

    import keras
    import keras_hub

    root = Path(tempfile.mkdtemp())
    x, labels = load_digits(return_X_y=True)
    for number, (row, label) in enumerate(zip(x[:320], labels, strict=False)):
        (root / str(label)).mkdir(exist_ok=True)
        image = (row * 15).reshape(8, 8, 1).repeat(4, axis=0).repeat(4, axis=1).repeat(3, axis=2)
        keras.utils.save_img(root / str(label) / f"{number}.png", image, scale=False)
    train, validation = keras.utils.image_dataset_from_directory(
        root, image_size=(32, 32), validation_split=0.3, subset="both", seed=0, verbose=False
    )
    shift = keras.layers.RandomTranslation(0.05, 0.05)
    train = train.map(lambda images, labels: (shift(images), labels)).prefetch(2)
    base = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    base.trainable = False

    def model(train, _, validation, __, params):
        net = keras.Sequential(
            [
                keras.Input((32, 32, 3)),
                keras.layers.Rescaling(1 / 57, offset=-2),
                base,
                keras.layers.GlobalAveragePooling2D(),
                keras.layers.Dropout(params["dropout"]),
                keras.layers.Dense(10, activation="softmax"),
            ]
        )
        net.compile(
            keras.optimizers.Adam(params["lr"]),
            "sparse_categorical_crossentropy",
            metrics=["accuracy"],
        )
        return net.fit(train, validation_data=validation, epochs=6, verbose=0), net

    return (
        train,
        None,
        validation,
        None,
        {"dropout": [0.1, 0.3], "lr": [1e-3, 3e-3, 1e-2, 3e-2]},
        model,
    )


# Shaped like public Talos scans, which tune widths, batch sizes and optimizers.
COMMON = (iris, typical, tabular, recurrent, filters)
WORKLOADS = {
    each.__name__: each for each in (*COMMON, digits, sweep, conv, diabetes, pipeline, folder)
}


def points_of(params):
    """Each combination of a grid, or of a list of grids."""
    return [
        dict(zip(grid, values, strict=True))
        for grid in ([params] if isinstance(params, dict) else params)
        for values in itertools.product(*grid.values())
    ]
