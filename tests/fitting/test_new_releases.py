"""A release of Keras or JAX that was never tested may cost speed, and nothing else."""

import inspect

import keras
import numpy as np
import pytest
from support.fitting import assert_close, classifier, on, outcome, rows_of

from tpu_magic.common.process import process_state
from tpu_magic.fitting import loops
from tpu_magic.fitting.engine import all_variables
from tpu_magic.fitting.model_key import model_key

X, Y, _ = rows_of(48)
OURS = {"fit": loops.fit, "evaluate": loops.evaluate, "predict": loops.predict}


@pytest.fixture(autouse=True)
def _nothing_said_or_traced(monkeypatch):
    monkeypatch.setitem(process_state(), "said", set())
    monkeypatch.setitem(process_state(), "JAX steps", {})


@pytest.mark.parametrize(("name", "ours"), OURS.items())
def test_the_hook_takes_each_of_keras_s_arguments_with_its_default(name, ours):
    def arguments(function):
        return [
            (each.name, each.default)
            for each in inspect.signature(function).parameters.values()
            if each.name not in ("self", "scope", "model", "kwargs")
            and not each.name.startswith("_")
        ]

    theirs = getattr(keras.Model, name)
    assert not theirs.__code__.co_filename.endswith("hook.py")
    assert arguments(ours) == arguments(theirs)


def test_models_are_known_without_a_trace_only_on_a_tested_keras(monkeypatch, said):
    model = classifier()
    assert model_key(model, all_variables(model)) is not None
    monkeypatch.setattr(keras, "__version__", "3.99.0")
    assert [model_key(model, all_variables(model)) for _ in range(2)] == [None, None]
    assert ["keras 3.99.0" in notice for notice in said()] == [True]


def test_a_function_that_is_patched_into_one_of_keras_s_modules_leaves_no_key(monkeypatch):
    model = classifier()
    key = model_key(model, all_variables(model))
    with monkeypatch.context() as patch:
        patch.setattr(keras.ops, "relu", lambda x: x)
        assert model_key(model, all_variables(model)) is None
    assert model_key(model, all_variables(model)) == key is not None


def results():
    model = classifier(keras.layers.Dropout(0.5, seed=1))
    history = model.fit(X, Y, 24, 2, 0, validation_data=(X, Y), shuffle=False)
    model.fit(((X[rows], Y[rows]) for rows in np.split(np.arange(48), 2)), verbose=0)
    return outcome(model, history), model.predict(X, 24, 0)


def gone(*arguments, **options):
    raise TypeError("it has changed")


@pytest.mark.jax
@pytest.mark.parametrize("broken", ["core.Jaxpr", "core.jaxpr_as_fun", "make_jaxpr"])
def test_where_tracing_breaks_keras_s_own_steps_run_with_a_notice(broken, monkeypatch, said):
    expected = results()
    monkeypatch.setattr("jax.__version__", "0.99.0")
    monkeypatch.setattr(f"jax.{broken.replace('core', 'extend.core')}", gone)
    with on(1) as context:
        assert_close(results(), expected)
    (notice,) = said()
    assert "jax 0.99.0 (TypeError: it has changed)" in notice
    assert "traced" in context.ordinary_reason


@pytest.mark.jax
def test_a_new_release_that_traces_keeps_the_fast_path_and_the_model_s_own_errors(
    monkeypatch, said
):
    expected = results()
    monkeypatch.setattr("jax.__version__", "0.99.0")
    with on(1) as context:
        assert_close(results(), expected)
        assert context.ordinary_reason is None
        with pytest.raises(ValueError, match="shape"):
            classifier().fit(X, Y, 24, verbose=0, validation_data=(X[:, :3], Y))
    assert said() == []
