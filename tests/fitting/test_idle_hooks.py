"""Only a hook that does something makes `fit` go a batch at a time."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from tpu_magic.fitting.callbacks import batch_callback


class Empty(keras.callbacks.Callback):
    def on_batch_end(self, batch, logs=None):
        """Nothing."""


class Counting(keras.callbacks.Callback):
    count = 0

    def on_batch_end(self, batch, logs=None):
        self.count += 1


class Forwarding(keras.callbacks.Callback):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def on_batch_end(self, batch, logs=None):
        self.inner.on_batch_end(batch, logs=logs)


class Popping(Forwarding):
    def on_batch_end(self, batch, logs=None):
        self.inner.on_batch_end(batch, logs.pop("loss"))


class Inheriting(Forwarding):
    def on_batch_end(self, batch, logs=None):
        super().on_batch_end(batch, logs)


@pytest.mark.parametrize(
    ("callback", "acts"),
    [
        (Empty(), False),
        (keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None), False),
        (keras.callbacks.LambdaCallback(on_train_batch_end=print), True),
        (Counting(), True),
        (Forwarding(Counting()), True),
        (Inheriting(Counting()), True),
        (Popping(Empty()), True),
    ],
)
def test_a_hook_acts_unless_it_is_seen_to_do_nothing(callback, acts):
    assert (batch_callback([callback], "train") is callback) == acts


@pytest.mark.jax  # On TensorFlow, KerasTuner needs TensorBoard.
def test_kerastuner_takes_the_strategy_and_keeps_the_fast_path(runtime, tmp_path):
    from tpu_magic.fitting.context import fit_context

    keras_tuner = pytest.importorskip("keras_tuner")

    def build(hp):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    with runtime.scope(), fit_context() as fitting:
        tuner = keras_tuner.RandomSearch(
            build, "loss", max_trials=1, directory=tmp_path, distribution_strategy=runtime.strategy
        )
        tuner.search(np.ones((32, 3)), np.ones(32), verbose=0)
    assert tuner.oracle.get_best_trials()[0].status == "COMPLETED"
    assert fitting.ordinary_reason is None

    batches = []
    with runtime.scope():
        tuner = keras_tuner.RandomSearch(build, "loss", max_trials=1, directory=tmp_path / "own")
        tuner.on_batch_end = lambda trial, model, batch, logs: batches.append(batch)
        tuner.search(np.ones((64, 3)), np.ones(64), verbose=0)
    assert batches == [0, 1]


@pytest.mark.jax
def test_clear_session_in_another_thread_leaves_each_its_own_distribution(runtime):
    def clear():
        keras.backend.clear_session(free_memory=False)
        return keras.distribution.distribution()

    with runtime.scope(), ThreadPoolExecutor(1) as pool:
        ours = keras.distribution.distribution()
        assert pool.submit(clear).result() is None
        assert keras.distribution.distribution() is ours
