"""Connecting to a TPU. Only the calls that would reach the chip are doubles.

They are made by `create_autospec`, so they take exactly what upstream's own functions take.
"""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support.machines import V5E

from tpu_magic import TpuMagicError, TpuMagicWarning, connect
from tpu_magic.backends import load_backend
from tpu_magic.connection import current_runtime
from tpu_magic.magics.commands import report


@pytest.fixture
def machine(runtime, machine):
    """The real connection is made first, so that no made-up machine decides the real devices."""
    load_backend(runtime.backend)
    return machine


@pytest.fixture
def tf_calls(machine, monkeypatch):
    import tensorflow as tf

    calls = mock.Mock()
    for owner, name in [
        (tf.distribute.cluster_resolver, "TPUClusterResolver"),
        (tf.config, "experimental_connect_to_cluster"),
        (tf.tpu.experimental, "initialize_tpu_system"),
        (tf.distribute, "TPUStrategy"),
    ]:
        double = mock.create_autospec(getattr(owner, name))
        calls.attach_mock(double, name)
        monkeypatch.setattr(owner, name, double)
    calls.TPUStrategy.return_value.num_replicas_in_sync = 8
    return calls


@pytest.fixture
def jax_devices(machine, monkeypatch):
    import jax

    machine.install("jax", "libtpu")
    machine.plug(V5E)
    double = mock.create_autospec(jax.local_devices)
    double.return_value = [SimpleNamespace(platform="tpu")]
    monkeypatch.setattr(jax, "local_devices", double)
    # The real call would take the devices away from the other tests.
    clear = mock.create_autospec(jax.extend.backend.clear_backends)
    monkeypatch.setattr(jax.extend.backend, "clear_backends", clear)
    emulating = jax.config.jax_platforms
    jax.config.update("jax_platforms", None)
    yield double
    jax.config.update("jax_platforms", emulating)


@pytest.mark.tensorflow
def test_tensorflow_connects_to_a_node_once(machine, tf_calls):
    machine.env["COLAB_TPU_ADDR"] = "127.0.0.1:8470"
    runtime = connect()
    assert connect() is runtime
    resolver = tf_calls.TPUClusterResolver.return_value
    assert tf_calls.mock_calls == [
        mock.call.TPUClusterResolver("grpc://127.0.0.1:8470"),
        mock.call.experimental_connect_to_cluster(resolver),
        mock.call.initialize_tpu_system(resolver),
        mock.call.TPUStrategy(resolver),
    ]
    assert (runtime.kind, runtime.replicas, runtime._remote) == ("tpu", 8, True)
    assert runtime.strategy is tf_calls.TPUStrategy.return_value


@pytest.mark.tensorflow
def test_tensorflow_connects_to_a_vm(machine, tf_calls):
    machine.plug("0x005e")
    machine.install_tpu_tensorflow(libtpu="0.0.14")
    runtime = connect()
    resolver = tf_calls.TPUClusterResolver.return_value
    assert tf_calls.mock_calls == [
        mock.call.TPUClusterResolver("local"),
        mock.call.initialize_tpu_system(resolver),
        mock.call.TPUStrategy(resolver),
    ]
    assert (runtime.kind, runtime._remote) == ("tpu", False)


@pytest.mark.tensorflow
def test_a_retry_does_not_initialise_the_tpu_again(machine, tf_calls):
    machine.env["COLAB_TPU_ADDR"] = "127.0.0.1:8470"
    tf_calls.TPUStrategy.side_effect = [RuntimeError("deadline exceeded"), mock.DEFAULT]
    with pytest.raises(TpuMagicError, match=r"Could not connect to the TPU node.*deadline"):
        connect()
    assert current_runtime() is None
    assert connect().kind == "tpu"
    assert tf_calls.initialize_tpu_system.call_count == 1


@pytest.mark.tensorflow
def test_a_libtpu_that_does_not_match_is_named_in_the_failure(machine, tf_calls):
    machine.plug("0x005e")
    machine.install_tpu_tensorflow(libtpu="0.1.2")
    tf_calls.initialize_tpu_system.side_effect = RuntimeError("PJRT API version")
    with (
        pytest.warns(TpuMagicWarning, match="do not match"),
        pytest.raises(TpuMagicError, match=r"pip install 'libtpu~=0\.0\.14'"),
    ):
        connect()


@pytest.mark.tensorflow
def test_a_cpu_build_runs_on_the_cpu_and_says_how_to_use_the_chip(machine, tf_calls):
    machine.plug(V5E)
    machine.install("tensorflow", "jax", "libtpu")
    with pytest.warns(TpuMagicWarning, match="CPU build of TensorFlow.*pick jax"):
        runtime = connect()
    assert runtime.kind == "cpu"
    assert tf_calls.mock_calls == []
    assert "NOT in use" in report(runtime)
    assert "Problem:  A TPU v5e (Cloud TPU VM) is attached but unused" in report(runtime)


@pytest.mark.tensorflow
def test_one_gpu_gets_the_xla_of_plain_keras(machine, monkeypatch):
    import keras
    import tensorflow as tf

    def trained():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x = np.arange(8.0).reshape(4, 2)
        return model.jit_compile, model.fit(x, x[:, :1], 2, verbose=0, shuffle=False).history

    gpus = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: gpus)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: gpus)
    with pytest.warns(TpuMagicWarning, match="1 GPU device"):
        runtime = connect()
    _, expected = trained()
    with runtime.scope():
        uses_xla, history = trained()
    assert uses_xla
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.jax
def test_jax_connects_to_colabs_one_core(machine, jax_devices):
    machine.env["COLAB_TPU_1VM"] = "1"
    runtime = connect()
    assert (runtime.kind, runtime.backend, runtime.replicas) == ("tpu", "jax", 1)
    assert "1 TPU device\nTPU:      TPU v5e (Colab), in use" in report(runtime)


@pytest.mark.jax
def test_a_failed_start_of_jax_is_forgotten(jax_devices):
    import jax

    jax_devices.side_effect = RuntimeError("Unable to initialize backend 'tpu'")
    with pytest.raises(TpuMagicError, match="Could not connect to the TPU v5e"):
        connect()
    assert current_runtime() is None
    assert jax.extend.backend.clear_backends.call_count == 1
    jax_devices.side_effect = None
    assert connect().kind == "tpu"


@pytest.mark.jax
def test_a_cpu_is_never_called_a_tpu(jax_devices):
    jax_devices.return_value = [SimpleNamespace(platform="cpu")]
    with pytest.warns(TpuMagicWarning, match="attached but unused: jax started without it"):
        assert connect().kind == "cpu"


@pytest.mark.jax
@pytest.mark.filterwarnings("error::tpu_magic.TpuMagicWarning")
def test_a_chip_in_use_is_not_called_unused(jax_devices, monkeypatch):
    monkeypatch.setattr("tpu_magic.backends.installed.importable", lambda name: False)
    assert "Problem" not in report(connect())


@pytest.mark.jax
def test_without_a_tpu_the_gpu_is_used_and_said(jax_devices, monkeypatch, tmp_path):
    monkeypatch.setattr("tpu_magic.backends.detection.PCI_DEVICES", tmp_path / "empty")
    jax_devices.return_value = [SimpleNamespace(platform="gpu")]
    with pytest.warns(TpuMagicWarning, match="No TPU was found, so Keras runs on 1 GPU device"):
        assert connect().kind == "gpu"


@pytest.mark.jax
def test_a_held_chip_is_refused_until_it_is_free(machine, jax_devices):
    other = os.getpid() + 1
    link = machine.open_in_process(other, "/dev/vfio/0")
    with pytest.raises(TpuMagicError, match=rf"Another process \(pid {other}\) holds"):
        connect()
    assert jax_devices.call_count == 0
    link.unlink()
    assert connect().kind == "tpu"


@pytest.mark.jax
def test_a_pod_is_refused_before_jax_waits_for_its_other_hosts(machine, jax_devices):
    machine.env["TPU_WORKER_HOSTNAMES"] = "a,b"
    with pytest.raises(TpuMagicError, match="multi-host pods are not supported"):
        connect()
    assert jax_devices.call_count == 0


def test_emulating_too_late_is_refused_and_caches_nothing(machine):
    with pytest.raises(TpuMagicError, match=r"has already started.*Restart the kernel"):
        connect(emulate=64)
    assert current_runtime() is None


@pytest.mark.jax
def test_a_distribution_that_the_user_set_is_adopted(machine):
    import keras

    theirs = keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:2])
    with theirs.scope(), pytest.warns(TpuMagicWarning, match="No TPU"):
        runtime = connect()
    assert runtime.replicas == 2
    with runtime.scope():
        assert keras.distribution.distribution() is theirs


@pytest.mark.tensorflow
@pytest.mark.parametrize("still_entered", [True, False])
def test_a_strategy_that_the_user_made_is_adopted(machine, monkeypatch, still_entered):
    import tensorflow as tf

    theirs = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with pytest.warns(TpuMagicWarning, match="2 CPU devices"):  # noqa: PT031
        if still_entered:
            with theirs.scope():
                connect()
        else:
            monkeypatch.setattr("__main__.mirrored", theirs, raising=False)
            connect()
    assert connect().strategy is theirs
