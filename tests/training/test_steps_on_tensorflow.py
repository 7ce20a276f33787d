"""The steps of `train`. Mirrored replicas stand in for the workers."""

import keras
import numpy as np
import pytest
from keras import ops
from support.fitting import Least, assert_close, runtime_of, seeded

from tpu_magic import TpuMagicWarning
from tpu_magic.data.table import Table
from tpu_magic.training import models
from tpu_magic.training.job import Start, TrainingJob, epoch_batches

pytestmark = pytest.mark.tensorflow

X = np.random.default_rng(0).normal(size=(9, 4, 3)).astype("float32")
X[:3, 2:] = 0  # Masked.
Y = (X.sum(axis=2, keepdims=True) > 0).astype("float32")
ROWS = Table.read({"x": X, "y": Y})


class Rows(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.ones_like(y_pred[:, 0]))


def centred(y_true, y_pred):
    """A value for each row and step, which depends on the other rows."""
    return ops.sum((y_true - y_pred + ops.mean(y_pred, axis=0)) ** 2, axis=-1)


def builder(loss, own_metrics=True):
    def build():
        layers = [keras.layers.Masking(), keras.layers.Dense(1, "sigmoid")]
        model = seeded(keras.Sequential([keras.Input((4, 3)), *layers]))
        metrics = [Least(), Rows(name="rows"), centred] if own_metrics else []
        model.compile(keras.optimizers.SGD(0.5), loss, metrics=[*metrics, "mae"])
        return model

    return build


@pytest.mark.filterwarnings("ignore::tpu_magic.TpuMagicWarning")
@pytest.mark.parametrize(("loss", "own_metrics"), [("mse", False), (centred, True)])
def test_weights_and_metrics_are_those_of_one_process(runtime, loss, own_metrics):
    from tpu_magic.training.on_tensorflow import TensorFlowStepper

    build = builder(loss, own_metrics)
    stepper = object.__new__(TensorFlowStepper)
    stepper._strategy = runtime_of(2).strategy
    job = TrainingJob(b"", ROWS, None, 6, Start(0, 0), 2, False, None)
    model = stepper.start(lambda: models.build_model(build, ROWS), job)
    alone = build()
    for epoch in (1, 2):
        models.begin_epoch(model, 0, epoch)
        rows = np.concatenate(epoch_batches(len(X), 6, 0, epoch))
        history = alone.fit(X[rows], Y[rows], batch_size=6, shuffle=False, verbose=0).history
        assert_close(stepper.run_epoch(epoch), {name: log[0] for name, log in history.items()})
    assert_close(model.get_weights(), alone.get_weights())


def test_a_parameter_server_adds_up_only_the_metrics_that_are_sums():
    from tpu_magic.training.on_tensorflow import _sums_among_metrics

    def build():
        return models.build_model(builder("mse"), ROWS)

    model = build()
    with pytest.warns(TpuMagicWarning, match="'least' is not a sum") as said:
        sums = _sums_among_metrics(model, build, (X, Y))
    assert [warning.category for warning in said].count(TpuMagicWarning) == 1
    left_out = [v.path for v in model.metrics_variables if not any(v is one for one in sums)]
    assert [path.split("/")[-2] for path in left_out] == ["least"]
