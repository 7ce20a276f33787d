"""What a scan costs for each trial beside training, and whether memory grows with trials.

python benchmarks/bookkeeping.py [--trials 2000] [--gigabytes 2] [--search-trials 3000]
                                 [--real-trials 600]
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import numpy as np
import psutil
from workloads import WORKLOADS

import tpu_magic

FIRST_TRIAL = 20


def quiet_scan(*arguments, **options):
    """With the progress view on, because drawing it is part of the cost."""
    with (
        tempfile.TemporaryDirectory() as directory,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        return tpu_magic.scan(*arguments, "benchmark", directory=directory, seed=0, **options)


def time_bookkeeping(trials, gigabytes):
    """The model function does nothing, so the time from one call to the next is all ours."""
    calls = []
    names = ("loss", "accuracy", "val_loss", "val_accuracy")

    def model(x_train, y_train, x_val, y_val, params):
        calls.append(time.perf_counter())
        return {name: np.random.rand(20).tolist() for name in names}, None

    x = np.ones((max(100, int(gigabytes * 2**30) // 4096), 1024), "float32")
    params = {"a": list(range(trials)), "b": ["relu"], "c": [0.5]}
    start = time.perf_counter()
    quiet_scan(x, x[:, 0], params, model, x_val=x[:10], y_val=x[:10, 0])
    gaps = np.diff(calls)[FIRST_TRIAL:] * 1000
    early, late = np.array_split(gaps, 4)[::3]
    size = f"{gigabytes:g} GB" if gigabytes else "0.4 MB"
    cells = [f"{statistics.median(part):.2f} / {part.mean():.2f}" for part in (early, late)]
    ratio = statistics.median(late) / statistics.median(early)
    print(f"| {size} | {cells[0]} | {cells[1]} | {ratio:.2f} | {calls[0] - start:.2f} |")


def time_searching(trials):
    """TPE with pruning, on a function that only reports 10 scores."""
    from optuna.distributions import FloatDistribution

    calls = []

    def model(x_train, y_train, x_val, y_val, params):
        calls.append(time.perf_counter())
        loss = (params["a"] - 0.3) ** 2 + params["b"] / 10 + np.random.rand() / 100
        for step in range(10):
            tpu_magic.trial().report(loss + 1 / (1 + step), step)
        return {"val_loss": loss}

    params = {"a": FloatDistribution(0, 1), "b": [1, 2, 3, 4]}
    quiet_scan(
        np.ones(9), np.ones(9), params, model, search="tpe", prune="median", round_limit=trials
    )
    early, late = (calls[count - 1] - calls[0] for count in (trials // 10, trials))
    tenths = [part.mean() * 1000 for part in np.array_split(np.diff(calls), 10)]
    print(
        f"\nTPE with pruning: {trials:,} trials take {late / early:.1f} times as long as the first "
        f"{trials // 10:,}. A trial costs {tenths[1]:.1f} ms in the second tenth, and "
        f"{tenths[-1]:.1f} ms in the last."
    )


def device_bytes():
    if tpu_magic.connect().backend != "jax":
        return float("nan")
    return sum(array.nbytes for array in sys.modules["jax"].live_arrays())


def measure_memory(trials):
    """Real trials with saved models. The highest readings show what waits for a collection."""
    x, y, x_val, y_val, _, digits = WORKLOADS["digits"]()
    readings = []

    def model(*arguments):
        readings.append((psutil.Process().memory_info().rss, device_bytes()))
        return digits(*arguments)

    params = {"units": [64], "dropout": [0.2], "batch_size": [32], "epochs": [2]}
    params["lr"] = np.geomspace(1e-4, 1e-2, trials).tolist()
    gc.collect()
    quiet_scan(x, y, params, model, x_val=x_val, y_val=y_val)
    print("\n| Trials | Highest host memory, MB | Highest device memory, MB |\n|---|---|---|")
    for part in np.array_split(np.arange(trials), 4):
        host, device = np.max(np.array(readings)[part], axis=0) / 2**20
        print(f"| {part[0]} to {part[-1]} | {host:.0f} | {device:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--search-trials", type=int, default=3000)
    parser.add_argument("--real-trials", type=int, default=600)
    options = parser.parse_args()
    warnings.simplefilter("ignore", tpu_magic.TpuMagicWarning)
    tpu_magic.connect()

    print(
        "| x | First quarter, ms a trial (median / mean) | Last quarter | Last / first "
        "| Start-up, s |\n|---|---|---|---|---|"
    )
    for gigabytes in (0, options.gigabytes):
        time_bookkeeping(options.trials, gigabytes)
    time_searching(options.search_trials)
    measure_memory(options.real_trials)


if __name__ == "__main__":
    main()
