"""Where the hook applies, and that it leaves nothing behind."""

import threading

import keras
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from support.fitting import assert_close, classifier, on, outcome, rows_of, seeded, tally, visits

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


def rows_trained_on(model, x, y):
    before = visits(model).sum()
    model.fit(x, y, 4, verbose=0)
    return visits(model).sum() - before


def test_only_the_scope_and_its_thread_are_hooked():
    counts = []
    with on(1):
        counts.append(rows_trained_on(*tally(7)))
        thread = threading.Thread(target=lambda: counts.append(rows_trained_on(*tally(7))))
        thread.start()
        thread.join()
        with on(1):
            pass
        counts.append(rows_trained_on(*tally(7)))
    counts.append(rows_trained_on(*tally(7)))
    assert counts == [8, 7, 8, 7]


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
