"""KerasHub's backbones, frozen or with LoRA, against plain Keras. And a real one, by name."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from keras import layers
from support.examples import cells_of, cells_of_page
from support.fitting import assert_close, on, outcome, seeded
from support.frozen import X, Y, head_on, least_work_of_a_front, rows_through_fronts
from support.kernel import Kernel

import tpu_magic

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("runtime")]

TESTS = Path(__file__).parents[1]
RESNET = "timm/resnet18.a1_in1k"
TOKENS = np.random.default_rng(0).integers(1, 20, (28, 6))
TEXT = {"token_ids": TOKENS, "padding_mask": (TOKENS > 3) | (np.arange(6) == 0)}


def loaded(backbone):
    """With the same weights each time."""
    seeded(backbone)
    backbone.trainable = False
    return backbone


def reader(dropout=0.0, rank=None, rate=0.1):
    backbone = keras_hub.models.DistilBertBackbone(20, 2, 2, 8, 16, dropout, 6)
    loaded(backbone)
    if rank:
        backbone.enable_lora(rank)
    model = keras.Model(backbone.input, layers.Dense(3, "softmax")(backbone.output[:, 0]))
    model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
    return seeded(model)


def rows_of(x, rows):
    return keras.tree.map_structure(lambda array: array[rows], x)


def train(model, x):
    validation = rows_of(x, slice(20, None)), Y[20:]
    options = {"validation_data": validation, "shuffle": False, "verbose": 0}
    return outcome(model, model.fit(rows_of(x, slice(20)), Y[:20], 8, 2, **options))


def test_a_frozen_text_encoder_runs_once_a_row(runtime):
    expected = train(reader(), TEXT)
    for replicas in (1, runtime.replicas):
        with rows_through_fronts() as rows, on(replicas):
            assert_close(train(reader(), TEXT), expected)
        assert rows == [(20, [(8,)]), (8, [(8,)])]  # Only the first token's features.


def test_dropout_in_a_frozen_text_encoder_is_named_once_in_a_scan():
    def function(x_train, y_train, x_val, y_val, params):
        model = reader(dropout=0.1, rate=params["rate"])
        return model.fit(x_train, y_train, 8, validation_data=(x_val, y_val), verbose=0), model

    data = {"x_val": rows_of(TEXT, slice(8)), "y_val": Y[:8], "disable_progress_bar": True}
    with rows_through_fronts(), pytest.warns(tpu_magic.TpuMagicWarning) as caught:
        tpu_magic.scan(
            rows_of(TEXT, slice(16)), Y[:16], {"rate": [0.1, 0.2]}, function, "a", **data
        )
    assert sum("build the base without dropout" in str(each.message) for each in caught) == 1


def test_trials_with_lora_share_their_base(monkeypatch):
    monkeypatch.setattr("tpu_magic.fitting.on_jax.frozen.MIN_BYTES", 0)
    monkeypatch.setattr("tpu_magic.fitting.on_jax.frozen._MIN_LENT_BYTES", 0)

    def function(x_train, y_train, x_val, y_val, params):
        model = reader(rank=2, rate=params["rate"])
        options = {"validation_data": (x_val, y_val), "shuffle": False, "verbose": 0}
        return model.fit(x_train, y_train, 8, 2, **options), model

    x, x_val, rates = rows_of(TEXT, slice(16)), rows_of(TEXT, slice(20, None)), [0.1, 0.3]
    scan = tpu_magic.scan(x, Y[:16], {"rate": rates}, function, "a", x_val=x_val, y_val=Y[20:])
    assert scan.details["together"] == 2
    expected = [function(x, Y[:16], x_val, Y[20:], {"rate": rate})[0].history for rate in rates]
    assert_close(scan.round_history, expected)


def small_resnet():
    base = loaded(keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block"))
    base.set_weights([0.2 * w if w.ndim > 1 else w for w in base.get_weights()])
    return base


def scan_of_heads(name):
    """On a global base, with folds and each one's best epoch."""
    base = small_resnet()

    def function(x_train, y_train, x_val, y_val, params):
        def kill(epoch, logs):
            if epoch == 2 and os.environ.get("_KILL_IN") == str(tpu_magic.trial().number):
                os.kill(os.getpid(), signal.SIGKILL)

        model = head_on(base, layers.Flatten(), layers.Dropout(0.2), rate=params["rate"])
        options = {"callbacks": [keras.callbacks.LambdaCallback(kill)], "verbose": 0}
        return model.fit(x_train, y_train, 7, 4, validation_data=(x_val, y_val), **options), model

    options = {"cv": 2, "keep": "best", "seed": 0}
    return tpu_magic.scan(X, Y, {"rate": [0.001, 0.01]}, function, name, **options)


_KILLED = """
import runpy, sys
import tpu_magic
from tpu_magic.evaluation.progress import saving

tpu_magic.connect(emulate=int(sys.argv[2]))
saving.SECONDS_BETWEEN_SAVES, saving.LARGEST_SHARE_OF_TIME = 0, float("inf")
runpy.run_path(sys.argv[1], run_name=sys.argv[3])["scan_of_heads"]("killed")
"""


@pytest.mark.slow
def test_a_killed_scan_of_heads_ends_as_one_whose_steps_run_whole(runtime):
    paths = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-c", _KILLED, __file__, str(runtime.replicas), __name__]
    child = subprocess.run(command, env=os.environ | {"_KILL_IN": "1", "PYTHONPATH": paths})
    assert child.returncode == -signal.SIGKILL
    with rows_through_fronts() as rows:
        with pytest.warns(tpu_magic.TpuMagicWarning, match="goes on after epoch 2"):
            resumed = scan_of_heads("killed")
        assert [count for count, _ in rows] == [len(X)]
    with least_work_of_a_front(np.inf):
        whole = scan_of_heads("whole")
    assert resumed.details["together"] > 1
    assert_close(resumed.round_history, whole.round_history)
    assert_close(*(scan.best_model().get_weights() for scan in (resumed, whole)))


@pytest.fixture(scope="module")
def resnet():
    """The preset's name, once its files are at hand."""
    try:
        for name in ("config.json", "model.safetensors"):
            hf_hub_download(RESNET, name)
    except Exception as error:
        pytest.skip(f"{RESNET} cannot be downloaded: {type(error).__name__}: {error}")
    return f"hf://{RESNET}"


@pytest.mark.download
def test_a_head_on_a_real_resnet_gets_plain_keras_s_numbers(resnet):
    base = keras_hub.models.Backbone.from_preset(resnet)
    base.trainable = False
    images = np.kron(X, np.ones((1, 4, 4, 1), "float32"))

    def run():
        head = [layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax", False, "zeros")]
        model = keras.Sequential([keras.Input(images.shape[1:]), base, *head])
        model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
        options = {"validation_data": (images[20:], Y[20:]), "shuffle": False, "verbose": 0}
        return model.fit(images[:16], Y[:16], 8, 2, **options).history, head[-1].get_weights()

    expected = run()
    with rows_through_fronts() as rows, on(1):
        assert_close(run(), expected)
    assert rows == [(16, [(1, 1, 512)]), (8, [(1, 1, 512)])]


IMAGES = """
import keras, keras_hub, numpy as np, talos
from sklearn.datasets import load_digits

digits = load_digits()
images = np.kron(digits.images[:384, :, :, None] / 4 - 2, np.ones((4, 4, 3)))
labels = digits.target[:384]
"""


@pytest.fixture(scope="module")
def kernel():
    """With no backend chosen, as a new user's has none."""
    with Kernel(env={"HF_HUB_CACHE": constants.HF_HUB_CACHE, "KERAS_BACKEND": None}) as kernel:
        yield kernel


@pytest.mark.download
@pytest.mark.usefixtures("resnet")
def test_the_manual_s_recipes_for_images(kernel):
    set_up, heads, unfreezing, _ = cells_of_page("docs/fine-tuning.md")
    text = "".join(kernel.check(source).text for source in (set_up, IMAGES, heads))
    assert kernel.value("keras.backend.backend()") == "jax"
    assert kernel.value("scan.details['together']") > 1
    kernel.check("%%tpu\nscan.best_model().save('digits.keras')")
    kernel.check("whole = keras.saving.load_model('digits.keras')")
    assert kernel.value("np.mean(np.argmax(whole(images[:64]), 1) == labels[:64])") > 0.6

    text += kernel.check(unfreezing).text
    assert kernel.value("list(scan.data['status'])") == ["completed"] * 4
    assert kernel.value("len(model.trainable_weights)") > 2
    assert "Warning:" not in text


@pytest.mark.download
@pytest.mark.usefixtures("resnet")
def test_the_notebook(kernel):
    kernel.check("%reset -f")
    text = "".join(kernel.check(source).text for source in cells_of("fine_tuning"))
    assert kernel.value("list(scan.data['status'])") == ["completed"] * 4
    assert kernel.value("scan.details['together']") > 1
    assert kernel.value("len(model.trainable_weights)") == 5
    assert kernel.value("accuracy") > 0.85
    assert "Warning:" not in text
