"""KerasHub's tasks, on arrays of text and images, give plain Keras's numbers from a table."""

import os

import keras
import keras_hub
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.model_selection import KFold
from support.fitting import assert_close, on, seeded
from support.scans import quick_scan

from tpu_magic import storage
from tpu_magic.common.process import process_state
from tpu_magic.evaluation.progress import saving
from tpu_magic.fitting import device_memory, preprocessing
from tpu_magic.fitting.engine import all_variables
from tpu_magic.fitting.model_key import model_key

pytestmark = [
    pytest.mark.usefixtures("runtime"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),  # Hundreds, from AutoGraph.
]

WORDS = ["good", "bad", "film", "very", "plot"]
_random = np.random.default_rng(0)
TEXTS = np.array([" ".join(_random.choice(WORDS, 1 + row % 5)) for row in range(24)], object)
IMAGES = _random.integers(0, 256, (24, 6, 6, 3), "uint8")
LABELS = _random.integers(0, 2, 24)


@pytest.fixture(autouse=True)
def prepared(monkeypatch):
    """The number of rows of each table that was prepared."""
    counts, collected = [], preprocessing._collected
    monkeypatch.setattr(
        preprocessing, "_collected", lambda *given: counts.append(given[1]) or collected(*given)
    )
    process_state().pop("prepared rows", None)
    device_memory.drop_tables()
    return counts


def compiled(task, rate):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    task.compile(keras.optimizers.SGD(rate), loss, metrics=[])
    return seeded(task)


def reader(rate=0.1, words=WORDS):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = keras_hub.models.BertTokenizer([*special, *words], split=True)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=8)
    backbone = keras_hub.models.BertBackbone(10, 1, 1, 4, 4, dropout=0.0, max_sequence_length=8)
    task = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=preprocessor, dropout=0.0)
    return compiled(task, rate)


def converter(scale=1 / 255):
    resizing = keras_hub.layers.ViTImageConverter(image_size=(4, 4), scale=scale)
    return keras_hub.models.ViTImageClassifierPreprocessor(resizing)


def backbone():
    return keras_hub.models.ViTBackbone((4, 4, 3), 2, 0, 1, 4, 4)  # Attention compiles slowly.


def viewer(rate=0.1, preprocessor=None):
    task = keras_hub.models.ViTImageClassifier(
        backbone(), 2, preprocessor or converter(), pooling="gap"
    )
    return compiled(task, rate)


def fit(model, x, y, x_val, y_val, epochs=2, **options):
    options = {"batch_size": 4, "verbose": 0} | options
    return model.fit(x, y, validation_data=(x_val, y_val), epochs=epochs, **options)


def trained(model, x, **options):
    history = fit(model, x[:16], LABELS[:16], x[16:], LABELS[16:], **options).history
    return history, model.evaluate(x, LABELS, 4, verbose=0), model.predict(x, 4, verbose=0)


def test_strings_give_keras_s_numbers_and_later_models_need_no_preparing(runtime, prepared):
    expected = trained(reader(), TEXTS)
    for replicas in (1, runtime.replicas):
        with on(replicas) as context:
            assert_close(trained(reader(), pd.Series(TEXTS)), expected)
        assert context.ordinary_reason is None
    assert prepared == [16, 8, 24, 24]


def test_another_vocabulary_is_another_preparation():
    expected = reader(words=WORDS[::-1]).predict(TEXTS, verbose=0)
    with on(1):
        first = reader().predict(TEXTS, verbose=0)
        assert_close(reader(words=WORDS[::-1]).predict(TEXTS, verbose=0), expected)
    assert not np.allclose(first, expected)


def test_a_callback_that_changes_the_preprocessor_is_seen_by_validation():
    def results():
        model = viewer()

        def brighten(epoch, logs):
            model.preprocessor.image_converter.scale *= 2

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=brighten)]
        return trained(
            model, IMAGES, batch_size=7, callbacks=callbacks, class_weight={0: 2.0, 1: 1.0}
        )

    expected = results()
    with on(1):
        assert_close(results(), expected)


def random_function():
    return lambda images: tf.random.uniform((tf.shape(images)[0], 4, 4, 3))


def random_layer():
    return keras.layers.RandomCrop(4, 4)


@pytest.mark.parametrize("preprocessor", [random_function, random_layer])
def test_a_random_preprocessor_draws_anew_in_each_epoch(preprocessor, prepared):
    with on(1):
        history = fit(viewer(0.0, preprocessor()), IMAGES, LABELS, IMAGES, LABELS).history
    assert len({*history["loss"], *history["val_loss"]}) == 4
    assert prepared == []


def test_rows_that_would_be_too_large_are_streamed(monkeypatch):
    expected = trained(viewer(), IMAGES)
    monkeypatch.setattr(preprocessing, "MOST_BYTES", 100)
    with on(1):
        assert_close(trained(viewer(), IMAGES), expected)
    assert set(process_state()["prepared rows"].values()) == {None}


def test_a_layer_of_keras_s_that_mixes_rows_is_prepared_for_each_batch_size():
    sounds = _random.normal(size=(8, 64)) * np.array([[100.0]] * 4 + [[1e-4]] * 4)
    sounds, inputs = sounds.astype("float32"), keras.Input((4, 3))
    model = keras_hub.models.Task(inputs=inputs, outputs=keras.ops.mean(inputs, 1), compile=False)
    model.preprocessor = keras.layers.MelSpectrogram(32, 32, num_mel_bins=4)
    model.compile("sgd", "mae")

    def losses():
        return [model.evaluate(sounds, np.zeros((8, 3)), batch_size=n, verbose=0) for n in (8, 2)]

    expected = losses()
    assert abs(expected[0] - expected[1]) > 1
    with on(1):
        assert_close(losses(), expected)


def centred(images):
    """It mixes the rows of a batch."""
    images = tf.image.resize(images, (4, 4)) / 255
    return images - tf.reduce_mean(images, 0)


MAKERS = {"text": reader, "images": viewer, "mixing": lambda rate: viewer(rate, centred)}


def tune(x_train, y_train, x_val, y_val, params):
    model = MAKERS[params["kind"]](params["rate"])
    return fit(model, x_train, y_train, x_val, y_val), model


@pytest.mark.parametrize("kind", MAKERS)
def test_folds_train_together_on_rows_that_were_prepared_once(kind, prepared):
    x, rates = TEXTS if kind == "text" else IMAGES, [0.1, 0.3]
    folds = list(KFold(2, shuffle=True, random_state=0).split(x))
    point = {"kind": kind, "rate": rates[1]}
    histories = [tune(x[a], LABELS[a], x[b], LABELS[b], point)[0].history for a, b in folds]
    result = quick_scan(tune, {"kind": [kind], "rate": rates}, x, LABELS, cv=folds, seed=0)
    row = result.data.set_index("rate").loc[rates[1]]
    for name in ("loss", "val_loss"):
        assert_close(row[name], np.mean([history[name][-1] for history in histories]))
    assert prepared == [12, 12]
    if keras.config.backend() == "jax":
        assert result.details["together"] >= (2 if kind == "mixing" else 4)


class Killed(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if os.environ.get("_KILL_AT") == str(epoch):
            raise KeyboardInterrupt
        print(f"epoch:{epoch}")


def killable(x_train, y_train, x_val, y_val, params):
    model = viewer(params["rate"])
    return fit(model, x_train, y_train, x_val, y_val, 4, callbacks=[Killed()]), model


def test_a_trial_goes_on_from_its_saved_epoch_and_keeps_its_best(monkeypatch, capsys):
    data = IMAGES[:16], LABELS[:16], IMAGES[16:], LABELS[16:]
    losses = killable(*data, {"rate": 1.0})[0].history["val_loss"]
    assert np.argmin(losses) < 3

    def scan():
        options = {"x_val": data[2], "y_val": data[3], "keep": "best", "seed": 0}
        return quick_scan(killable, {"rate": [1.0]}, *data[:2], **options)

    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(saving, "LARGEST_SHARE_OF_TIME", np.inf)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setenv("_KILL_AT", "2")
        scan()
    capsys.readouterr()
    result = scan()
    assert [w for w in capsys.readouterr().out.split() if "epoch:" in w] == ["epoch:2", "epoch:3"]
    (trial,) = storage.read_run(result.path).trials.values()
    assert_close(trial.history["val_loss"], losses)
    scores = result.best_model().evaluate(*data[2:], verbose=0, return_dict=True)
    assert_close(scores["loss"], min(losses))


def longer(x_train, y_train, x_val, y_val, params):
    model = viewer(params["rate"])
    return fit(model, x_train, y_train, x_val, y_val, 6), model


def test_a_pruned_trial_has_the_start_of_keras_s_curve():
    data = IMAGES[:16], LABELS[:16], IMAGES[:16], LABELS[:16]
    rates = [0.1, 0.11, 0.12, 0.13, 0.14, 1e-4]
    losses = longer(*data, {"rate": rates[-1]})[0].history["val_loss"]
    options = {"x_val": data[2], "y_val": data[3], "prune": "median", "seed": 0}
    result = quick_scan(longer, {"rate": rates}, *data[:2], **options)
    last = list(storage.read_run(result.path).trials.values())[-1]
    assert (last.status, last.epochs < 6) == ("pruned", True)
    assert_close(last.history["val_loss"], losses[: last.epochs])


def test_equal_models_are_known_without_a_trace_and_others_are_told_apart(monkeypatch):
    def key(rank=2, frozen=False):
        model = reader()
        model.backbone.enable_lora(rank)
        model.output_dense.trainable = not frozen
        return model_key(model, all_variables(model))

    assert None is not key() == key()
    assert len({key(), key(rank=3), key(frozen=True)}) == 3
    monkeypatch.setattr(keras_hub, "__version__", "0.99.0")
    assert key() is None


@pytest.mark.jax
def test_augmentation_before_a_backbone_is_compiled():
    def results():
        head = [keras.layers.Flatten(), keras.layers.Dense(2)]
        turned = keras.layers.RandomRotation(0.1, seed=1)
        model = compiled(keras.Sequential([keras.Input((4, 4, 3)), turned, backbone(), *head]), 0.1)
        images = IMAGES[:, :4, :4] / 255
        return model.fit(images, LABELS, 12, verbose=0, shuffle=False).history

    expected = results()
    with on(1) as context:
        assert_close(results(), expected)
    assert context.ordinary_reason is None
