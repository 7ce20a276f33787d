"""A scan on any kind of stream ends as the same scan on arrays does."""

import os
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from support.fitting import assert_close, seeded, tally, visits
from support.scans import X, Y, linear_model, noticing, quick_scan
from support.sources import KINDS, Listed, in_batches, looping, needs, tf_data

from tpu_magic.evaluation.progress import saving
from tpu_magic.fitting import context as fitting_context
from tpu_magic.fitting.stream_batches import StreamBatches

pytestmark = pytest.mark.usefixtures("runtime")

BATCHES, HELD_OUT = in_batches((X[:28], Y[:28]), 8), in_batches((X[28:], -Y[28:] + 1), 8)
RATES = {"rate": [0.01, 0.03, 0.1, 0.2]}


def fitted(params, x, y=None, epochs=4, callbacks=(), **options):
    model = linear_model(params["rate"])
    model.set_weights([np.full(w.shape, 0.5) for w in model.weights])
    history = model.fit(x, y, epochs=epochs, shuffle=False, callbacks=list(callbacks), **options)
    return history, model


def on_arrays(x, y, x_val, y_val, params):
    validation = (X[28:], -Y[28:] + 1)
    return fitted(params, X[:28], Y[:28], batch_size=8, validation_data=validation)


def on_own_streams(kind, callbacks=()):
    def model(x, y, x_val, y_val, params):
        steps = {"steps_per_epoch": kind.steps(BATCHES), "validation_steps": kind.steps(HELD_OUT)}
        streams = {"x": kind.make(BATCHES), "validation_data": kind.make(HELD_OUT)}
        return fitted(params, **streams, **steps, callbacks=callbacks)

    return model


def ending(result):
    return result.round_history, result.best_params, result.best_model().get_weights()


@pytest.mark.jax
@pytest.mark.parametrize("kind", KINDS)
def test_trials_with_streams_of_their_own_train_together(kind):
    result = quick_scan(on_own_streams(kind), RATES, together=4)
    assert_close(ending(result), ending(quick_scan(on_arrays, RATES, name="arrays", together=1)))
    assert result.details["together"] == 4


def stopping_in_turn(x, y, x_val, y_val, params):
    """An epoch is less than a round, and the trial that reads for the others ends first."""
    epochs = 2 + RATES["rate"].index(params["rate"])
    return fitted(params, x, epochs=epochs, steps_per_epoch=3, validation_data=x_val)


@pytest.mark.jax
@pytest.mark.parametrize("kind", KINDS)
def test_trials_that_share_a_stream_each_get_its_batches(kind, monkeypatch):
    def scan(together):
        options = {"x_val": Listed(HELD_OUT), "together": together, "name": f"by {together}"}
        return quick_scan(stopping_in_turn, RATES, kind.make(BATCHES), None, **options)

    followed, follow = [], StreamBatches.follow
    monkeypatch.setattr(StreamBatches, "follow", lambda *both: followed.append(follow(*both)))
    assert_close(ending(scan("auto")), ending(scan(1)))
    # Each of the three younger ones follows, in training and validation, while an older one lasts.
    assert len(followed) == (0 if kind.make is looping else 2 * (2 + 3 + 4))


@pytest.mark.jax
def test_a_shared_stream_is_read_once_for_all():
    class Counted(Listed):
        def __getitem__(self, number):
            with Path("reads").open("a") as file:
                file.write(str(number))
            return self.batches[number]

        def on_epoch_end(self):
            """One that has this could change, and is shared all the same."""

    def model(x, y, x_val, y_val, params):
        return fitted(params, x, validation_data=x_val)

    quick_scan(model, RATES, Counted(BATCHES), None, x_val=Listed(HELD_OUT), together=4)
    assert Path("reads").read_text().count("1") == 4  # Once in each epoch.


@needs("tensorflow")
@pytest.mark.jax
@pytest.mark.parametrize("together", ["auto", 4])
def test_a_pipeline_may_cache_in_a_file_that_only_one_reader_can_write(together):
    def scan(stream, **options):
        return quick_scan(stopping_in_turn, RATES, stream, None, x_val=Listed(HELD_OUT), **options)

    found = scan(tf_data(BATCHES).cache("rows").repeat(), together=together)
    assert_close(ending(found), ending(scan(Listed(BATCHES), name="listed", together=1)))


class Reshuffled(keras.utils.PyDataset):
    """As Keras's guide writes one. An epoch must not end while another is under way."""

    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(len(x))

    def __len__(self):
        return len(self.x) // 2

    def __getitem__(self, number):
        rows = self.order[2 * number : 2 * number + 2]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@pytest.mark.jax
@pytest.mark.parametrize("together", [3, "auto"])
def test_a_shared_stream_that_reshuffles_itself_gives_each_trial_each_row(together):
    def model(x, y, x_val, y_val, params):
        net = tally(16)[0]
        net.fit(x, epochs=params["epochs"], shuffle=params["shuffle"])
        return {"val_loss": [0], "visits": [np.ptp(visits(net))]}, None

    grid = {"epochs": [1, 4, 2, 3], "shuffle": [False, True]}
    stream = Reshuffled(*tally(16)[1:])
    result = quick_scan(model, grid, stream, None, x_val=X, y_val=Y, together=together)
    assert list(result.data["visits"]) == [0] * 8


@pytest.mark.jax
def test_a_frozen_base_runs_once_for_all_trials_on_a_stream(monkeypatch):
    from tpu_magic.fitting.on_jax.features import Features

    def model(x, y, x_val, y_val, params):
        base = seeded(keras.Sequential([keras.Input((8, 8, 4)), keras.layers.Conv2D(64, 5)]))
        base.trainable = False
        scale = keras.layers.Rescaling(params["scale"])
        head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
        net = seeded(keras.Sequential([keras.Input((8, 8, 4)), scale, base, *head]))
        net.compile(keras.optimizers.SGD(params["rate"]), "mse")
        return net.fit(x, validation_data=x_val, epochs=2, shuffle=False), net

    def scan(together):
        options = {"x_val": Listed(batches[:1]), "together": together, "name": f"by {together}"}
        grid = {"scale": [0.1, 0.2], "rate": [0.01, 0.02, 0.03]}
        return quick_scan(model, grid, Listed(batches), None, **options)

    images = np.random.default_rng(0).normal(size=(28, 8, 8, 4)).astype("float32")
    batches, rows, compute = in_batches((images, Y[:28]), 8), [], Features.of
    monkeypatch.setattr(Features, "of", lambda f, x, *c: rows.append(len(x)) or compute(f, x, *c))
    found = scan(6)
    assert found.details["together"] > 1
    assert 0 < sum(rows) <= 2 * (28 + 8)  # For each scale: both epochs read the same rows.
    assert_close(ending(found), ending(scan(1)))


@pytest.mark.once
def test_halving_the_best_epoch_the_confirmation_and_the_refit():
    def on_streams(x, y, x_val, y_val, params):
        streams = (Listed(in_batches(pair, 8)) for pair in ((x, y), (x_val, y_val)))
        return fitted(params, next(streams), validation_data=next(streams), epochs=9)

    def on_rows(x, y, x_val, y_val, params):
        return fitted(params, x, y, validation_data=(x_val, y_val), batch_size=8, epochs=9)

    options = {"prune": "halving", "keep": "best", "confirm": 2, "refit": True, "seed": 0}
    rates = {"rate": [0.1, 0.2, 0.001, 0.003, 0.01, 0.03]}
    options |= {"x": X[:28], "y": Y[:28], "x_val": X[28:], "y_val": Y[28:] / 2}
    found, expected = (
        quick_scan(model, rates, name=model.__name__, **options) for model in (on_streams, on_rows)
    )
    assert list(found.data["status"]) == list(expected.data["status"])
    assert "pruned" in set(found.data["status"])
    assert len(found.confirmation) == 2
    assert_close(ending(found), ending(expected))


def interrupt(epoch, logs):
    if os.environ.get("_INTERRUPT_AT") == str(epoch):
        raise KeyboardInterrupt


@pytest.mark.parametrize("kind", KINDS)
def test_a_trial_goes_on_from_its_saved_epoch(kind, monkeypatch):
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(saving, "LARGEST_SHARE_OF_TIME", np.inf)
    model = on_own_streams(kind, [keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setenv("_INTERRUPT_AT", "2")
        quick_scan(model, {"rate": [0.1]})
    result, said = noticing(model, {"rate": [0.1]})
    assert "goes on after epoch 2" in said
    assert "may differ from those of an unbroken run" in said
    assert_close(ending(result), ending(quick_scan(on_arrays, {"rate": [0.1]}, name="arrays")))


class Torn(Listed):
    def __getitem__(self, number):
        if number == 2:
            raise OSError("a torn file")
        return self.batches[number]


def torn_pipeline(batches):
    import tensorflow as tf

    def checked(number, batch):
        tf.debugging.assert_less(number, tf.constant(2, tf.int64), "a torn file")
        return batch

    return tf_data(batches).enumerate().map(checked)


@pytest.mark.parametrize(
    "torn",
    [
        Torn,
        pytest.param(lambda batches: Torn(batches, workers=2), id="workers"),
        pytest.param(torn_pipeline, marks=needs("tensorflow")),
    ],
)
def test_an_error_in_a_stream_fails_the_trials_that_read_it(torn):
    streams = torn(BATCHES), Listed(BATCHES)

    def model(x, y, x_val, y_val, params):
        return fitted(params, streams[params["rate"] in (0.01, 0.2)], validation_data=(X, Y))

    result = quick_scan(model, RATES, together=4)
    assert list(result.data["status"]) == ["completed", "failed", "failed", "completed"]
    assert all("a torn file" in error for error in result.data["error"][1:3])


def files_by_python(paths, labels, is_training):
    order = np.random.permutation(len(paths)) if is_training else slice(None)
    return Listed(
        in_batches((np.stack([np.fromfile(p, "f") for p in paths[order]]), labels[order]), 8)
    )


def files_by_tensorflow(paths, labels, is_training):
    import tensorflow as tf

    def load(path, label):
        return tf.reshape(tf.io.decode_raw(tf.io.read_file(path), tf.float32), [3]), label

    rows = tf.data.Dataset.from_tensor_slices((paths, labels)).map(load)
    return (rows.shuffle(40) if is_training else rows).batch(8)


@pytest.mark.parametrize(
    "files", [files_by_python, pytest.param(files_by_tensorflow, marks=needs("tensorflow"))]
)
def test_folds_of_paths_predict_each_file(files):
    paths = np.array([f"{number}.row" for number in range(len(X))])
    for path, row in zip(paths, X, strict=True):
        row.tofile(path)

    def model(x, y, x_val, y_val, params):
        validation = files(x_val, y_val, False)
        return fitted(params, files(x, y, True), validation_data=validation, epochs=25)

    result = quick_scan(model, {"rate": [0.1]}, paths, Y, cv=3)
    np.testing.assert_allclose(result.out_of_fold(), Y, atol=0.05)


@pytest.mark.once
def test_a_scan_that_waits_for_its_data_says_so_once(monkeypatch):
    def slow():
        for batch in looping(BATCHES):
            clock[0] += 4
            yield batch

    def model(x, y, x_val, y_val, params):
        return fitted(params, slow(), steps_per_epoch=4, validation_data=(X, Y))

    clock, real = [0], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + clock[0])
    monkeypatch.setattr(fitting_context, "FEWEST_SECONDS", 100)
    _, said = noticing(model, RATES, together=1)
    assert said.count("Training waits for its data") == 1
    assert ".cache()" in said
