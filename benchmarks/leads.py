"""How often `confirm` names a lead, on data sets whose truth is known.

    python benchmarks/leads.py [--sets 200]

The target is the sum of two columns and noise, and each setting fits a line to one column. So the
two are exactly as good. For a true lead, one setting's loss is raised by four standard deviations
of the paired differences, which other splits of the same data set measure.
"""

import argparse
import os
import tempfile
import warnings

import numpy as np
from sklearn.model_selection import ShuffleSplit

import tpu_magic

ROWS = 200
LEAD = 4
WAYS = {"`val_split=0.3`": ({}, 0.3), "`cv=5`": ({"cv": 5}, 0.2)}


def line(x_train, y_train, x_val, y_val, params):
    column, handicap = params["setting"]
    seen, unseen = x_train[:, column], x_val[:, column]
    errors = y_val - unseen * (seen @ y_train) / (seen @ seen)
    return {"val_loss": np.mean(errors**2) + handicap}


def paired_deviation(x, y, share):
    gaps = []
    for fit, score in ShuffleSplit(100, test_size=share, random_state=0).split(x):
        data = x[fit], y[fit], x[score], y[score]
        one, other = (line(*data, {"setting": (column, 0)})["val_loss"] for column in (0, 1))
        gaps.append(one - other)
    return float(np.std(gaps, ddof=1))


def leader(x, y, handicap, seed, options):
    """The row of the trial that is called steadily ahead, or None."""
    with tempfile.TemporaryDirectory() as directory:
        table = tpu_magic.scan(
            *(x, y, {"setting": [(0, 0), (1, handicap)]}, line, "leads"),
            confirm=2,
            seed=seed,
            together=1,
            directory=directory,
            save_weights=False,
            disable_progress_bar=True,
            **options,
        ).confirmation
    return None if table["tied"].all() else table["trial"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sets", type=int, default=200)
    sets = parser.parse_args().sets
    os.environ.setdefault("KERAS_BACKEND", "jax")
    warnings.simplefilter("ignore", tpu_magic.TpuMagicWarning)
    print("| Splits | False leads | True leads named |\n|---|--:|--:|")
    for name, (options, share) in WAYS.items():
        false = true = 0
        for seed in range(sets):
            random = np.random.default_rng(seed)
            x = random.normal(size=(ROWS, 2))
            y = x.sum(1) + random.normal(size=ROWS)
            false += leader(x, y, 0, seed, options) is not None
            true += leader(x, y, LEAD * paired_deviation(x, y, share), seed, options) == 0
        print(f"| {name} | {false / sets:.1%} | {true / sets:.1%} |", flush=True)


if __name__ == "__main__":
    main()
