"""Equal programs compile once, and nothing grows with the number of finished models."""

import gc
import os
import subprocess
import sys
import weakref

import keras
import pytest
from cachetools import LRUCache
from support.fitting import BACKEND, assert_close, classifier, on, rows_of

from tpu_magic.common import process
from tpu_magic.common.process import process_state
from tpu_magic.fitting import device_memory
from tpu_magic.fitting.engine import all_variables
from tpu_magic.fitting.model_key import model_key

X, Y, _ = rows_of(48)


@pytest.fixture(autouse=True)
def _empty_caches():
    state = process_state()
    names = [name for name, value in state.items() if isinstance(value, LRUCache)]
    kept = {name: state.pop(name) for name in names}
    yield
    for name in [name for name, value in state.items() if isinstance(value, LRUCache)]:
        del state[name]
    state.update(kept)


@pytest.fixture
def compiles():
    """Returns how many programs the backend itself has compiled, or graphs have been kept."""
    if BACKEND == "tensorflow":
        yield lambda: len(process.cache("TensorFlow graphs"))
        return
    from jax._src import monitoring

    events = []

    def listener(event, *args, **kwargs):
        events.append(event)

    monitoring.register_event_duration_secs_listener(listener)
    yield lambda: events.count("/jax/core/compile/backend_compile_duration")
    monitoring._event_duration_secs_listeners.remove(listener)


def fit(*middle, rate=0.01, epochs=2):
    model = classifier(*middle, optimizer=keras.optimizers.SGD(rate))
    model.fit(X, Y, 24, epochs, 0, validation_data=(X[:24], Y[:24]))
    return model


def own_layer(factor):
    return keras.layers.Lambda(lambda x: x * factor, output_shape=lambda shape: shape)


@pytest.mark.parametrize("middle", [list, lambda: [own_layer(0.5)]], ids=["stock", "custom"])
def test_equal_programs_compile_once_across_scopes(middle, replicas, compiles):
    def trial(**options):
        with on(replicas):
            fit(*middle(), **options)

    trial()
    first = compiles()
    trial(rate=0.3)
    trial(epochs=3)
    assert compiles() == first >= 2


def test_layers_of_different_widths_do_not_share_a_program(compiles):
    with on(1):
        narrow, wide = (classifier(keras.layers.Dense(width)) for width in (6, 7))
        narrow.evaluate(X, Y, 24, 0)
        first = compiles()
        wide.evaluate(X, Y, 24, 0)
    assert compiles() > first


@pytest.mark.jax
def test_dropout_rates_and_other_floats_share_a_program(compiles):
    with on(1):
        fit(keras.layers.Dropout(0.1), own_layer(0.3))
        first = compiles()
        fit(keras.layers.Dropout(0.25), own_layer(0.7))
        assert compiles() == first
        fit(keras.layers.Dropout(0.25), own_layer(0.7), keras.layers.ReLU())
        assert compiles() == first + 2


@pytest.mark.jax
def test_initialisers_compile_once_for_many_shapes(compiles):
    with on(1):
        keras.initializers.GlorotUniform()((3, 11))
        first = compiles()
        keras.initializers.GlorotUniform()((13, 17))
    assert compiles() == first


def test_a_model_of_keras_s_own_parts_is_traced_once_whatever_its_layers_are_called():
    codes = []

    def trial():
        codes.clear()
        sys.setprofile(lambda frame, event, _: codes.append(frame.f_code.co_name))
        try:
            fit(keras.layers.Dropout(0.5), keras.layers.BatchNormalization())
        finally:
            sys.setprofile(None)
        return bool({"train_step", "tf__train_step", "trace_pass"} & set(codes))

    with on(1):
        assert [trial(), trial()] == [True, False]


@pytest.mark.jax
def test_a_dropout_rate_stays_apart_from_an_equal_constant_of_the_optimizer(compiles):
    def weights(rate):
        optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
        model = classifier(keras.layers.Dropout(rate, seed=1), optimizer=optimizer)
        model.fit(X, Y, 24, 2, 0, shuffle=False)
        return model.get_weights()

    expected = weights(0.35)
    with on(1):
        weights(0.1)  # It keeps 0.9.
        first = compiles()
        assert_close(weights(0.35), expected)
    assert compiles() == first


def test_variables_without_weight_decay_count_by_their_place():
    def key(place):
        model = classifier(optimizer=keras.optimizers.AdamW())
        model.optimizer.exclude_from_weight_decay(var_list=[model.weights[place]])
        model.optimizer.build(model.trainable_variables)
        return model_key(model, all_variables(model))

    assert key(0) == key(0) != key(1)


@pytest.mark.jax
def test_data_is_put_on_the_devices_once():
    with on(1):
        fit()
        tables = dict(process_state()["resident tables"])
        fit(rate=0.1)
    assert len(tables) == 2
    assert all(process_state()["resident tables"][key] is tables[key] for key in tables)


@pytest.mark.jax
def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(process, "MAX_CACHED", 2)
    monkeypatch.setattr(device_memory, "_MAX_TABLES", 16)
    with on(1):
        model = classifier()
        for rows in (1, 2, 3):
            classifier(keras.layers.Dense(rows)).evaluate(X[:rows], Y[:rows], verbose=0)
        for seed in range(20):
            model.evaluate(*rows_of(3, seed)[:2], verbose=0)
    sizes = {n: len(c) for n, c in process_state().items() if isinstance(c, LRUCache)}
    assert sizes.pop("resident tables") == 16
    assert max(sizes.values()) == 2


@pytest.mark.parametrize("middle", [list, lambda: [own_layer(0.5)]], ids=["stock", "custom"])
def test_the_caches_do_not_keep_a_finished_model(middle):
    with on(1):
        fit(*middle())  # On TensorFlow, a graph holds the variables that it was traced with.
        model = fit(*middle())
        alive = [weakref.ref(model), weakref.ref(model.weights[0].value)]
        del model
        gc.collect()
    assert [reference() for reference in alive] == [None, None]


NEW_KERNEL = """
import jax, keras, numpy as np, tpu_magic
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
with tpu_magic.connect().scope():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    model.compile("adam", "mse")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events.clear()
    model.fit(np.ones((8, 4)), np.ones((8, 3)), 4, verbose=0)
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.jax
class TestDiskCache:
    def run(self, **environment):
        inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        command = [sys.executable, "-W", "ignore", "-c", NEW_KERNEL]
        output = subprocess.check_output(command, env=inherited | environment, text=True)
        return tuple(map(int, output.split()))

    @pytest.mark.slow
    def test_a_new_process_starts_warm_and_the_user_s_folder_wins(self, tmp_path):
        hits, misses = self.run(XDG_CACHE_HOME=str(tmp_path))
        assert (hits, misses > 0) == (0, True)
        # The same programs, found through JAX's own setting.
        folder = str(tmp_path / "tpu_magic" / "jax")
        unused = tmp_path / "unused"
        assert self.run(XDG_CACHE_HOME=str(unused), JAX_COMPILATION_CACHE_DIR=folder) == (misses, 0)
        assert not unused.exists()

    @pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 2), ("MAX_BYTES", 25)])
    def test_the_programs_used_last_are_kept(self, tmp_path, monkeypatch, limit, value):
        from tpu_magic.fitting.on_jax import compiler

        for name, used in {"a-cache": 3, "b-cache": 1, "c-cache": 2, "other": 0}.items():
            (tmp_path / name).write_bytes(bytes(10))
            os.utime(tmp_path / name, (used, 0))
        monkeypatch.setattr(compiler, limit, value)
        compiler.trim(tmp_path)
        assert sorted(os.listdir(tmp_path)) == ["a-cache", "c-cache", "other"]
