"""Each argument keeps its Keras meaning."""

import keras
import numpy as np
import pytest
from support.fitting import (
    assert_close,
    classifier,
    on,
    outcome,
    rows_of,
    steps_taken,
    tally,
    visits,
)

from tpu_magic.upstream.keras_trainer import RESTORED_EPOCH

X, Y, WEIGHTS = rows_of(48)
HELD_OUT = rows_of(48, seed=1)

CALLS = {
    "split, with weights": {"validation_split": 0.5, "sample_weight": WEIGHTS},
    "class weights, and validation as a list": {
        "class_weight": {0: 3.0, 2: 0.5},
        "validation_data": list(HELD_OUT[:2]),
    },
    "some epochs, and some validation": {
        "initial_epoch": 1,
        "validation_data": HELD_OUT,
        "validation_freq": 2,
        "validation_steps": 2,
        "validation_batch_size": 8,
    },
    "listed validation epochs": {"validation_data": HELD_OUT[:2], "validation_freq": [1, 4]},
}


@pytest.mark.parametrize("call", CALLS)
def test_fit_gives_what_keras_gives(several, call):
    def train():
        model = classifier()
        history = model.fit(
            x=X, y=Y, batch_size=24, epochs=4, verbose=0, shuffle=False, **CALLS[call]
        )
        return outcome(model, history) | {"epochs": history.epoch}

    expected = train()
    for replicas in (1, several):
        with on(replicas):
            assert_close(train(), expected)


def test_evaluate_and_predict_take_steps_and_return_what_keras_returns(several):
    def results():
        model = classifier()
        return model.evaluate(X, Y, 8, 0, None, 2), model.predict(X, 8, 0, 3)

    expected = results()
    with on(several):
        assert_close(results(), expected, rtol=1e-5)


@pytest.mark.tensorflow
def test_101_rows_with_a_split_at_a_batch_size_that_the_devices_do_not_divide(several, said):
    x, y, _ = rows_of(101)

    def train():
        model = classifier()
        return outcome(model, model.fit(x, y, 23, 2, 0, validation_split=0.2, shuffle=False))

    expected = train()
    with on(several):
        assert_close(train(), expected)
    assert [f"{several} does not divide the batch size" in notice for notice in said()] == [True]


@pytest.mark.parametrize("steps", [1, 5])
def test_steps_per_epoch_goes_on_through_the_rows_and_never_runs_dry(replicas, steps):
    with on(replicas):
        model, x, y = tally(48)
        model.fit(x, y, 24, 4, 0, steps_per_epoch=steps)
    assert steps_taken(model) == 4 * steps
    assert set(visits(model)) == {2 * steps}


def test_a_batch_larger_than_float64_data_with_a_hand_made_step_count(replicas):
    with on(replicas):
        model = classifier()
        x, y = X[:24].astype("float64"), Y[:24]
        history = model.fit(x, y, 1024, 2, 0, steps_per_epoch=24 // 1024, validation_data=(x, y))
    assert steps_taken(model) == 2
    assert np.isfinite(history.history["loss"] + history.history["val_loss"]).sum() == 4


def test_shuffling_differs_by_epoch_and_follows_the_seed():
    def halves(seed):
        np.random.seed(seed)
        with on(1):
            model, x, y = tally(48)
            model.fit(x, y, 24, 1, 0, steps_per_epoch=1)
            first = visits(model)
            model.fit(x, y, 24, 1, 0, steps_per_epoch=1)
        return list(first), list(visits(model) - first)

    first, second = halves(0)
    assert first != second
    assert first != [1] * 24 + [0] * 24
    assert halves(0) == (first, second) != halves(1)


@pytest.mark.parametrize("steps", [None, 2])
def test_a_resumed_fit_reads_the_rows_of_an_unbroken_one(steps):
    def visits_from(first_epoch):
        np.random.seed(0)
        model, x, y = tally(48)
        counts = []
        count = keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: RESTORED_EPOCH.set(model, first_epoch),
            on_train_batch_end=lambda batch, logs: counts.append(visits(model)),
        )
        model.fit(x, y, 20, 4, 0, [count], steps_per_epoch=steps)
        return np.diff(counts, axis=0, prepend=0).tolist()

    with on(1):
        assert visits_from(2) == visits_from(0)[2 * (steps or 3) :]


class Events(keras.callbacks.Callback):
    def __init__(self, hooks):
        super().__init__()
        self.seen = []
        for hook in hooks:
            setattr(self, hook, lambda *args, hook=hook, **kwargs: self._note(hook, args, kwargs))

    def _note(self, hook, args, kwargs):
        given = (*args, *kwargs.values())
        numbers = [value for value in given if isinstance(value, int)]
        names = [sorted(value) for value in given if isinstance(value, dict) and value]
        self.seen.append((hook, numbers, names))


@pytest.mark.parametrize(("by_batch", "together"), [(False, 1), (True, 1), (True, 3)])
def test_callbacks_see_keras_s_events_in_keras_s_order(several, by_batch, together):
    hooks = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_")]

    def events():
        callback = Events([hook for hook in hooks if by_batch or "batch" not in hook])
        # Keras runs batch hooks on other threads unless one is known to need the order.
        ordered = [
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
        ] * by_batch
        model = classifier(steps_per_execution=together)
        model.fit(X, Y, 24, 2, 0, [callback, *ordered], validation_data=HELD_OUT[:2])
        model.evaluate(X, Y, 24, 0, callbacks=[callback, *ordered])
        model.predict(X, 24, 0, callbacks=[callback, *ordered])
        return callback.seen, callback.params

    expected = events()
    with on(several):
        assert events() == expected


def test_a_batch_callback_can_stop_training_at_once(several):
    with on(several):
        model = classifier()

        def stop(batch, logs):
            model.stop_training = True

        model.fit(X, Y, 24, 3, 0, [keras.callbacks.LambdaCallback(on_train_batch_end=stop)])
    assert steps_taken(model) == 1


@pytest.mark.parametrize("verbose", [0, 1, 2])
def test_verbose(verbose, fast, capsys):
    with on(1, fast):
        classifier().fit(X, Y, 24, 2, verbose, validation_data=HELD_OUT[:2])
    text = capsys.readouterr().out
    assert ("Epoch 2/2" in text, text.count("val_loss")) == ((True, 2) if verbose else (False, 0))
    assert ("━" in text) == (verbose == 1)


def test_fit_can_be_called_again_and_goes_on(several):
    def train():
        model = classifier()
        model.fit(X, Y, 24, 1, 0, shuffle=False)
        model.layers[0].trainable = False
        model.compile("sgd", "sparse_categorical_crossentropy")
        return outcome(model, model.fit(X, Y, 24, 2, 0, shuffle=False, initial_epoch=1))

    expected = train()
    with on(several):
        assert_close(train(), expected)
