from contextlib import nullcontext

import numpy as np
import pytest
from support.placement import device_count
from support.scans import quick_scan

from tpu_magic import TpuMagicError, connect


@pytest.fixture
def keras(runtime):
    import keras

    yield keras
    keras.config.set_dtype_policy("float32")


def build(keras):
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


def test_connecting_again_is_free(runtime):
    assert connect() is connect(emulate=runtime.replicas) is runtime
    assert (runtime.kind, runtime.strategy.num_replicas_in_sync) == ("cpu", runtime.replicas)


def test_asking_for_something_else_says_to_restart(runtime):
    with pytest.raises(
        TpuMagicError, match=r"already started with \d emulated CPU devices.*Restart"
    ):
        connect(emulate=2)
    assert connect() is runtime


@pytest.mark.parametrize("count", [0, -1, 2.5, "8", True])
def test_emulate_takes_a_whole_number(count):
    with pytest.raises(TpuMagicError, match="`emulate` is"):
        connect(emulate=count)


def test_emulate_has_a_limit():
    with pytest.raises(TpuMagicError, match="`emulate` is 100000, and the limit is 256"):
        connect(emulate=100_000)


def test_only_models_of_the_scope_are_distributed(runtime, keras):
    with runtime.scope():
        with runtime.scope(), runtime.strategy.scope():
            assert device_count(build(keras)) == runtime.replicas
        assert device_count(build(keras)) == runtime.replicas
    assert device_count(build(keras)) == 1


@pytest.mark.parametrize("nested", [False, True])
def test_the_third_model_keeps_devices_and_policy_through_clear_session(runtime, keras, nested):
    clear_session = keras.backend.clear_session  # As if imported before the scope.
    with runtime.scope():
        keras.config.set_dtype_policy("mixed_bfloat16")
        for _ in range(3):
            with runtime.strategy.scope() if nested else nullcontext():
                clear_session(free_memory=False)
                model = build(keras)
    assert device_count(model) == runtime.replicas
    assert model.layers[0].dtype_policy.name == "mixed_bfloat16"
    assert model.name == "sequential"  # The rest of the session was cleared.


def test_every_trial_of_talos_own_loop_is_distributed(runtime, keras):
    import talos

    counts = []

    def trial(x_train, y_train, x_val, y_val, params):
        history, model = keras.callbacks.History(), build(keras)
        history.history, history.epoch = {"val_loss": [1.0]}, [0]
        counts.append(device_count(model))
        return history, model

    x = np.ones((10, 2))
    with runtime.scope():
        talos.Scan(x, x, {"a": [1, 2]}, trial, "own", disable_progress_bar=True)
    assert counts == [runtime.replicas] * 2


def test_clear_session_is_itself_again_after_an_error(runtime, keras):
    with pytest.raises(ZeroDivisionError), runtime.scope():
        raise ZeroDivisionError
    keras.config.set_dtype_policy("mixed_bfloat16")
    keras.backend.clear_session(free_memory=False)
    assert keras.config.dtype_policy().name == "float32"
    assert device_count(build(keras)) == 1


@pytest.mark.tensorflow
def test_a_random_generator_works_in_the_scope(runtime):
    import tensorflow as tf

    expected = tf.random.Generator.from_seed(1).normal([2]).numpy()
    with runtime.scope():
        generator = tf.random.Generator.from_seed(1)
        assert list(generator.normal([2]).numpy()) == list(expected)
        assert list(generator.normal([2]).numpy()) != list(expected)


@pytest.mark.tensorflow
@pytest.mark.parametrize("ours_first", [True, False])
def test_a_second_strategy_gets_an_explanation(runtime, keras, ours_first):
    import tensorflow as tf

    scopes = [runtime.scope, tf.distribute.MirroredStrategy(["CPU:0"]).scope]
    outer, inner = scopes if ours_first else reversed(scopes)
    with pytest.raises(RuntimeError, match="Hint: Two strategies"), outer(), inner():
        pass
    with runtime.scope():
        assert device_count(build(keras)) == runtime.replicas


@pytest.mark.jax
def test_a_second_distribution_gets_an_explanation(runtime, keras):
    other = keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:2])
    with (
        other.scope(),
        pytest.raises(TpuMagicError, match="different Keras distribution"),
        runtime.scope(),
    ):
        pass
    with keras.distribution.DataParallel().scope(), runtime.scope():  # The same devices.
        assert device_count(build(keras)) == runtime.replicas


@pytest.mark.jax
def test_a_distribution_that_a_cell_sets_outlives_it_and_one_that_a_trial_sets_does_not(
    runtime, keras
):
    def trial(*data):
        keras.distribution.set_distribution(own)
        return {"val_loss": 1.0}

    own = keras.distribution.DataParallel()
    try:
        quick_scan(trial)
        assert keras.distribution.distribution() is None
        with runtime.scope():
            keras.distribution.set_distribution(own)
        with runtime.scope():
            pass
        assert keras.distribution.distribution() is own
    finally:
        keras.distribution.set_distribution(None)
