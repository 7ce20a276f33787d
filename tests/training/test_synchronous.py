"""One training in a real kernel, interrupted and resumed, seen from every side."""

import numpy as np
import pytest
from support.kernel import Kernel
from support.ray_env import descendants, loopback_only, no_process_left

pytestmark = pytest.mark.slow

NOTEBOOK = """
import warnings
import keras, numpy as np, tpu_magic
from keras import layers, ops

@keras.saving.register_keras_serializable("notebook")
class Doubled(layers.Layer):
    def call(self, inputs):
        return 2 * inputs

@keras.saving.register_keras_serializable("notebook")
class MaskCounter(layers.Layer):
    '''Passes its input on, and counts how many rows of a batch dropout keeps in each column.'''

    counts_rows = True

    def build(self, shape):
        self.rows = keras.metrics.Sum(name="rows")
        self.dropout = layers.Dropout(0.5, seed=3)
        self.kept = self.add_weight((64,), "zeros", trainable=False, aggregation="sum")

    def call(self, inputs, training=False):
        if training:
            mask = self.dropout(ops.ones((ops.shape(inputs)[0], 64)), training=True) / 2
            if self.counts_rows:
                self.rows.update_state(mask[:, 0] * 0 + 1)
            self.kept.assign(ops.sum(mask, axis=0))
        return inputs

@keras.saving.register_keras_serializable("notebook")
class Reporting(keras.Model):
    '''Its step logs a number that no metric tracks.'''

    def train_step(self, *arguments):
        warnings.warn("from a step")
        result = super().train_step(*arguments)
        logs = result[0] if isinstance(result, tuple) else result
        logs["target"] = ops.mean(arguments[-1][1] ** 2)
        return result

@keras.saving.register_keras_serializable("notebook")
class Worst(keras.Metric):
    def __init__(self, name="worst", **options):
        super().__init__(name=name, **options)
        self.most = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = ops.abs(ops.ravel(y_true) - ops.ravel(y_pred))
        self.most.assign(ops.maximum(self.most, ops.max(errors)))

    def result(self):
        return self.most * 1

def build():
    inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((1,), name="b")}
    hidden = layers.Concatenate()([inputs["a"], inputs["b"]])
    hidden = layers.Dense(8, use_bias=False, kernel_regularizer="l2")(hidden)
    hidden = layers.Activation("tanh")(layers.BatchNormalization()(hidden))
    model = Reporting(inputs, layers.Dense(1)(MaskCounter(name="masks")(Doubled()(hidden))))
    sgd = keras.optimizers.SGD(0.004, 0.5, global_clipnorm=1.0, gradient_accumulation_steps=2)
    optimizer = keras.optimizers.LossScaleOptimizer(sgd)
    unnamed = keras.metrics.MeanMetricWrapper(keras.losses.huber)
    metrics = [unnamed, keras.metrics.RootMeanSquaredError(), Worst()]
    model.compile(optimizer, "mse", metrics=metrics)
    return model

def take(rows):
    return {"a": table[rows, :3], "b": table[rows, 3:]}, table[rows].sum(axis=1)

table = np.random.default_rng(0).normal(size=(3143, 4))
x, y = take(slice(None))
validation = (*take(slice(301)), np.linspace(0, 2, 301))
options = dict(batch_size=256, validation_data=validation, checkpoints="checkpoints")
"""

# Plain Keras in one process, on the same rows in the same order.
ONE_PROCESS = """
from tpu_magic.training.job import epoch_batches

MaskCounter.counts_rows = False  # Plain Keras on JAX cannot.
keras.utils.clear_session()
keras.utils.set_random_seed(11)
alone, expected = build(), []
for epoch in range(1, epochs + 1):
    rows = np.concatenate(epoch_batches(3143, 256, 11, epoch))
    fit = alone.fit(*take(rows), 256, shuffle=False, validation_data=validation, verbose=0)
    expected.append({name: values[0] for name, values in fit.history.items()} | {"rows": 3143})

def steps(model):
    return model.optimizer.inner_optimizer._iterations.numpy()

def weights(model):
    return [w.numpy() for w in model.weights if "masks" not in w.path]
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """The kernel, the cell that was interrupted, and the cell that went on."""
    with loopback_only(), Kernel(cwd=tmp_path_factory.mktemp("training")) as kernel:
        kernel.check(NOTEBOOK)
        with no_process_left(kernel.pid):
            kernel.start("tpu_magic.train(build, x, y, epochs=1000, seed=11, **options)")
            kernel.wait_for("Epoch 1/")
            assert len(descendants(kernel.pid)) > 2
            kernel.interrupt()
            interrupted = kernel.wait()
        kernel.check(
            "from tpu_magic.storage.checkpoints import CheckpointFolder\n"
            "folder = CheckpointFolder('checkpoints')\n"
            "ended, epochs = folder.ended(), max(folder.models()) + 1"
        )
        with no_process_left(kernel.pid):
            resumed = kernel.check(
                "history, model = tpu_magic.train(build, x, y, epochs=epochs, **options)"
            )
        kernel.check(ONE_PROCESS)
        yield kernel, interrupted, resumed


def test_an_interrupt_stops_the_cell_and_a_second_call_does_only_the_rest(session):
    kernel, interrupted, resumed = session
    assert interrupted.error.startswith("KeyboardInterrupt")
    assert kernel.value("[ended, folder.ended()]") == ["interrupted", "finished"]
    assert resumed.text.count("Epoch ") == 1
    assert f"training goes on with epoch {kernel.value('epochs')}" in resumed.text


def test_every_epoch_runs_in_full(session):
    assert session[0].value("steps(model) / epochs") == 13


def test_a_warning_of_the_workers_shows_once(session):
    assert session[2].text.count("UserWarning: from a step") == 1


def test_the_weights_are_those_of_one_process(session):
    """Across the interrupt, with batch normalisation, a penalty and an elaborate optimizer."""
    kernel = session[0]
    for ours, theirs in kernel.value("list(zip(weights(model), weights(alone), strict=True))"):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_history_is_that_of_one_process(session):
    kernel = session[0]
    expected = kernel.value("expected")
    assert {"loss", "val_loss", "target", "worst"} < expected[0].keys()
    assert kernel.value("history.history") == {
        name: pytest.approx([logs[name] for logs in expected], rel=2e-4) for name in expected[0]
    }
    assert kernel.value("history.epoch") == list(range(len(expected)))


def test_each_row_of_the_short_last_batch_has_one_dropout_mask_of_its_own(session):
    kept = np.array(session[0].value("model.get_layer('masks').kept.numpy()"))
    assert 71 * 0.4 < kept.mean() < 71 * 0.6
    assert (kept % 2 == 1).any()  # Two workers with one mask would keep rows in pairs.


def test_the_model_and_its_checkpoint_work_in_the_notebook(session):
    kernel = session[0]
    kernel.check("loaded = keras.saving.load_model(max(folder.models().values()))")
    score = (
        "{}.evaluate(*validation[:2], sample_weight=validation[2], batch_size=301, verbose=0)[0]"
    )
    last = pytest.approx(kernel.value("history.history['val_loss'][-1]"), rel=1e-5)
    assert kernel.value(score.format("model")) == last
    assert kernel.value(score.format("loaded")) == last
    kernel.check("model.fit(*take(slice(256)), batch_size=256, verbose=0)")
    assert kernel.value("steps(model) - 13 * epochs") == 1
