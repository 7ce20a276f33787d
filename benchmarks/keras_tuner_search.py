"""One unchanged KerasTuner search of widths, depths and rates, with and without `%%tpu_scan`.

Each runs in IPython in a fresh process, with empty caches. Times run from the start of the process
to its end, imports included. Needs `pip install keras-tuner`.
"""

import argparse
import json
import os
import sys
import tempfile
import time

from fresh import in_fresh_process

SETUP = """
import keras
import keras_tuner
from sklearn.datasets import load_digits

x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")

def build_model(hp):
    model = keras.Sequential([keras.Input((64,))])
    for layer in range(hp.Int("layers", 1, 3)):
        model.add(keras.layers.Dense(hp.Int(f"units_{layer}", 32, 128, step=32), "relu"))
    model.add(keras.layers.Dense(10, "softmax"))
    optimizer = keras.optimizers.Adam(hp.Float("rate", 1e-4, 1e-2, sampling="log"))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model
"""
SEARCH = """
tuner = keras_tuner.RandomSearch(build_model, objective="val_accuracy", max_trials=20, seed=1)
tuner.search(x, y, epochs=30, validation_split=0.2, verbose=0)
"""
WAYS = {
    "plain": [SETUP, SEARCH],
    "magic": ["%load_ext tpu_magic", SETUP, f"%%tpu_scan{SEARCH}"],
}


def child(way: str) -> None:
    from IPython.core.interactiveshell import InteractiveShell

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["IPYTHONDIR"] = folder
        shell = InteractiveShell.instance()
        for cell in WAYS[way]:
            shell.run_cell(cell).raise_error()
    trials = [trial for _, trial in sorted(shell.user_ns["tuner"].oracle.trials.items())]
    print()
    print(json.dumps([[trial.hyperparameters.values, trial.score] for trial in trials]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--backend", choices=["jax", "tensorflow"], default="jax")
    arguments = parser.parse_args()
    os.environ["KERAS_BACKEND"] = arguments.backend
    seconds, tried = {}, {}
    for way in arguments.ways:
        started = time.perf_counter()
        tried[way], scores = zip(*in_fresh_process(__file__, way), strict=True)
        seconds[way] = time.perf_counter() - started
        print(
            f"{way}: {seconds[way]:.1f} s for {len(scores)} trials, with a best accuracy of "
            f"{max(scores):.3f} and a mean of {sum(scores) / len(scores):.3f}"
        )
    if len(seconds) == len(WAYS):
        if tried["plain"] != tried["magic"]:
            sys.exit("The two searches tried different trials.")
        print(f"{seconds['plain'] / seconds['magic']:.1f} times faster, on the same trials")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*json.loads(sys.argv[2]))
    else:
        main()
