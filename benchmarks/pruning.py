"""How often each pruner keeps the best setting, and how much training it takes, on real curves.

    python benchmarks/pruning.py CURVES.npz [--scans 10] [--settings 128]

Each array of the file has a row of validation losses for each setting of one task. A scan draws
some rows, and its model function reports their losses step by step.
"""

import argparse
import os
import tempfile
import warnings

import numpy as np

import tpu_magic

PRUNERS = ["halving", "median", "hyperband"]


def replay(curves, prune, seed):
    """Whether the scan's winner has the lowest last loss, and the share of the steps that ran."""
    steps = []

    def model(x_train, y_train, x_val, y_val, params):
        for step, loss in enumerate(curves[params["row"]], 1):
            steps.append(step)
            tpu_magic.trial().report(loss, step)
        return {"val_loss": loss}

    with tempfile.TemporaryDirectory() as directory:
        best = tpu_magic.scan(
            *(np.zeros((4, 1)), None, {"row": range(len(curves))}, model, "pruning"),
            prune=prune,
            seed=seed,
            together=1,
            directory=directory,
            save_weights=False,
            disable_progress_bar=True,
        ).best_params["row"]
    return curves[best, -1] == curves[:, -1].min(), len(steps) / curves.size


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("curves")
    parser.add_argument("--scans", type=int, default=10, help="of each task")
    parser.add_argument("--settings", type=int, default=128)
    parser.add_argument("--pruners", nargs="+", choices=PRUNERS, default=PRUNERS)
    options = parser.parse_args()
    os.environ.setdefault("KERAS_BACKEND", "jax")
    warnings.simplefilter("ignore", tpu_magic.TpuMagicWarning)
    random = np.random.default_rng(0)
    samples = [
        random.choice(task, options.settings, replace=False)
        for task in np.load(options.curves).values()
        for _ in range(options.scans)
    ]
    print(f"| `prune` | Finds the best, of {len(samples)} scans | Steps used |\n|---|--:|--:|")
    for prune in options.pruners:
        found, used = np.mean([replay(each, prune, n) for n, each in enumerate(samples)], axis=0)
        print(f'| `"{prune}"` | {found:.0%} | {used:.1%} |', flush=True)


if __name__ == "__main__":
    main()
