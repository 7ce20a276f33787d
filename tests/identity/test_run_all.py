"""Run All in a real kernel, after the last one was killed in the middle of a scan."""

import json

import pytest
from support.kernel import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.once]
CELLS = [
    "%load_ext tpu_magic",
    """%%tpu
import time, keras, numpy as np, talos, zoo
keras.utils.set_random_seed(0)
x = np.random.rand(48, 3).astype("float32"); y = x.sum(1)
base = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)])
stop = keras.callbacks.EarlyStopping(patience=2, min_delta=1e-3)
log = keras.callbacks.CSVLogger(f"log-{time.time()}.csv")
predictions, began = {}, time.time()""",
    """%%tpu_scan --ignore-changes began --together 1
def model(x_train, y_train, x_val, y_val, params):
    print(f"Rate {params['rate']} began after {time.time() - began:.0f} s", flush=True)
    net = keras.Sequential([keras.Input((3,)), base, getattr(zoo, params["head"])()])
    net.compile(keras.optimizers.SGD(params["rate"]), "mse")
    history = net.fit(
        x_train, y_train, validation_data=(x_val, y_val), epochs=2, verbose=0, callbacks=[stop, log]
    )
    predictions[params["rate"]] = net.get_weights()
    time.sleep(60 * (params["rate"] == 0.3 and zoo.hangs()))
    return history, net

params = {"rate": [0.1, 0.2, 0.3], "head": ["linear"]}
scan = talos.Scan(x, y, params, model, "notebook")""",
]
ZOO = """
import os, keras
def linear(): return keras.layers.Dense(1)
def hangs(): return os.path.exists("hang")
"""


def test_only_the_unfinished_trial_runs_and_nothing_warns(tmp_path):
    (tmp_path / "zoo.py").write_text(ZOO)
    (tmp_path / "hang").touch()
    with Kernel(cwd=tmp_path) as kernel:
        for cell in CELLS[:-1]:
            kernel.check(cell)
        kernel.start(CELLS[-1])
        kernel.wait_for("Rate 0.3 began")
    (tmp_path / "hang").unlink()

    with Kernel(cwd=tmp_path) as kernel:
        *_, resumed = map(kernel.check, CELLS)
        assert kernel.value("scan.details['reused'], len(scan.data)") == [2, 3]
        again = kernel.check(CELLS[-1])
        assert kernel.value("scan.details['reused']") == 3
    for cell in resumed, again:
        assert not [output for output in cell.outputs if output.get("name") == "stderr"]
    header = json.loads((tmp_path / "notebook" / "run-001" / "run.json").read_text())
    assert header["source"] == CELLS[-1].split("\n", 1)[1].split("\n\n")[0] + "\n"
