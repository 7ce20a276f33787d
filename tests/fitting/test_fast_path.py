"""The fast path gives the ordinary path's results, or steps aside and says why."""

import keras
import numpy as np
import pytest
from support.fitting import assert_close, classifier, on, outcome, rows_of

from tpu_magic.common.patching import patched

X, Y, _ = rows_of(48)


def train(model, **options):
    np.random.seed(0)
    return outcome(model, model.fit(X, Y, 24, **{"epochs": 2, "verbose": 0} | options))


class Scale(keras.layers.Layer):
    """Its config shows nothing of what it does."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def with_loss(power):
    def loss(y_true, y_pred):
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred) ** power

    return classifier(loss=loss)


def with_attribute(rate):
    layer = keras.layers.LeakyReLU(0.25)
    model = classifier(layer)
    layer.negative_slope = rate
    return model


def with_patched_method(factor):
    layer = keras.layers.Identity()
    model = classifier(layer)
    layer.call = lambda x: x * factor
    return model


def with_frozen(place):
    model = classifier(keras.layers.Dense(5), keras.layers.Dense(5))
    model.layers[place].trainable = False
    return model


def with_table(entry):
    table = np.ones(2000, "float32")  # Longer than NumPy prints.
    table[1000] = entry
    return classifier(Scale(lambda x: x * keras.ops.convert_to_tensor(table)[998:1003]))


def with_order(order):
    inputs = keras.Input((5,))
    branches = [keras.layers.Dense(5)(inputs) for _ in range(2)]
    # Both wirings reach the layers in the same order.
    total = keras.layers.Add()(branches)
    outputs = keras.layers.Subtract()([total, branches[order]])
    return classifier(keras.Model(inputs, outputs))


# Each is a function that makes a model, and two arguments that give different results.
PAIRS = {
    "a dropout rate": (lambda rate: classifier(keras.layers.Dropout(rate, seed=1)), 0.2, 0.4),
    "a closure's float": (lambda k: classifier(Scale(lambda x: x * k)), 0.5, 1.5),
    "a closure's function": (lambda f: classifier(Scale(f)), keras.ops.sin, keras.ops.cos),
    "a captured array": (with_table, 2, 3),
    "a custom loss": (with_loss, 2, 3),
    "an attribute set later": (with_attribute, 0.1, 0.9),
    "a patched method": (with_patched_method, 2.0, 3.0),
    "which layer is frozen": (with_frozen, 1, 2),
    "the wiring": (with_order, 0, 1),
}


@pytest.mark.parametrize("difference", PAIRS)
def test_a_cached_program_is_never_taken_for_another(difference):
    make, first, second = PAIRS[difference]
    with on(1) as context:
        before = train(make(first))
        after = train(make(second))
    with on(1, fast=False):
        expected = train(make(second))
    assert context.ordinary_reason is None
    assert_close(after, expected)
    assert after["history"]["loss"] != pytest.approx(before["history"]["loss"], rel=1e-4)


def test_a_method_patched_on_a_keras_class_is_noticed():
    with on(1):
        before = train(classifier(keras.layers.Identity()))
        with patched(keras.layers.Identity, "call", lambda self, x: -x):
            after = train(classifier(keras.layers.Identity()))
        expected = train(classifier(Scale(lambda x: -x)))
    assert_close(after, expected)
    assert after["history"] != before["history"]


def test_dropout_and_shuffling_on_several_devices_equal_the_ordinary_path(several):
    def results(fast):
        with on(several, fast):
            model = classifier(keras.layers.Dropout(0.3, seed=1), optimizer="adam")
            np.random.seed(0)
            return outcome(model, model.fit(X[:45], Y[:45], 16, 3, 0, validation_split=0.2))

    assert_close(results(fast=True), results(fast=False))


@pytest.mark.jax
def test_a_batch_that_the_devices_do_not_divide_is_split_exactly(several):
    def scores():
        return classifier(keras.layers.BatchNormalization()).evaluate(X[:25], Y[:25], 20, 0)

    expected = scores()
    with on(several):
        assert_close(scores(), expected)


def test_convolutions_and_epochs_longer_than_one_call():
    x, y, _ = rows_of(600)

    def results(fast, *middle):
        with on(1, fast):
            model = classifier(*middle)
            return outcome(model, model.fit(x, y, 2, 1, 0, shuffle=False))

    def convolution():
        return keras.layers.Reshape((5, 1)), keras.layers.Conv1D(2, 3), keras.layers.Flatten()

    assert_close(results(True), results(False))
    assert_close(results(True, *convolution()), results(False, *convolution()))


def test_an_array_changed_in_place_is_read_again():
    x = X.copy()
    with on(1):
        model = classifier()
        before = model.evaluate(x, Y, 24, 0)
        x[47] += 5
        after = model.evaluate(x, Y, 24, 0)
    assert after != before
    assert_close(after, classifier().evaluate(x, Y, 24, 0))


@pytest.mark.jax
def test_data_that_does_not_fit_is_streamed_with_the_same_results(several, monkeypatch):
    from tpu_magic.common.process import process_state

    with on(several):
        expected = train(classifier(), validation_split=0.25)
        monkeypatch.setattr("tpu_magic.fitting.on_jax.on_cpu.TABLE_BYTES", 64)
        process_state().pop("resident tables")
        assert_close(train(classifier(), validation_split=0.25), expected)
    assert "resident tables" not in process_state()


def test_epoch_callbacks_work_on_the_fast_path(several, tmp_path):
    def results(name):
        callbacks = [
            keras.callbacks.LearningRateScheduler(
                lambda epoch: [0.1, 0.3, 30.0, 30.0, 30.0][epoch]
            ),
            keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras", save_best_only=True),
        ]
        options = {"validation_data": (X, Y), "shuffle": False, "epochs": 5}
        return train(classifier(), callbacks=callbacks, **options)

    expected = results("plain")
    with on(several) as context:
        trained = results("fast")
    assert context.ordinary_reason is None
    assert len(trained["history"]["loss"]) == 3
    assert_close(trained, expected, rtol=1e-3)
    assert_close(
        keras.saving.load_model(tmp_path / "fast.keras").get_weights(), expected["weights"]
    )


def test_a_callback_that_has_the_model_traced_again():
    def results():
        layer = keras.layers.LeakyReLU(0.1)
        model = classifier(layer)

        def change(epoch, logs):
            layer.negative_slope = [0.9, 0.5, 0.2, 0.7][epoch]
            model.make_train_function(force=True)

        callback = keras.callbacks.LambdaCallback(on_epoch_end=change)
        # Validation goes on with its first trace.
        return train(model, callbacks=[callback], shuffle=False, epochs=4, validation_data=(X, Y))

    expected = results()
    with on(1):
        assert_close(results(), expected)


@pytest.mark.parametrize(
    ("compiling", "callbacks", "reason"),
    [
        ({"run_eagerly": True}, [], "the model runs eagerly"),
        (
            {},
            [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: str(logs))],
            "the callback LambdaCallback acts on each batch",
        ),
        (
            {},
            [keras.callbacks.ModelCheckpoint("model.keras", save_freq=3)],
            "the callback ModelCheckpoint acts on each batch",
        ),
    ],
)
def test_what_it_cannot_do_takes_the_ordinary_path(compiling, callbacks, reason):
    with on(1):
        expected = train(classifier())
    with on(1) as context:
        assert_close(train(classifier(**compiling), callbacks=callbacks), expected)
    assert context.ordinary_reason == reason
    assert context.compile_seconds > 0
    assert context.train_seconds > 0


@pytest.mark.jax
@pytest.mark.parametrize("name", ["GlorotUniform", "HeNormal", "RandomNormal", "Orthogonal"])
def test_initial_weights_are_exactly_keras_s(name):
    def weights():
        return np.asarray(getattr(keras.initializers, name)(seed=3)((7, 5)))

    expected = weights()
    with on(1):
        np.testing.assert_array_equal(weights(), expected)


@pytest.mark.jax
def test_names_count_where_an_optimizer_goes_by_them():
    def results():
        keras.backend.clear_session(free_memory=False)
        for _ in range(2):  # The second model has no layer of that name.
            model = classifier(optimizer=keras.optimizers.Muon(0.1, exclude_layers=["dense_1"]))
            trained = train(model, shuffle=False)
        return trained

    with on(1, fast=False):
        expected = results()
    with on(1):
        assert_close(results(), expected)


@pytest.mark.jax
def test_the_ordinary_path_is_never_far_ahead_of_the_devices(several):
    """XLA's CPU runtime can deadlock once its queue of steps is full."""
    with on(several):
        model = classifier(keras.layers.Dense(1000), keras.layers.Dense(1000))
        model.fit(X[:8], Y[:8], verbose=0)
        step, losses, ahead = model.train_function, [], []

        def noting(state, batches):
            ahead.append(sum(not loss.is_ready() for loss in losses))
            logs, state = step(state, batches)
            losses.append(logs["loss"])
            return logs, state

        model.train_function = noting
        model.fit(X, Y, 8, verbose=0)
    assert len(ahead) == 6
    assert max(ahead) <= 1


def test_terminate_on_nan_stays_on_it_and_stops_in_plain_keras_s_epoch(runtime):
    def epochs():
        spoil = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 2 else 1e38)
        callbacks = [spoil, keras.callbacks.TerminateOnNaN()]
        history = classifier().fit(*rows_of(48)[:2], 12, 9, verbose=0, callbacks=callbacks)
        return np.isfinite(history.history["loss"]).tolist()

    with on(1) as context:
        fast = epochs()
    assert (context.ordinary_reason, fast) == (None, epochs())
    assert fast == [True, True, False]
