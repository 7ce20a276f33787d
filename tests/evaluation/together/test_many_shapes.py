"""Evaluations of different programs compile side by side, and train on different devices."""

import threading

import keras
import numpy as np
import pytest
from support.together import assert_agree, fit, network, run

from tpu_magic.common.process import process_state
from tpu_magic.evaluation.together import allocation
from tpu_magic.fitting.on_jax import compiler, group, widths
from tpu_magic.fitting.on_jax.compiler import is_safe_on_disk
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.upstream.jax_internals import not_written_to_disk

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("runtime")]

PATIENCE = 10  # In seconds. Only a test that fails waits this long.


def shapes(count, each=1, **more):
    return [
        {"units": 2 + shape, "rate": 0.05 * (1 + n)} | more
        for shape in range(count)
        for n in range(each)
    ]


def dense(*arguments):
    *data, params = arguments
    model = network(params, keras.layers.Dense(params["units"]))
    return fit(model, data, params.get("epochs", 2)), model


def convolving(*arguments):
    *data, params = arguments
    convolution = keras.layers.Conv1D(params["units"], 3)
    model = network(params, keras.layers.Reshape((6, 1)), convolution, keras.layers.Flatten())
    return fit(model, data, 2), model


def streaming(x, y, x_val, y_val, params):
    model = network(params, keras.layers.Dense(params["units"]))
    batches = ((x[start : start + 16], y[start : start + 16]) for start in [0, 16] * 2)
    options = {"steps_per_epoch": 2, "epochs": 2, "shuffle": False, "verbose": 0}
    return model.fit(batches, validation_data=(x_val, y_val), **options), model


def stateful(x, y, x_val, y_val, params):
    memory = keras.layers.SimpleRNN(params["units"], stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(4, 4, 1)), memory, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(params["rate"]), "mse")
    data = x[..., None], y, x_val[..., None], y_val
    return fit(model, data, 2, batch_size=4, shuffle=False), model


@pytest.fixture
def slowed(monkeypatch):
    """A cold compiler on a host of that many cores, which calls `hold` before each program."""

    def start(cores, hold):
        original = compiler._compile
        monkeypatch.setattr(compiler, "_cores", lambda: cores)
        monkeypatch.setattr(compiler, "_BYTES_FOR_A_THREAD", 1)
        monkeypatch.setattr(compiler, "_compile", lambda *a: (hold(), original(*a))[1])
        for name in ("compiler", "JAX programs"):
            monkeypatch.setitem(process_state(), name, None)
            del process_state()[name]

    return start


@pytest.fixture
def launched(monkeypatch):
    """For each pass in lanes: the numbers of its devices, and how many evaluations it had."""
    passes, finish = [], group.GroupPass.finish

    def noting(self):
        stack = self._weights[0]
        passes.append((frozenset(device.id for device in stack.devices()), len(self._works)))
        return finish(self)

    monkeypatch.setattr(group.GroupPass, "finish", noting)
    return passes


@pytest.mark.parametrize("function", [dense, convolving, streaming])
def test_on_six_cores_six_programs_compile_at_once(function, slowed):
    six, begun = threading.Event(), []

    def hold():
        begun.append(threading.get_ident())
        if len(begun) >= 6:
            six.set()
        assert six.wait(PATIENCE)

    slowed(6, hold)
    assert {result.status for result in run(function, shapes(4)).results} == {"completed"}
    assert len(set(begun[:6])) == len(set(begun)) == 6


def test_the_threads_are_as_few_as_the_free_memory_demands(slowed, monkeypatch):
    slowed(64, lambda: None)
    free = compiler.psutil.virtual_memory().available
    monkeypatch.setattr(compiler, "_BYTES_FOR_A_THREAD", int(free / 3.5))
    assert compiler.compiler().threads == 3


def test_a_ready_program_trains_while_an_older_one_compiles(slowed):
    has_trained, first = threading.Event(), threading.Lock()

    def hold():
        if first.acquire(blocking=False):
            assert has_trained.wait(PATIENCE)

    slowed(4, hold)
    ran = run(dense, shapes(2), listener=lambda key, event: has_trained.set())
    assert ran.events[0][0] == 1
    assert "architectures" in ran.note
    assert_agree(ran, run(dense, shapes(2), 1))


@pytest.mark.parametrize("function", [dense, convolving, streaming, stateful])
def test_each_device_holds_another_trial(function, launched, runtime):
    points = shapes(runtime.replicas)
    ran = run(function, points, devices=runtime.replicas)
    assert {devices for devices, _ in launched} == {frozenset([n]) for n in range(len(points))}
    assert ran.note == ""
    assert_agree(ran, run(function, points, 1))


def test_two_programs_get_half_of_the_devices_each(launched):
    ran = run(dense, shapes(2, each=2), devices=4)
    assert set(launched) == {(frozenset([0, 1]), 2), (frozenset([2, 3]), 2)}
    assert_agree(ran, run(dense, shapes(2, each=2), 1))


def test_a_stateful_model_trains_in_lanes_on_several_devices(launched):
    ran = run(stateful, shapes(1, each=4), devices=4)
    assert set(launched) == {(frozenset(range(4)), 4)}
    assert_agree(ran, run(stateful, shapes(1, each=4), 1))


def test_long_passes_run_in_the_background_on_one_device(launched, monkeypatch):
    monkeypatch.setattr(allocation, "_WORTH_A_THREAD", 0)
    ran = run(convolving, shapes(2, each=2))
    assert launched == [(frozenset([0]), 1)] * 4 * 2 * 2
    assert_agree(ran, run(convolving, shapes(2, each=2), 1))


def test_lanes_are_compiled_only_for_enough_steps(launched, monkeypatch):
    monkeypatch.setattr(widths, "_STEPS_FOR_LANES", 3 * 2 * 3)  # Three fewer calls, three epochs.
    assert run(dense, shapes(2, each=4, epochs=2)).together == 1
    assert not launched
    assert run(dense, shapes(2, each=4, epochs=3)).together == 4


def test_new_ones_start_while_the_oldest_trains_on(monkeypatch):
    monkeypatch.setattr(widths, "LANES_ON_A_DEVICE", (1, 2))
    points = [{"units": 2, "rate": 0.1, "epochs": epochs} for epochs in [12, *[1] * 8]]
    ran = run(dense, points)
    assert ran.events[-1][0] == 0
    assert_agree(ran, run(dense, points, 1))


def test_a_program_without_a_tpu_s_first_chip_stays_off_the_disk(runtime):
    import jax

    with runtime.scope():
        parts = Placement().parts(1)[:2]
    assert all(map(is_safe_on_disk, parts))
    for part in parts:
        part.device = type("Chip", (), {"platform": "tpu", "id": part.device.id})
    assert list(map(is_safe_on_disk, parts)) == [True, False]
    with not_written_to_disk():
        assert jax.config.jax_persistent_cache_min_compile_time_secs == np.inf
