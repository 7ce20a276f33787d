"""An RNN on windows, with two workers and a parameter server, and with each of them killed."""

import warnings

import keras
import numpy as np
import pytest
from support.ray_env import killing, loopback_only, no_process_left

from tpu_magic import TpuMagicError, train, windows
from tpu_magic.storage.checkpoints import CheckpointFolder

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow]

WINDOWS, LENGTH, BATCH = 800, 4, 8
TIME = np.arange(WINDOWS + LENGTH + 49.0)
SERIES = np.stack([np.sin(TIME / 5), TIME], axis=1)
X, Y = windows(SERIES[: WINDOWS + LENGTH], LENGTH)
VALIDATION_X, VALIDATION_Y = windows(SERIES[WINDOWS + LENGTH :], LENGTH)


def builder():
    class Census(keras.layers.Layer):
        """Passes the values on, and notes on the server which windows it saw, by their time."""

        def build(self, shape):
            self.dropout = keras.layers.Dropout(0.5)
            self.seen = self.add_weight((WINDOWS,), "zeros", trainable=False)
            self.masks = self.add_weight((WINDOWS, 64), "zeros", trainable=False)
            self.on_server = self.add_weight((), "zeros", trainable=False)

        def call(self, inputs, training=False):
            import tensorflow as tf

            if training:
                time = tf.cast(inputs[:, :, 1], "int32")
                whole = tf.reduce_all(time - time[:, :1] == tf.range(LENGTH), axis=1)
                counts = tf.IndexedSlices(tf.cast(whole, "float32"), time[:, 0])
                self.seen.value.scatter_add(counts, use_locking=True)
                masks = self.dropout(tf.ones((BATCH, 64)), training=True)
                self.masks.value.scatter_update(tf.IndexedSlices(masks, time[:, 0]))
                self.on_server.assign(float("/job:ps" in self.seen.value.device))
            return inputs[:, :, :1]

    class RowCount(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(keras.ops.ones_like(y_pred))

    def build():
        layers = [Census(name="census"), keras.layers.GRU(8), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((LENGTH, 2)), *layers])
        model.compile(keras.optimizers.Adam(0.01), "mse", metrics=[RowCount(name="rows")])
        return model

    return build


def call(folder, epochs, workers=2):
    return train(
        builder(),
        X,
        Y[:, 0],
        epochs=epochs,
        batch_size=BATCH,
        validation_data=(VALIDATION_X, VALIDATION_Y[:, 0]),
        workers=workers,
        parameter_servers=1,
        checkpoints=folder,
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def survived(folder):
    """Three epochs, in the second of which a worker is killed."""
    with (
        loopback_only(),
        no_process_left(),
        killing("Worker ", after_epoch=1),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        history, model = call(folder, 3)
    return history.history, model, [str(warning.message) for warning in caught]


@pytest.fixture(scope="module")
def first_epoch(survived, folder):
    with pytest.warns(UserWarning, match="nothing is trained"):
        return call(folder, 1)[1]


@pytest.mark.parametrize("feature", ["loss scaling", "gradient accumulation"])
def test_optimizers_that_keep_a_tally_are_refused(feature):
    from tpu_magic.training.on_tensorflow import _refuse_shared_tallies

    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
    if feature == "loss scaling":
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    with pytest.raises(TpuMagicError, match=f"cannot share .*{feature}"):
        _refuse_shared_tallies(optimizer)


def test_variables_live_on_the_server(first_epoch):
    assert first_epoch.get_layer("census").on_server.numpy() == 1


def test_each_window_is_trained_on_once_and_whole(first_epoch):
    assert first_epoch.get_layer("census").seen.numpy().tolist() == [1] * WINDOWS


def test_steps_and_metrics_are_counted_over_all_workers(survived, first_epoch):
    history = survived[0]
    assert first_epoch.optimizer.iterations.numpy() == WINDOWS // BATCH
    assert (history["rows"][0], history["val_rows"][0]) == (WINDOWS, 45)


def test_no_two_steps_share_a_dropout_mask(first_epoch):
    assert len(np.unique(first_epoch.get_layer("census").masks.numpy(), axis=0)) == WINDOWS


def test_a_killed_worker_costs_no_window(survived):
    history, model, said = survived
    assert sum("died. Training goes on with 1 worker." in notice for notice in said) == 1
    seen = model.get_layer("census").seen.numpy()
    assert seen.min() == 3
    assert seen.sum() <= 3 * WINDOWS + BATCH  # The batch that it held may have been half done.
    assert history["val_loss"][-1] < 0.02 < history["loss"][0]
    score = model.evaluate(VALIDATION_X, VALIDATION_Y[:, 0], verbose=0)[0]
    assert history["val_loss"][-1] == pytest.approx(score, rel=1e-3)


def test_a_killed_server_is_a_clear_error_and_the_checkpoints_are_kept(survived, folder):
    with (
        loopback_only(),
        no_process_left(),
        killing("Parameter server", after_epoch=4),
        pytest.warns(UserWarning, match="goes on with epoch 4"),
        pytest.raises(TpuMagicError, match=r"Parameter server 0 died.*another call goes on"),
    ):
        call(folder, 1000, workers=1)
    assert CheckpointFolder(folder).ended() == "failed"
    with pytest.warns(UserWarning, match="nothing is trained"):
        history, model = call(folder, 4)
    assert history.history["loss"][:3] == survived[0]["loss"]
    assert model.get_layer("census").seen.numpy().min() == 4
