"""What notebooks do with plain Keras also works in the scope, with the same numbers."""

import keras
import numpy as np
import pytest
from keras import layers
from support.fitting import BACKEND, assert_close, classifier, on, outcome, rows_of, seeded

from tpu_magic.common.notices import recording
from tpu_magic.common.process import process_state

X, Y, WEIGHTS = rows_of(48)


def copies(variable):
    value = variable.value
    return len(value.devices() if BACKEND == "jax" else value.values)


def test_a_loop_over_single_batches_of_any_size(several):
    def results():
        model = classifier(layers.BatchNormalization(momentum=0.5))
        logs = [
            model.train_on_batch(X[:24], Y[:24], class_weight={0: 2.0}, return_dict=True),
            model.train_on_batch(X[:7], Y[:7], WEIGHTS[:7]),
            model.test_on_batch(X[:7], Y[:7]),
        ]
        return logs, model.predict_on_batch(X[:7]), model.get_weights()

    expected = results()
    with on(several):
        assert_close(results(), expected)


def test_a_short_batch_uses_the_first_lines_of_a_layer_s_state(several, fast):
    x = np.arange(1, 7, dtype="float32").reshape(6, 1, 1)
    with on(several, fast):
        ones = {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
        adder = layers.SimpleRNN(1, None, stateful=True, **ones)  # A running sum for each line.
        model = keras.Sequential([keras.Input(batch_shape=(4, 1, 1)), layers.Masking(), adder])
        model.compile(keras.optimizers.SGD(0.0), "mae")
        history = model.fit(x, np.zeros(6), 4, verbose=0, shuffle=False)
        predicted = model.predict(x, 4, verbose=0)
    assert history.history["loss"] == pytest.approx([np.mean([1, 2, 3, 4, 1 + 5, 2 + 6])])
    assert predicted.ravel().tolist() == [7, 10, 6, 8, 12, 16]


def test_a_layer_from_an_earlier_cell_is_moved_to_the_devices(several):
    def earlier_cell():
        scaler, shared = layers.Normalization(), layers.Dense(4)
        scaler.adapt(X * 3)
        encoder = seeded(keras.Sequential([keras.Input((4,)), scaler, shared]))
        encoder.predict(X, verbose=0)
        shared.trainable = False
        return encoder

    def train(encoder):
        encoder.layers[1].trainable = True
        model = keras.Sequential([keras.Input((4,)), *encoder.layers])
        model.compile("adam", "mse")
        return outcome(model, model.fit(X, X, 24, 2, 0, shuffle=False))

    plain, moved = earlier_cell(), earlier_cell()
    expected = train(plain)
    with on(several):
        assert_close(train(moved), expected)
    assert {copies(variable) for variable in moved.variables} == {several}
    assert_close(moved.predict(X, verbose=0), plain.predict(X, verbose=0))


def test_a_model_that_was_trained_in_an_earlier_cell_goes_on(several):
    def train(model):
        return outcome(model, model.fit(X, Y, 24, 1, 0, shuffle=False))

    def earlier_cell():
        model = classifier(optimizer=keras.optimizers.AdamW(0.1, weight_decay=0.5))
        model.optimizer.exclude_from_weight_decay(var_list=model.layers[0].weights)
        return model

    plain, moved = earlier_cell(), earlier_cell()
    train(plain), train(moved)
    expected = train(plain)
    with on(several):
        assert_close(train(moved), expected)
    assert {copies(variable) for variable in moved.optimizer.variables} == {several}


class Autoencoder(keras.Model):
    """It has no `call`, an optimizer of its own, and takes `x` alone, as GANs and VAEs do."""

    def __init__(self):
        super().__init__()
        self.inner = seeded(keras.Sequential([keras.Input((4,)), layers.Dense(4)]))
        self.own_optimizer = keras.optimizers.Adam(0.1)

    def train_step(self, rows):
        import tensorflow as tf

        assert rows.shape[1:] == (4,)
        with tf.GradientTape() as tape:
            error = tf.reduce_mean((self.inner(rows) - rows) ** 2)
        weights = self.inner.trainable_weights
        self.own_optimizer.apply(tape.gradient(error, weights), weights)
        return {"error": error}


@pytest.mark.tensorflow
def test_a_model_with_only_a_train_step(replicas, fast):
    def train():
        model = Autoencoder()
        model.compile()
        history = model.fit(X, None, 24, 2, 0, shuffle=False)
        return outcome(model.inner, history)

    expected = train()
    with on(replicas, fast):
        assert_close(train(), expected)


@pytest.mark.tensorflow
def test_gradient_accumulation_on_one_device(fast):
    def train():
        model = classifier(optimizer=keras.optimizers.SGD(0.5, gradient_accumulation_steps=2))
        return outcome(model, model.fit(X, Y, 12, 2, 0, shuffle=False))

    expected = train()
    with on(1, fast):
        assert_close(train(), expected)


@pytest.mark.tensorflow
def test_sentences_in_an_array_or_a_list(several):
    texts = np.array(["fine film", "dull film", "fine"] * 8, dtype=object)

    def results(*kinds):
        words = layers.TextVectorization(output_sequence_length=2, vocabulary=["fine", "film"])
        stack = [words, layers.Embedding(4, 2), layers.Flatten(), layers.Dense(1)]
        model = seeded(keras.Sequential([keras.Input((), dtype="string"), *stack]))
        model.compile("sgd", "mse")
        history = model.fit(texts, WEIGHTS[:24], 12, 2, 0, shuffle=False)
        return outcome(model, history), [model.predict(kind(texts), verbose=0) for kind in kinds]

    expected = results(np.copy, np.copy)
    with on(several):
        assert_close(results(list, lambda texts: texts.astype(str)), expected)


@pytest.mark.tensorflow
def test_many_new_models_are_not_taken_for_retracing(caplog):
    with on(1), caplog.at_level("WARNING", "tensorflow"):
        for _ in range(6):
            keras.Sequential([keras.Input((4,)), layers.ReLU()]).predict(X[:2], verbose=0)
    assert "retracing" not in caplog.text


def augmented(*augmentations):
    stack = [keras.Input((4, 4, 1)), *augmentations, layers.Flatten(), layers.Dense(1)]
    model = seeded(keras.Sequential(stack))
    model.compile("sgd", "mse")
    images = np.random.default_rng(0).normal(size=(8, 4, 4, 1)).astype("float32")
    return outcome(model, model.fit(images, WEIGHTS[:8], 8, 2, 0, shuffle=False))


@pytest.mark.jax
def test_augmentation_layers_are_compiled_and_draw_the_same_numbers(said):
    def train():
        return augmented(
            layers.RandomRotation(0.1, seed=1),
            layers.RandomZoom(0.2, seed=2),
            layers.RandomTranslation(0.2, 0.2, seed=3),
            layers.RandomShear(0.2, 0.2, seed=4),
            layers.RandomPerspective(scale=0.2, seed=5),
        )

    expected = train()
    with on(1) as context:
        assert_close(train(), expected)
    assert (context.ordinary_reason, said()) == (None, [])


@pytest.mark.jax
def test_a_model_that_cannot_be_compiled_exactly_gets_a_notice(said):
    with on(1) as context:
        noise = layers.Lambda(lambda images: images + np.random.normal())
        augmented(layers.RandomRotation(0.1, seed=1), noise)
    assert context.ordinary_reason == "the model runs without jit_compile"
    assert sum("not compile a model with RandomRotation" in notice for notice in said()) == 1


@pytest.mark.tensorflow
def test_a_frozen_base_on_tensorflow_is_pointed_to_jax_once(runtime, monkeypatch):
    def notices_of(width):
        model = classifier(
            layers.Dense(width, trainable=False), layers.Dense(width, trainable=False)
        )
        with recording() as notices:
            model.fit(X, Y, 48, verbose=0)
        return [notice for notice in notices if "KERAS_BACKEND=jax" in notice]

    monkeypatch.setitem(process_state(), "said", set())
    with on(1):
        assert [len(notices_of(width)) for width in (8, 512, 512)] == [0, 1, 0]
