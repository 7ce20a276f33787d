"""Kills a scan again and again at random moments: `python -P killing.py KIND KILLS`.

Each scan runs in a forked child, which spares it the imports. The parent starts no backend.
"""

import importlib
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback

import keras
import numpy as np

import tpu_magic
from tpu_magic import storage
from tpu_magic.evaluation.progress import saving as progress

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
STEPS_IN_A_LIFE = 4
EPOCHS = 6
# A scan imports these only when it needs them, which would be anew in each child.
LATE_IMPORTS = (
    "talos.reducers.reduce_run",
    "sklearn.model_selection",
    "tpu_magic.fitting.hook",
    "tpu_magic.backends.on_jax",
    "tpu_magic.evaluation.evaluating",
)


def announce(epoch):
    """Tell the parent what begins. The child waits for its kill before the work can run out."""
    if "_PIPE" in os.environ:
        os.write(int(os.environ["_PIPE"]), f"[{tpu_magic.trial().number}, {epoch}]\n".encode())
        os.environ["_STEPS"] += "."
        if len(os.environ["_STEPS"]) > STEPS_IN_A_LIFE:
            signal.pause()


def formula(x_train, y_train, x_val, y_val, params):
    announce(0)
    return {"val_loss": [9, np.random.rand() + params["a"]]}, None


def network(x_train, y_train, x_val, y_val, params, **options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: announce(epoch))
    options |= {"epochs": EPOCHS, "batch_size": 14, "callbacks": [callback], "verbose": 0}
    return model.fit(x_train, y_train, validation_data=(x_val, y_val), **options), model


def on_an_endless_stream(x_train, y_train, *others):
    batches = itertools.cycle(zip(np.split(x_train, 2), np.split(y_train, 2), strict=True))
    return network(batches, None, *others, steps_per_epoch=2)


def scan(name, kind, kills):
    steps = STEPS_IN_A_LIFE * kills
    model = {"formula": formula, "keras": network, "stream": on_an_endless_stream}[kind]
    trials = steps if kind == "formula" else steps // EPOCHS
    options = {"seed": 0, "together": 1, "disable_progress_bar": True}
    return tpu_magic.scan(X, X[:, :1], {"a": list(range(trials + 1))}, model, name, **options)


def killed_scan(kind, kills, generator):
    """The trials and epochs that it began."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.environ.update(_PIPE=str(writing), _STEPS="")
            scan("killed", kind, kills)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        lines = [pipe.readline() for _ in range(generator.randint(1, STEPS_IN_A_LIFE))]
        time.sleep(generator.uniform(0, 0.003 if kind == "formula" else 0.02))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return [json.loads(line) for line in (*lines, *pipe)]


def main(kind, kills):
    progress.SECONDS_BETWEEN_SAVES, progress.LARGEST_SHARE_OF_TIME = 0, np.inf
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    generator, reached = random.Random(0), [0, 0]
    for _ in range(kills):
        begun = killed_scan(kind, kills, generator)
        assert begun[0] >= reached, f"{begun[0]} ran again after {reached} had begun"
        reached = begun[-1]
        assert len(storage.read_run(storage.find_run("killed")).trials) >= reached[0]
    resumed, unbroken = scan("killed", kind, kills), scan("unbroken", kind, kills)
    assert resumed.details["reused"] >= reached[0] > 0
    assert resumed.round_history == unbroken.round_history
    if kind != "formula":
        np.testing.assert_equal(*(r.best_model().get_weights() for r in (resumed, unbroken)))
    assert not list(resumed.path.glob("progress/*"))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
