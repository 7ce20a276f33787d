"""`train` on a Ray cluster of two nodes, each with two virtual devices."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from support.ray_env import actors, killing, loopback_only, ray_cluster, wait_until

from tpu_magic import TpuMagicError, TpuMagicWarning, train
from tpu_magic.cluster import workers
from tpu_magic.cluster.workers import ray_session
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.training.job import epoch_batches

pytestmark = [pytest.mark.slow, pytest.mark.once]

X = np.random.default_rng(0).normal(size=(1001, 3))
Y = X.sum(axis=1)


@pytest.fixture(scope="module")
def cluster():
    node = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    with loopback_only(), ray_cluster(node, node) as address:
        yield address


@pytest.fixture(autouse=True)
def _no_worker_left():
    yield
    wait_until(lambda: not actors("Worker "), "the workers to end", seconds=10)


def test_a_killed_worker_stops_training_and_the_checkpoint_is_that_of_one_process(cluster):
    def build():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.005), "mse")
        return model

    options = {"batch_size": 6, "cluster": cluster, "checkpoints": "kept", "seed": 2}
    options["validation_data"] = X[:3], Y[:3]  # Fewer rows than a batch, and than devices.
    with (
        killing("Worker ", after_epoch=1),
        pytest.raises(TpuMagicError, match=r"Worker \d died.*another call goes on"),
    ):
        train(build, X, Y, epochs=1000, **options)

    keras.utils.set_random_seed(2)
    alone = build()
    rows = np.concatenate(epoch_batches(1001, 6, 2, 1))
    alone.fit(X[rows], Y[rows], batch_size=6, shuffle=False, verbose=0)
    kept = keras.saving.load_model("kept/epoch-0001.keras")
    np.testing.assert_allclose(kept.get_weights()[0], alone.get_weights()[0], atol=1e-5)
    loss = np.mean((np.ravel(kept(X[:3])) - Y[:3]) ** 2)
    assert CheckpointFolder("kept").logs(1)["val_loss"] == pytest.approx(loss, rel=1e-3)


def test_an_error_in_build_is_reported_with_its_line(cluster):
    def build():
        raise KeyError("units")

    with pytest.raises(TpuMagicError, match="failed with KeyError: 'units'") as caught:
        train(build, X[:8], Y[:8], epochs=1, batch_size=8, workers=1, cluster=cluster)
    assert "in build" in str(caught.value.__cause__)


def test_nodes_with_another_keras_are_refused(cluster, monkeypatch):
    monkeypatch.setattr(workers, "installed", SimpleNamespace(version=lambda _: "3.0.1"))
    message = f"has Keras {keras.__version__} and this process has Keras 3.0.1"
    with pytest.raises(TpuMagicError, match=message):
        train(lambda: None, X, Y, epochs=1, batch_size=8, cluster=cluster)


def test_a_connection_of_the_users_is_borrowed_and_left_open(cluster):
    import ray

    ray.init(cluster)
    try:
        with pytest.warns(TpuMagicWarning, match="already connected"), ray_session(None, 2):
            assert len(ray.nodes()) == 2
        assert ray.is_initialized()
        with pytest.raises(TpuMagicError, match=r"ray\.shutdown"), ray_session("127.0.0.1:1", 2):
            pass
    finally:
        ray.shutdown()
