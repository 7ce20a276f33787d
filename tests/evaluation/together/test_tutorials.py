"""Tutorial-style functions train together, with the same numbers, or are told why not."""

import keras
import numpy as np
import pytest
from keras import callbacks, layers
from sklearn.preprocessing import LabelEncoder, StandardScaler
from sklearn.utils import class_weight, resample, shuffle
from support.scans import noticing, quick_scan

pytestmark = [pytest.mark.jax, pytest.mark.once, pytest.mark.usefixtures("runtime")]

X = np.random.default_rng(0).normal(size=(48, 3)).astype("float32")
Y = (X.sum(1) > 0.3).astype("int32")
STOPPER = callbacks.EarlyStopping(patience=1, restore_best_weights=True)
ENCODER = LabelEncoder().fit([0, 1])
SCALER = StandardScaler().fit(X)


def train(x, y, x_val, y_val, params, first=(), **options):
    hidden = [layers.Dense(4, "relu"), layers.Dropout(0.1), layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((3,)), *first, *hidden])
    model.compile(keras.optimizers.Adam(params["rate"]), "sparse_categorical_crossentropy")
    options = {"validation_data": (x_val, y_val), "epochs": 4, "batch_size": 12} | options
    return model.fit(x, y, **options), model


def with_callbacks(make):
    return lambda *call: train(*call, callbacks=make())


def global_encoder(x, y, x_val, y_val, params):
    return train(x, ENCODER.transform(y), x_val, ENCODER.transform(y_val), params)


def global_scaler(x, y, x_val, y_val, params):
    return train(SCALER.transform(x), y, SCALER.transform(x_val), y_val, params)


def own_scaler(x, y, x_val, y_val, params):
    scaler = StandardScaler().fit(x)
    return train(scaler.transform(x), y, scaler.transform(x_val), y_val, params)


def class_weights(x, y, x_val, y_val, params):
    weights = class_weight.compute_class_weight("balanced", classes=np.arange(2), y=y)
    return train(x, y, x_val, y_val, params, class_weight=dict(enumerate(weights)))


def normalization(x, y, x_val, y_val, params):
    layer = layers.Normalization()
    layer.adapt(x)
    return train(x, y, x_val, y_val, params, first=[layer])


def scored_afterwards(x, y, x_val, y_val, params):
    _, model = train(x, y, x_val, y_val, params, validation_data=None)
    return {"val_loss": [model.evaluate(x_val, y_val)]}, model


TOGETHER = {
    "the default verbose": train,
    "verbose=2": lambda *call: train(*call, verbose=2),
    "a global EarlyStopping": with_callbacks(lambda: [STOPPER]),
    "ReduceLROnPlateau": with_callbacks(lambda: [callbacks.ReduceLROnPlateau(patience=0)]),
    "a schedule": with_callbacks(lambda: [callbacks.LearningRateScheduler(lambda _, r: r / 2)]),
    "TerminateOnNaN": with_callbacks(lambda: [callbacks.TerminateOnNaN()]),
    "a global encoder": global_encoder,
    "a global scaler": global_scaler,
    "a scaler for each fold": own_scaler,
    "class weights for each fold": class_weights,
    "a Normalization layer": normalization,
    "rows shuffled": lambda x, y, *rest: train(*shuffle(x, y), *rest),
    "rows drawn": lambda x, y, *rest: train(*resample(x, y), *rest),
    "evaluate afterwards": scored_afterwards,
}
APART = {
    "outside `trial().folder`": with_callbacks(lambda: [callbacks.ModelCheckpoint("best.keras")]),
    "acts on each batch": with_callbacks(
        lambda: [callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: str(logs))]
    ),
}
OPTIONS = {"params": {"rate": [0.01, 0.02]}, "x": X, "y": Y, "seed": 0, "save_weights": False}


@pytest.mark.parametrize("style", TOGETHER)
def test_it_trains_together(style):
    together, said = noticing(TOGETHER[style], cv=2, **OPTIONS)
    alone = quick_scan(TOGETHER[style], cv=2, together=1, name="alone", **OPTIONS)
    assert (together.details["together"], "one at a time" in said) == (4, False)
    assert together.folds["round_epochs"].equals(alone.folds["round_epochs"])
    np.testing.assert_allclose(together.folds["val_loss"], alone.folds["val_loss"], rtol=1e-4)


@pytest.mark.parametrize("reason", APART)
def test_or_the_summary_names_the_reason(reason):
    scan = quick_scan(APART[reason], val_split=0.5, **OPTIONS)
    (line,) = (line for line in repr(scan).splitlines() if "one at a time" in line)
    assert reason in line


def test_only_an_explicit_verbose_prints_and_it_names_its_trial(capsys):
    quick_scan(scored_afterwards, cv=2, **OPTIONS)
    assert "Epoch" not in (printed := capsys.readouterr().out)
    assert "step" not in printed
    quick_scan(TOGETHER["verbose=2"], cv=2, name="loud", **OPTIONS)
    lines = capsys.readouterr().out.splitlines()
    headings = [lines[place - 1] for place, line in enumerate(lines) if line == "Epoch 1/4"]
    assert headings == [f"Trial {trial}, fold {fold}:" for trial in (0, 1) for fold in (0, 1)]
