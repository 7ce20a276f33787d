"""Where the hook applies, and that it leaves nothing behind."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import keras
import numpy as np
import pytest
from greenlet import greenlet
from sklearn.linear_model import LogisticRegression
from support.fitting import BACKEND, assert_close, classifier, on, outcome, rows_of, seeded

from tpu_magic import TpuMagicError
from tpu_magic.common.process import process_state

X, Y, _ = rows_of(48)


def keras_as_it_is():
    from keras.src.initializers import random_initializers
    from keras.src.losses import loss
    from keras.src.optimizers import base_optimizer

    classes = (keras.Model, keras.optimizers.Adam, keras.random.SeedGenerator)
    owners = [base for kind in classes for base in kind.__mro__]
    owners += [keras.optimizers.LossScaleOptimizer, random_initializers, loss, base_optimizer]
    return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_keras_is_as_it_was_after_an_error_in_fit(several, fast, error):
    def fail(*_):
        raise error

    classifier().fit(X, Y, 24, verbose=0)  # Python itself notes some things on first use.
    before = keras_as_it_is()
    with on(several, fast):
        normalisation = keras.layers.BatchNormalization()
        model = classifier(normalisation)
    with pytest.raises(error), on(several, fast):
        model.fit(X, Y, 24, 2, 0, [keras.callbacks.LambdaCallback(on_epoch_end=fail)])
    assert keras_as_it_is() == before
    assert not normalisation.synchronized
    assert np.isfinite(model.get_weights()[0]).all()  # The model is still whole.


def is_hooked(model):
    """Only our `fit` refuses in our words."""
    with pytest.raises((TpuMagicError, ValueError)) as refusal:
        model.fit(X, Y[:5], verbose=0)
    return refusal.type is TpuMagicError


def test_only_the_scope_and_its_thread_are_hooked_and_another_thread_is_told_once(
    said, monkeypatch
):
    monkeypatch.setitem(process_state(), "said", set())
    model = classifier()
    with on(1):
        assert is_hooked(model)
        assert greenlet(is_hooked).switch(model)
        with ThreadPoolExecutor(1) as thread:
            assert list(thread.map(is_hooked, [model, model])) == [False, False]
        with on(1):
            pass
        assert is_hooked(model)
    assert not is_hooked(model)
    assert [notice.partition(",")[0] for notice in said()] == [
        "A model is trained in another thread"
    ]


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_scopes_may_overlap_in_two_threads(first_to_end, said):
    model, before = classifier(), dict(vars(keras.Model))
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        users = [(one, ExitStack()), (other, ExitStack())]
        for thread, stack in users:
            thread.submit(stack.enter_context, on(1)).result()
        assert [thread.submit(is_hooked, model).result() for thread, _ in users] == [True, True]
        thread, stack = users.pop(first_to_end)
        thread.submit(stack.close).result()
        [(thread, stack)] = users
        assert thread.submit(is_hooked, model).result()
        thread.submit(stack.close).result()
    assert dict(vars(keras.Model)) == before
    assert said() == []


def test_two_threads_train_at_once_as_plain_keras_does():
    meeting = threading.Barrier(2, timeout=120)

    def train(*callbacks):
        model = classifier()
        return outcome(model, model.fit(X, Y, 24, 2, 0, list(callbacks), shuffle=False))

    def in_a_scope(_):
        with on(2 if BACKEND == "tensorflow" else 1):
            return train(keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: meeting.wait()))

    expected = train()
    before = keras_as_it_is()
    with ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(in_a_scope, range(2))), [expected, expected])
    assert keras_as_it_is() == before


def test_another_library_s_fit_is_untouched(several, said):
    expected = LogisticRegression().fit(X[:45], Y[:45]).coef_
    with on(several):
        np.testing.assert_array_equal(LogisticRegression().fit(X[:45], Y[:45]).coef_, expected)
    assert said() == []


class Doubling(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(3, "softmax")
        self.dense.build((None, 4))

    def call(self, x):
        return self.dense(x)

    def fit(self, x, y, **options):
        return super().fit(2 * x, y, **options)

    def evaluate(self, x, y, **options):
        return super().evaluate(2 * x, y, **options)


def test_a_subclass_with_its_own_fit_and_evaluate(several):
    def train():
        model = seeded(Doubling())
        model.compile("sgd", "sparse_categorical_crossentropy")
        options = {"validation_data": (X[:21], Y[:21]), "shuffle": False, "verbose": 0}
        return outcome(model, model.fit(X, Y, batch_size=24, epochs=2, **options))

    expected = train()
    with on(several):
        assert_close(train(), expected)


class OfWords(Doubling):
    """Validates on words, as its own `evaluate` turns them into numbers."""

    traces = 0

    def call(self, x):
        type(self).traces += 1
        return super().call(x)

    def evaluate(self, x, y, _use_cached_eval_dataset=False, **options):
        numbers = np.array([[float(word) for word in row] for row in x], "float32")
        x[0] = x[1]  # Other rows in the second epoch, and the same in the third.
        return super().evaluate(numbers, y, **options)


def test_a_subclass_s_evaluate_gets_the_validation_data_untouched(several):
    def train(epochs):
        model, OfWords.traces = seeded(OfWords()), 0
        model.compile("sgd", "sparse_categorical_crossentropy")
        # On TensorFlow, plain Keras reads the rows even if it does not use them, and refuses text.
        words = X[:21].astype(str if keras.config.backend() == "jax" else float)
        options = {"validation_data": (words, Y[:21]), "shuffle": False, "verbose": 0}
        return outcome(model, model.fit(X, Y, batch_size=24, epochs=epochs, **options))

    expected = train(3)
    with on(several):
        assert_close(train(3), expected)
        traces = OfWords.traces
        train(2)
    assert OfWords.traces == traces


def test_a_callback_that_evaluates_does_not_change_the_rows_of_a_subclass_s_validation():
    def train():
        model = seeded(Doubling())
        model.compile("sgd", "sparse_categorical_crossentropy")
        look = keras.callbacks.LambdaCallback(
            on_test_begin=lambda logs: model.evaluate(X[24:45], Y[24:45], verbose=0)
        )
        options = {"validation_data": (X[:21], Y[:21]), "shuffle": False, "verbose": 0}
        return outcome(model, model.fit(X, Y, epochs=2, callbacks=[look], **options))

    expected = train()
    with on(1):
        assert_close(train(), expected)


class Gap(keras.Layer):
    def __init__(self):
        super().__init__()
        self.gap = keras.metrics.Mean(name="gap")

    def call(self, x):
        self.gap.update_state(keras.ops.abs(x))
        return x


def test_a_metric_that_a_layer_updates_counts_each_batch(replicas, fast):
    with on(replicas, fast):
        model = keras.Sequential([keras.Input((4,)), Gap(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        history = model.fit(X, Y, 24, 2, 0, validation_data=(2 * X[:21], Y[:21])).history
    expected = [[np.abs(rows).mean()] * 2 for rows in (X, 2 * X[:21])]
    assert_close([history["gap"], history["val_gap"]], expected)


def test_a_callback_may_evaluate_and_predict_during_fit(several):
    def train():
        model, seen = classifier(), []

        def look(*_):
            seen.append(
                (model.evaluate(X[:21], Y[:21], verbose=0), model.predict(X[:5], verbose=0))
            )

        callback = keras.callbacks.LambdaCallback(on_epoch_end=look)
        return seen, outcome(model, model.fit(X, Y, 24, 2, 0, [callback], shuffle=False))

    expected = train()
    with on(several):
        assert_close(train(), expected)


def test_a_model_without_an_input_shape_is_built_on_the_devices(several):
    with on(several):
        model = keras.Sequential([keras.layers.Dense(3, "softmax")])
        assert model.predict(X[:5], verbose=0).shape == (5, 3)
        model = keras.Sequential([keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        model.fit(X, Y, 24, verbose=0)
    value = model.weights[0].value
    assert len(value.devices() if hasattr(value, "devices") else value.values) == several


def test_an_interrupt_while_waiting_for_the_device_is_not_swallowed():
    from tpu_magic.fitting.passes import plain

    class Pending:
        def __array__(self, *args, **kwargs):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        plain({"loss": Pending()})
