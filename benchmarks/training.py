"""What `train` costs to start, and from how many steps on its workers pay off.

    python benchmarks/training.py [--workers N] [--parameter-servers N]

Each training runs in a fresh process that is limited to its number of cores, so that a core stands
in for a machine. It needs Linux.
"""

import argparse
import io
import json
import math
import os
import platform
import time
from contextlib import redirect_stdout
from itertools import pairwise
from statistics import median

from fresh import in_fresh_process

EPOCHS = 4
MODELS = {
    "small": {"filters": 8, "length": 16, "batch": 64, "steps": 100},
    "large": {"filters": 128, "length": 128, "batch": 128, "steps": 8},
}


class EpochEnds(io.StringIO):
    """Notes the moment at which `train` prints each epoch's line."""

    def __init__(self, moments):
        super().__init__()
        self.moments = moments

    def write(self, text):
        if text.startswith("Epoch"):
            self.moments.append(time.perf_counter())
        return len(text)


def time_training(name, cores, options):
    """In the fresh process: the seconds of a step, and those of all the rest of the call."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    import keras
    import numpy as np

    from tpu_magic import train, windows

    filters, length, batch, steps = MODELS[name].values()
    x, y = windows(np.sin(np.arange(batch * steps + length, dtype="float32") / 9)[:, None], length)

    def build():
        body = [keras.layers.Conv1D(filters, 3, activation="relu") for _ in range(3)]
        head = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((length, 1)), *body, *head])
        model.compile("adam", "mse")
        return model

    ends = []
    start = time.perf_counter()
    if options is None:
        clock = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: ends.append(time.perf_counter())
        )
        model = build()
        model.fit(x, y, batch, EPOCHS, verbose=0, callbacks=[clock])
    else:
        with redirect_stdout(EpochEnds(ends)):
            _, model = train(build, x, y, epochs=EPOCHS, batch_size=batch, **options)
    total = time.perf_counter() - start
    assert int(model.optimizer.iterations.numpy()) == EPOCHS * steps
    epoch = median(b - a for a, b in pairwise(ends))  # Not the first, which compiles.
    return {"step": epoch / steps, "fixed": total - EPOCHS * epoch}


def measure(name, cores, options=None):
    return in_fresh_process(__file__, name, cores, options)


def break_even(alone, together):
    saved = alone["step"] - together["step"]
    if saved <= 0.05 * alone["step"]:
        return "never (under 5% gained a step)"
    steps = max(1, math.ceil((together["fixed"] - alone["fixed"]) / saved))
    return f"{steps:,} steps ({alone['fixed'] + steps * alone['step']:.0f} s on one core)"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--parameter-servers", type=int, default=0)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    if child := options.pop("child"):
        print("\n" + json.dumps(time_training(*json.loads(child))))
        return
    workers, servers = options.values()
    if not 1 < workers <= len(os.sched_getaffinity(0)):
        parser.error("--workers must be at least 2, and at most the number of cores")
    backend = os.environ.setdefault("KERAS_BACKEND", "tensorflow" if servers else "jax")
    print(f"{workers} workers, {servers} parameter servers, {backend}, {platform.machine()} CPU\n")
    print(
        f"| Model | Extra start-up | Step, `fit` on 1 core | Step, `fit` on {workers} cores "
        f"| Step, `train` on {workers} cores | Workers beat 1 core from |"
    )
    print("|---|---|---|---|---|---|")
    for name, model in MODELS.items():
        runs = [measure(name, 1), measure(name, workers), measure(name, workers, options)]
        alone, _, together = runs
        cells = [
            "3 Conv1D({filters}), {length} time steps, batch {batch}".format(**model),
            f"{together['fixed'] - alone['fixed']:.1f} s",
            *(f"{1000 * run['step']:.1f} ms" for run in runs),
            break_even(alone, together),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
