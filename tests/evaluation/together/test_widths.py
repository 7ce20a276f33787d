"""How many evaluations share a call."""

import jax
import keras
import pytest
from support.together import assert_agree, fit, network, plain, run

from tpu_magic.fitting.on_jax import group, steps, widths

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("runtime")]

FOUR = [{"rate": 0.05 * number} for number in range(1, 5)]


def convolving(*arguments):
    layers = keras.layers.Reshape((6, 1)), keras.layers.Conv1D(2, 3), keras.layers.Flatten()
    model = network(arguments[-1], *layers)
    return fit(model, arguments[:4], 2), model


def test_convolutions_get_one_evaluation_a_device():
    alone = run(convolving, FOUR)
    assert alone.together == 1
    assert "convolutions" in alone.note
    ran = run(convolving, FOUR, devices=2)
    assert ran.together == 2
    assert_agree(ran, alone)


def test_the_devices_exchange_nothing(runtime, monkeypatch):
    programs, request = set(), widths.Widths.request

    def noting(*arguments):
        programs.add(future := request(*arguments))
        return future

    monkeypatch.setattr(widths.Widths, "request", noting)
    assert run(plain, FOUR, devices=runtime.replicas).together == 4
    texts = [future.result().as_text() for future in programs]
    assert len(texts) == 2
    for collective in ("all-reduce", "all-gather", "all-to-all", "collective-permute"):
        assert not any(collective in text for text in texts)


def test_a_large_model_stays_data_parallel(monkeypatch):
    monkeypatch.setattr(widths, "_LARGE_MODEL_BYTES", 100)
    ran = run(plain, FOUR)
    assert ran.together == 1
    assert "the model is large" in ran.note


def test_no_more_share_a_device_than_fit_in_its_memory(monkeypatch):
    sizes, make = [], widths.Widths.__init__

    def noting(self, program, *arguments):
        sizes.append(program.computation.size)
        make(self, program, *arguments)

    monkeypatch.setattr(widths.Widths, "__init__", noting)
    assert run(plain, FOUR).together == 4
    monkeypatch.setattr(widths.on_cpu, "GROUP_BYTES", 10 * max(sizes))
    ran = run(plain, FOUR, together=4)
    assert ran.together == 2
    assert_agree(ran, run(plain, FOUR, 1))


@pytest.mark.parametrize("fitting", [2, 1])
def test_a_group_that_runs_out_of_memory_is_narrowed(monkeypatch, fitting):
    finish = group.GroupPass.finish

    def short_of_memory(self):
        if self._form.width > fitting:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return finish(self)

    monkeypatch.setattr(group.GroupPass, "finish", short_of_memory)
    ran = run(plain, FOUR)
    assert ran.together == fitting
    assert ("out of memory" in ran.note) == (fitting == 1)
    assert_agree(ran, run(plain, FOUR, 1))


def test_the_ordinary_path_and_other_programs_go_side_by_side_with_a_group():
    def function(*arguments):
        *data, params = arguments
        model = network(params, *[keras.layers.ReLU()] * params.get("deeper", 0))
        callbacks = (
            [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: list(logs))]
            if params.get("ordinary")
            else []
        )
        return fit(model, data, callbacks=callbacks), model

    points = [FOUR[0], FOUR[1] | {"ordinary": True}, FOUR[2] | {"deeper": 1}, *FOUR[2:]]
    ran = run(function, points)
    assert ran.together == 1  # So few steps do not repay lanes.
    assert_agree(ran, alone := run(function, points, 1))
    ran = run(function, points, together=5)
    assert ran.together == 3
    assert_agree(ran, alone)


def test_models_of_keras_s_own_parts_are_still_traced_once(monkeypatch):
    run(plain, FOUR[:2])
    monkeypatch.setattr(steps, "trace", None)
    assert {result.status for result in run(plain, FOUR[2:]).results} == {"completed"}
