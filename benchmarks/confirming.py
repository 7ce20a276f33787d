"""How much worse the chosen setting is than the best one, with and without `confirm`.

    python benchmarks/confirming.py [--scans 200] [--splits 60] [--truth 35]

Every setting is first trained on many random splits, in real scans. Some of those give each
setting's true loss, and the others stand in for the trainings of many simulated scans. The
simulation picks its winners with the product's own comparison.
"""

import argparse
import os
import tempfile
import warnings

import numpy as np
from sklearn import datasets
from sklearn.model_selection import ShuffleSplit

import tpu_magic
from tpu_magic.search.confirmation import compare
from tpu_magic.search.folds import CONFIRMING_EVALUATIONS
from tpu_magic.storage import Ranking

PARAMS = {"lr": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1], "dropout": [0.1, 0.5], "l2": [1e-5, 1e-2]}
SETTINGS = 24
FINALISTS = 5
# A plain scan with as much training as `confirm=5` needs: 120 evaluations against 124.
SAME_TRAINING = (SETTINGS + FINALISTS * CONFIRMING_EVALUATIONS) // SETTINGS
DATA = {
    "breast cancer": datasets.load_breast_cancer,
    "wine": datasets.load_wine,
    "iris": datasets.load_iris,
}


def model(x_train, y_train, x_val, y_val, params):
    import keras

    net = keras.Sequential(
        [
            keras.Input(x_train.shape[1:]),
            keras.layers.Dense(16, "relu", kernel_regularizer=keras.regularizers.L2(params["l2"])),
            keras.layers.Dropout(params["dropout"]),
            keras.layers.Dense(3, "softmax"),
        ]
    )
    # The score leaves out the penalty, which would differ between the settings.
    score = keras.metrics.SparseCategoricalCrossentropy(name="crossentropy")
    net.compile(
        keras.optimizers.Adam(params["lr"]), "sparse_categorical_crossentropy", metrics=[score]
    )
    options = {"epochs": 20, "validation_freq": 20, "verbose": 0}
    return net.fit(x_train, y_train, validation_data=(x_val, y_val), **options), net


def losses(load, splits):
    """A row for each setting, and a column for each split."""
    x, y = load(return_X_y=True)
    x = ((x - x.mean(0)) / x.std(0)).astype("float32")
    with tempfile.TemporaryDirectory() as directory:
        result = tpu_magic.scan(
            *(x, y, PARAMS, model, "confirming"),
            cv=ShuffleSplit(splits, test_size=0.3),
            metric="val_crossentropy",
            seed=0,
            directory=directory,
            save_weights=False,
            disable_progress_bar=True,
        )
    return result.folds.pivot(index="trial", columns="fold", values="val_crossentropy").to_numpy()


def regrets(table, truth_splits, random):
    """Of one simulated scan, by each of the three ways to choose."""
    table = random.permutation(table, axis=1)
    truth, pool = table[:, :truth_splits].mean(1), table[:, truth_splits:]
    finalists = np.argsort(pool[:, 0])[:FINALISTS]
    scores = {n: pool[n, 1 : 1 + CONFIRMING_EVALUATIONS] for n in finalists}
    winners = [
        finalists[0],
        pool[:, :SAME_TRAINING].mean(1).argmin(),
        compare(Ranking(), scores, list(range(CONFIRMING_EVALUATIONS)), 3 / 7).ranking[0],
    ]
    return truth[winners] - truth.min(), truth.min()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scans", type=int, default=200)
    parser.add_argument("--splits", type=int, default=60)
    parser.add_argument("--truth", type=int, default=35, help="splits that give the true loss")
    options = parser.parse_args()
    if options.splits - options.truth <= CONFIRMING_EVALUATIONS:
        parser.error(f"--splits must exceed --truth by more than {CONFIRMING_EVALUATIONS}")
    os.environ.setdefault("KERAS_BACKEND", "jax")
    warnings.simplefilter("ignore", tpu_magic.TpuMagicWarning)

    print(
        "| Data | Best setting's loss | Excess: one split | Mean of 5 splits, as much training "
        "| `confirm=5` | `confirm=5` / one split |\n|---|---:|---:|---:|---:|---:|"
    )
    for name, load in DATA.items():
        table, random = losses(load, options.splits), np.random.default_rng(0)
        scans = [regrets(table, options.truth, random) for _ in range(options.scans)]
        plain, longer, confirmed = np.mean([excess for excess, _ in scans], axis=0)
        best = np.mean([loss for _, loss in scans])
        print(
            f"| {name} | {best:.4f} | {plain:.4f} | {longer:.4f} | {confirmed:.4f} "
            f"| {confirmed / plain:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
