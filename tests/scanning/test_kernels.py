"""A real kernel is interrupted, then killed, and a new one goes on."""

import shutil

import pytest
from support.kernel import Kernel

import tpu_magic

pytestmark = [pytest.mark.slow, pytest.mark.once]

SETUP = """
import os, sys, time
import keras, numpy as np, talos

x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
y = x.sum(axis=1)
GAIN = 2.0

class Gain(keras.layers.Layer):
    def call(self, inputs):
        return inputs * GAIN
"""
SCAN = """%%tpu_scan --directory drive
def model(x_train, y_train, x_val, y_val, params):
    print("training", params["rate"], "on", x_val.sum(), flush=True)
    os.environ["_STARTED"] = str(int(os.environ.get("_STARTED", 0)) + 1)
    while os.environ["_STARTED"] in os.environ.get("_HANG_AT", ""):
        print("hanging", flush=True)
        time.sleep(0.5)
    net = keras.Sequential([keras.Input((3,)), Gain(), keras.layers.Dense(1)])
    net.compile(params["optimizer"](params["rate"]), "mse")
    return net.fit(x_train, y_train, validation_data=(x_val, y_val), epochs=2, verbose=0), net

p = {"rate": [n / 1000 for n in range(1, 50)], "optimizer": [keras.optimizers.SGD]}
scan = talos.Scan(x, y, params=p, model=model, experiment_name="sums", round_limit=4)
"""


def trainings(cell):
    return [line for line in cell.text.splitlines() if line.startswith("training")]


def test_a_scan_survives_an_interrupt_a_kill_and_a_new_machine(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    with Kernel(env={"_HANG_AT": "2 4"}, cwd=old) as kernel:
        kernel.check("%load_ext tpu_magic")
        kernel.check(SETUP)
        kernel.start(SCAN)
        kernel.wait_for("hanging")
        kernel.interrupt()
        first = kernel.wait()
        assert first.error.startswith("KeyboardInterrupt")
        assert "1 finished trial kept" in first.text

        kernel.start(SCAN)
        kernel.wait_for("hanging")
        kernel.kill()
    assert len(tpu_magic.load(old / "drive/sums").data) == 2
    assert list(old.glob("drive/sums/run-001/writer-*"))

    shutil.copytree(old, new)
    with Kernel(cwd=new) as kernel:
        kernel.check("%load_ext tpu_magic")
        kernel.check("import tpu_magic; stored = tpu_magic.load('drive/sums')")
        kernel.check(SETUP)
        kernel.check("assert stored.best_params['optimizer'] is keras.optimizers.SGD")
        kernel.check("stored.best_model(custom_objects={'Gain': Gain})")

        last = kernel.check(SCAN.replace("    net.compile", "    # An edit.\n    net.compile"))
        assert "Reusing 2 finished trials" in last.text
        assert len(trainings(last)) == 2
        assert len({line.partition(" on ")[2] for line in trainings(first) + trainings(last)}) == 1
        rates = kernel.value("scan.data['rate'].tolist()")
        assert len(set(rates)) == 4
        assert [line.split()[1] for line in trainings(first) + trainings(last)] == list(
            map(str, rates)
        )
        kernel.check("assert isinstance(scan.best_model().layers[0], Gain)")
        assert kernel.value("'optuna' in sys.modules") is False
