"""What workers cost to start, and from how many trials on they pay off.

    python benchmarks/workers.py [--workers N] [--trials N]

Each scan runs in a fresh process, so none inherits another's imports or compiled programs.
"""

import argparse
import json
import math
import os
import platform
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import mean

from fresh import in_fresh_process

EPOCHS = {"short": 5, "long": 150}


def digits_model(x_train, y_train, x_val, y_val, params):
    import keras

    with open(os.environ["TRIAL_STARTS"], "a") as file:
        print(os.getpid(), time.time(), file=file)
    layers = keras.layers
    model = keras.Sequential([keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(params["rate"]), loss)
    history = model.fit(
        x_train,
        y_train,
        validation_data=(x_val, y_val),
        batch_size=16,
        epochs=params["epochs"],
        verbose=0,
    )
    return history, model


def time_scan(workers, trials, epochs):
    """In the fresh process: the seconds of the whole call, and those that a further trial adds."""
    import keras  # noqa: F401  (A notebook has imported it before the scan.)
    from sklearn.datasets import load_digits

    from tpu_magic import scan

    x, y = load_digits(return_X_y=True)
    params = {"rate": [0.001 * (n + 1) for n in range(trials)], "epochs": [epochs]}
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "starts")
        os.environ["TRIAL_STARTS"] = str(log)
        start = time.perf_counter()
        result = scan(
            x / 16, y, params, digits_model, "w", seed=0, directory=directory, workers=workers
        )
        total = time.perf_counter() - start
        starts = defaultdict(list)
        for process, moment in map(str.split, log.read_text().splitlines()):
            starts[process].append(float(moment))
    assert list(result.data.status) == ["completed"] * trials
    # From start to start, which counts saving and transport. A process's first trial compiles.
    gaps = [b - a for moments in starts.values() for a, b in pairwise(moments[1:])]
    return total, mean(gaps) / len(starts)


def measure(workers, trials, epochs):
    total, pace = in_fresh_process(__file__, workers, trials, epochs)
    return {"total": total, "pace": pace, "fixed": total - trials * pace}


def break_even(alone, parallel):
    saved = alone["pace"] - parallel["pace"]
    if saved <= 0.05 * alone["pace"]:
        return "never (under 5% gained a trial)"
    trials = max(1, math.ceil((parallel["fixed"] - alone["fixed"]) / saved))
    return f"{trials} trials ({alone['fixed'] + trials * alone['pace']:.0f} s in one process)"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print("\n" + json.dumps(time_scan(*json.loads(options.child))))
        return
    if options.trials < 3 * options.workers:
        parser.error("--trials must be at least three times --workers")
    backend = os.environ.setdefault("KERAS_BACKEND", "jax")
    print(
        f"{options.trials} trials, {options.workers} workers, {backend}, "
        f"{len(os.sched_getaffinity(0))} {platform.machine()} CPU cores\n"
    )
    print(
        "| Trials | Scan, alone | Scan, workers | Extra start-up "
        "| A further trial, alone | A further trial, workers | Workers pay off from |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, epochs in EPOCHS.items():
        alone = measure(None, options.trials, epochs)
        parallel = measure(options.workers, options.trials, epochs)
        print(
            f"| {name}, {epochs} epochs | {alone['total']:.1f} s | {parallel['total']:.1f} s "
            f"| {parallel['fixed'] - alone['fixed']:.1f} s | {alone['pace']:.2f} s "
            f"| {parallel['pace']:.2f} s | {break_even(alone, parallel)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
