"""`%%tpu_scan --workers 2` in a real kernel."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.kernel import Kernel
from support.ray_env import descendants, loopback_only, no_process_left, running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.once]

SETUP = """
%load_ext tpu_magic
import os, time
import keras, numpy as np, talos

x = np.random.default_rng(0).normal(size=(48, 3)).astype("float32")
y = x.sum(axis=1, keepdims=True)

class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x

@keras.saving.register_keras_serializable("notebook")
class Halve(keras.layers.Layer):
    def call(self, x):
        return x / 2

class Unlucky(Exception):
    pass

def regression(x_train, y_train, x_val, y_val, params):
    with open("started", "a") as file:
        print(params["rate"], os.getpid(), file=file)
    if params["rate"] < 0:
        raise Unlucky("a negative rate")
    while params["rate"] > 0.05 and os.path.exists("hold"):
        time.sleep(0.05)
    model = keras.Sequential([keras.Input((3,)), Twice(), keras.layers.Dense(1), Halve()])
    model.compile(keras.optimizers.SGD(params["rate"]), "mse")
    return model.fit(x_train, y_train, validation_data=(x_val, y_val), epochs=2, verbose=0), model
"""

SCAN = """%%tpu_scan --workers 2
result = talos.Scan(x, y, params={{"rate": {}}}, model=regression, experiment_name="e",
                    x_val=x, y_val=y)
"""
ON_ONE = SCAN.replace("--workers 2", "--workers 1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    with loopback_only(), Kernel(cwd=folder) as kernel:
        kernel.check(SETUP)
        yield kernel


def started(folder):
    path = Path(folder, "started")
    lines = path.read_text().splitlines() if path.exists() else []
    return sorted((float(rate), int(pid)) for rate, pid in map(str.split, lines))


def test_an_interrupted_scan_resumes_and_its_model_has_the_notebooks_layers(kernel, folder):
    cell = SCAN.format([0.01, 0.02, 0.1, 0.2])
    (folder / "hold").touch()
    with no_process_left(kernel.pid):
        kernel.start(cell)
        wait_until(lambda: len(started(folder)) == 4, "two trials to end and two to start")
        kernel.interrupt()
        assert kernel.wait().error.startswith("KeyboardInterrupt")

    (folder / "hold").unlink()
    with no_process_left(kernel.pid):
        assert "2 Ray workers" in kernel.check(cell).text
    assert [rate for rate, _ in started(folder)] == [0.01, 0.02, 0.1, 0.1, 0.2, 0.2]
    assert kernel.value("list(result.data.status)") == ["completed"] * 4
    loss = kernel.value("float(np.mean((result.best_model().predict(x, verbose=0) - y) ** 2))")
    assert loss == pytest.approx(kernel.value("result.data.val_loss.min()"), rel=1e-3)

    assert kernel.value("Twice.call.__globals__ is globals()"), "The class was overwritten"

    # With nothing left to run, Ray is not needed.
    kernel.check("import ray; real_init, ray.init = ray.init, None")
    kernel.check(cell)
    kernel.check("ray.init = real_init")


def test_the_notebooks_own_error_comes_back_and_leaves_no_process(kernel):
    with no_process_left(kernel.pid):
        cell = kernel.run(ON_ONE.format([-1, -2, -3, -4]).replace('"e"', '"failing"'))
    assert cell.error == "Unlucky: a negative rate"
    assert 'in regression\n    raise Unlucky("a negative rate")' in cell.text


def test_a_kernel_that_dies_takes_its_workers_with_it(kernel, folder):
    (folder / "hold").touch()
    kernel.start(ON_ONE.format([0.3]))
    worker = psutil.Process(wait_until(lambda: dict(started(folder)).get(0.3), "the trial"))
    processes = descendants(kernel.pid)
    os.kill(kernel.pid, signal.SIGKILL)
    try:
        wait_until(lambda: not running([worker]), "the worker to end", 90)
    finally:
        for process in processes:  # Two of Ray's idle agents take a minute to notice.
            with suppress(psutil.NoSuchProcess):
                process.kill()
