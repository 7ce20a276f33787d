"""The winner of a scan of KerasHub's models is the model that trained."""

import keras
import keras_hub
import numpy as np
import pytest
from support.scans import quick_scan

import tpu_magic
from tpu_magic.common.notices import recording

pytestmark = pytest.mark.usefixtures("runtime")
IMAGES = np.random.default_rng(0).uniform(0, 255, (16, 8, 8, 3)).astype("float32")
LABELS = np.arange(16) % 2
ROWS = np.arange(16)
HALVES = [(ROWS[:8], ROWS[8:]), (ROWS[8:], ROWS[:8])]


def test_the_models_of_folds_keep_their_preprocessor_and_their_frozen_backbone():
    def function(x_train, y_train, x_val, y_val, params):
        converter = keras_hub.layers.ResNetImageConverter(scale=1 / 255)
        preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
        backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
        backbone.trainable = False
        model = keras_hub.models.ResNetImageClassifier(backbone, 2, preprocessor=preprocessor)
        return model.fit(x_train, y_train, 8, validation_data=(x_val, y_val), verbose=0), model

    result = quick_scan(function, {"a": [1]}, IMAGES, LABELS, cv=HALVES, together=1)
    files = sorted(result.path.glob("models/*.keras"))
    logits = [
        np.asarray(keras.saving.load_model(file, compile=False)(IMAGES / 255)) for file in files
    ]
    mean = np.mean(logits, axis=0)
    with recording() as notices:
        best = tpu_magic.load(result.path).best_model()
    assert not notices
    assert len(best.trainable_weights) == 4
    np.testing.assert_allclose(best.predict(IMAGES, verbose=0), mean, atol=1e-5)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(LABELS, mean)
    assert best.evaluate(IMAGES, LABELS, verbose=0)[0] == pytest.approx(float(loss), 1e-4)
    np.testing.assert_allclose(result.out_of_fold(), np.r_[logits[1][:8], logits[0][8:]], atol=1e-5)


def test_a_text_classifier_keeps_its_vocabulary_and_its_adapters():
    texts, trained = np.array(["good good", "bad", "good bad good", "bad bad"] * 4), []

    def function(x_train, y_train, x_val, y_val, params):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
        tokenizer = keras_hub.models.BertTokenizer(words)
        preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, 6)
        backbone = keras_hub.models.BertBackbone(len(words), 1, 2, 8, 8, max_sequence_length=6)
        backbone.enable_lora(2)
        model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=preprocessor)
        model.compile(keras.optimizers.Adam(0.1))
        trained.append(model)
        return model.fit(x_train, y_train, 4, verbose=0), model

    result = quick_scan(function, {"a": [1]}, texts, LABELS, val_split=0.5, metric="loss")
    model, best = trained[-1], tpu_magic.load(result.path).best_model()
    for got, wanted in zip(best.trainable_weights, model.trainable_weights, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())
    for got, wanted in zip(best.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())
    expected = model.predict(texts, verbose=0)
    np.testing.assert_allclose(best.predict(texts, verbose=0), expected, atol=1e-6)

    best.backbone.save_lora_weights("adapters.lora.h5")
    for weight in model.backbone.trainable_weights:
        if weight.name.startswith("lora_"):
            weight.assign(0 * weight)
    model.backbone.load_lora_weights("adapters.lora.h5")
    np.testing.assert_allclose(model.predict(texts, verbose=0), expected, atol=1e-6)
    plain = keras.saving.load_model(result.path / "models/0.keras", compile=False)
    np.testing.assert_allclose(plain.predict(texts, verbose=0), expected, atol=1e-5)
