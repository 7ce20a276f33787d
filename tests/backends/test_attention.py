"""Attention with Keras's TPU branch forced. JAX interprets the TPU's kernel on the CPU."""

import functools
import warnings
from unittest import mock

import numpy as np
import pytest
from support.keras_on_tpu import keras_sees_a_tpu

from tpu_magic import TpuMagicWarning
from tpu_magic.common.process import process_state

pytestmark = pytest.mark.jax

X = np.random.default_rng(0).normal(size=(1, 128, 4)).astype("float32")


@pytest.fixture
def keras(runtime, monkeypatch):
    import keras
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    interpreted = functools.partial(splash.make_splash_mha, interpret=True)
    monkeypatch.setattr(splash, "make_splash_mha", interpreted)
    monkeypatch.setitem(process_state(), "said", set())
    return keras


def attend(layer):
    """As one compiled function, which is quicker than an operation at a time."""
    import jax

    return np.asarray(jax.jit(lambda x: layer(x, x))(X))


def new_layer(keras):
    keras.utils.set_random_seed(0)
    layer = keras.layers.MultiHeadAttention(1, 128)
    layer.build(X.shape, X.shape)
    return layer


def test_attention_is_right_in_the_scope_and_that_is_said_once(runtime, keras):
    older = new_layer(keras)
    expected = attend(older)
    with keras_sees_a_tpu():
        # Once Keras has mended its fault this fails, and the correction can go.
        assert np.abs(attend(older) - expected).max() > 1e-2
        with pytest.warns(TpuMagicWarning, match="Flash attention") as said, runtime.scope():  # noqa: PT031
            keras.backend.clear_session(free_memory=False)
            newer = new_layer(keras)
            np.testing.assert_allclose(attend(newer), expected, atol=1e-5)
            np.testing.assert_allclose(attend(older), expected, atol=1e-5)
        np.testing.assert_allclose(attend(newer), expected, atol=1e-5)
    assert [each.category for each in said].count(TpuMagicWarning) == 1


def test_attention_is_right_in_a_workers_trial(keras, tmp_path):
    """The worker's own program, in this process. It starts from the settings of the notebook."""
    from tpu_magic.cluster.output import OutputSettings
    from tpu_magic.cluster.pickling import pack_function
    from tpu_magic.data.splits import ScanData, Splits
    from tpu_magic.evaluation.parallel import _serve
    from tpu_magic.evaluation.runner import Evaluation, Setup

    expected, x = attend(new_layer(keras)), X

    def model(*call):
        import jax
        import keras

        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        layer = keras.layers.MultiHeadAttention(1, 128)
        layer.build(x.shape, x.shape)
        return {"val_loss": float(np.abs(jax.jit(lambda x: layer(x, x))(x) - expected).max())}

    splits = Splits(ScanData(X, None, None, None, None), [])
    setup = Setup(model=model, splits=splits, choices={"objects": []})
    shared = pack_function(model, "model", data=setup), OutputSettings.current()
    folders = {"folder": tmp_path / "own", "progress_folder": tmp_path / "progress"}
    evaluation = Evaluation(key=0, trial=0, params={}, seed=0, **folders)
    requests = []

    def ask(request):
        if hasattr(request, "devices"):
            return evaluation
        if hasattr(request, "outcome"):
            requests.append(request)
            raise EOFError  # In place of being killed.
        return None

    with keras_sees_a_tpu(), warnings.catch_warnings(), pytest.raises(EOFError):
        _serve(*shared, mock.Mock(ask=ask))
    result = requests[0].outcome.result
    assert result.metrics["val_loss"] < 1e-5
    assert any("Flash attention is turned off" in notice for notice in result.notices)


def test_nothing_is_said_without_attention_or_changed_without_a_tpu(runtime, keras):
    with warnings.catch_warnings():
        warnings.simplefilter("error", TpuMagicWarning)
        with keras_sees_a_tpu(), runtime.scope():
            keras.layers.Dense(1)(X)
        with runtime.scope():
            attend(new_layer(keras))
            assert keras.config.is_flash_attention_enabled() is None


@pytest.mark.filterwarnings("ignore:Flash attention")
def test_a_soft_cap_still_applies(runtime, keras):
    import jax

    query, (key, value) = 3 * X.reshape(1, 64, 2, 4)[:, :5], X.reshape(2, 1, 64, 1, 4)[:, :, :5]
    mask = np.arange(5) != 2
    scores = 2 * np.tanh(np.einsum("tnh,sh->nts", query[0], key[0, :, 0]) / 2 / 2)
    weights = np.exp(scores) * np.tri(5) * mask
    expected = np.einsum("nts,sh->tnh", weights / weights.sum(-1, keepdims=True), value[0, :, 0])
    options = {"mask": mask, "is_causal": True, "attn_logits_soft_cap": 2.0}
    capped = jax.jit(functools.partial(keras.ops.dot_product_attention, **options))
    with keras_sees_a_tpu(), runtime.scope():
        np.testing.assert_allclose(capped(query, key, value)[0], expected, atol=1e-5)
