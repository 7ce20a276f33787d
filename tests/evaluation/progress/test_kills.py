"""Processes and kernels that are killed in mid-trial."""

import subprocess
import sys

import pytest
from support import killing
from support.kernel import Kernel

pytestmark = pytest.mark.slow

SETUP = """
import os, time
import keras, numpy as np, talos, tpu_magic
from tpu_magic.evaluation.progress import saving as progress

progress.SECONDS_BETWEEN_SAVES, progress.LARGEST_SHARE_OF_TIME = 0, np.inf
x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
base = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
base.set_weights([np.ones((3, 2)), np.zeros(2)])

class Announce(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        place = f"{tpu_magic.trial().number}.{epoch}"
        print("begins", place, flush=True)
        while place == os.environ.get("_HANG_AT"):
            time.sleep(0.05)
"""
SCAN = """%%tpu_scan --seed 0 --keep best
def model(x_train, y_train, x_val, y_val, params):
    net = keras.Sequential([keras.Input((3,)), base, keras.layers.Dropout(0.2)])
    net.compile(keras.optimizers.Adam(params["rate"]), "mse")
    callbacks = [Announce(), keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=1e3)]
    options = {"epochs": 6, "batch_size": 14, "callbacks": callbacks, "verbose": 0}
    return net.fit(x_train, y_train, validation_data=(x_val, y_val), **options), net

NAME = talos.Scan(x, x[:, :2], params={"rate": [0.01, 0.1]}, model=model, experiment_name="NAME")
"""


def begun(cell):
    return [line.split()[1] for line in cell.text.splitlines() if line.startswith("begins")]


def start(kernel):
    kernel.check("%load_ext tpu_magic")
    kernel.check(SETUP)


def test_a_trial_survives_an_interrupt_and_a_killed_kernel(tmp_path):
    scan = SCAN.replace("NAME", "broken")
    with Kernel(env={"_HANG_AT": "1.2"}, cwd=tmp_path) as kernel:
        start(kernel)
        kernel.start(scan)
        kernel.wait_for("begins 1.2")
        kernel.interrupt()
        assert kernel.wait().error.startswith("KeyboardInterrupt")
        kernel.check("os.environ['_HANG_AT'] = '1.4'")
        kernel.start(scan)
        kernel.wait_for("begins 1.4")
        kernel.kill()
    with Kernel(cwd=tmp_path) as kernel:
        start(kernel)
        last = kernel.check(scan)
        assert begun(last) == ["1.4", "1.5"]
        assert "Trial 1 goes on after epoch 4." in last.text
        assert not [output for output in last.outputs if output.get("name") == "stderr"]
        kernel.check(SCAN.replace("NAME", "unbroken"))
        for part in "round_history", "best_model().get_weights()", "best_params":
            assert kernel.value(f"broken.{part}") == kernel.value(f"unbroken.{part}")
        assert kernel.value("broken.best_params") == {"rate": 0.1}
    assert not list(tmp_path.glob("broken/*/progress/*"))


@pytest.mark.once
@pytest.mark.parametrize(("kind", "kills"), [("formula", 46), ("keras", 4), ("stream", 3)])
def test_kills_at_random_moments_lose_nothing_stored(kind, kills):
    # -P, or its neighbours would pass for the libraries that they are named after.
    command = [sys.executable, "-P", killing.__file__, kind, str(kills)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
