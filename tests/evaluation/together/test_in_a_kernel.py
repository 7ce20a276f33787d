"""Training together in a notebook: its output, an interrupt and a kill."""

import re

import pytest
from support.fitting import assert_close
from support.kernel import Kernel

pytestmark = [pytest.mark.jax, pytest.mark.slow]

SETUP = """
%load_ext tpu_magic
import time, keras, numpy as np, talos, tpu_magic
from IPython.display import display
from tpu_magic.evaluation.progress import saving as progress
progress.SECONDS_BETWEEN_SAVES, progress.LARGEST_SHARE_OF_TIME = 0, np.inf
x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
y, UNITS = x.sum(axis=1), [5]

class Slow(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        print(f"epoch {epoch}.")
        time.sleep(0.02)

def net(x_train, y_train, x_val, y_val, params):
    display(f"begin {params['rate']}")
    layers = [keras.layers.Dense(UNITS[0]), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(keras.optimizers.Adam(params["rate"]), "mse")
    history = model.fit(x_train, y_train, 15, 20, 0, [Slow()], validation_data=(x_val, y_val))
    display(f"end {params['rate']}")
    return history, model
"""
SCAN = """%%tpu_scan
scan = talos.Scan(x, y, {{"rate": [0.01, 0.03]}}, net, "{}", val_split=0.25, seed=0)
"""
SCORES = "scan.data[['loss', 'val_loss']].to_numpy()"


def test_it_shows_output_in_order_and_goes_on_after_an_interrupt_and_a_kill(tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        kernel.check(SETUP)
        whole = kernel.check(SCAN.format("whole"))
        assert re.findall(r"'(begin|end) ", whole.text) == ["begin", "end"] * 2
        assert re.findall(r"epoch (\d+)\.", whole.text) == [str(epoch) for epoch in range(20)] * 2
        expected = kernel.value(SCORES)

        kernel.start(SCAN.format("broken"))
        kernel.wait_for("epoch 3.")
        kernel.interrupt()
        assert "KeyboardInterrupt" in kernel.wait().error
        kernel.start(SCAN.format("broken"))
        kernel.wait_for("epoch 10.")
        kernel.kill()

    with Kernel(cwd=tmp_path) as kernel:
        kernel.check(SETUP)
        assert "epoch 5." not in kernel.check(SCAN.format("broken")).text
        assert kernel.value("scan.details['together']") == 2
        assert_close(kernel.value(SCORES), expected)
