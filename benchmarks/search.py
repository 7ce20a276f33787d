"""How many epochs TPE with pruning needs to reach the best score of 100 random trials on digits.

python benchmarks/search.py [--seeds 5] [--random-trials 100] [--prune halving]
"""

import argparse
import math
import statistics
import tempfile
import warnings

import numpy as np
from sklearn.datasets import load_digits

import tpu_magic

EPOCHS = 20
PARAMS = {
    "lr": np.geomspace(1e-4, 1e-1, 10).tolist(),
    "dropout": [0.0, 0.1, 0.2, 0.3, 0.5, 0.7],
    "weight_decay": [1e-4, 1e-3, 1e-2, 0.1, 0.3, 1.0],
    "units": [16, 32, 64, 128],
}


def digits_model(x_train, y_train, x_val, y_val, params):
    import keras

    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(params["units"], activation="relu"),
            keras.layers.Dropout(params["dropout"]),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.AdamW(params["lr"], weight_decay=params["weight_decay"])
    model.compile(optimizer, "sparse_categorical_crossentropy")
    history = model.fit(
        x_train, y_train, validation_data=(x_val, y_val), batch_size=32, epochs=EPOCHS, verbose=0
    )
    return history, model


def run(seed, **options):
    """A scan in a folder of its own, so that no search gets another's trials for free."""
    x, y = load_digits(return_X_y=True)
    with tempfile.TemporaryDirectory() as directory:
        options |= {"directory": directory, "save_weights": False, "disable_progress_bar": True}
        return tpu_magic.scan(x / 16, y, PARAMS, digits_model, "digits", seed=seed, **options).data


def epochs_to_reach(table, target):
    """The epochs of all trials, pruned ones included, until a completed one is as good."""
    reached = (table["status"] == "completed") & (table["val_loss"] <= target)
    return table["round_epochs"].cumsum()[reached].min() if reached.any() else math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--random-trials", type=int, default=100)
    parser.add_argument("--prune", default="halving", choices=["halving", "median", "hyperband"])
    options = parser.parse_args()
    warnings.simplefilter("ignore", tpu_magic.TpuMagicWarning)
    budget = options.random_trials * EPOCHS

    print(f"{math.prod(map(len, PARAMS.values())):,} points; random search gets {budget:,} epochs.")
    print(
        "\n| Seed | Random's best val_loss | Epochs until random found it | TPE trials "
        "| TPE epochs | Share of random's budget |\n|---|---|---|---|---|---|"
    )
    shares = []
    for seed in range(options.seeds):
        blind = run(seed, search="random", round_limit=options.random_trials)
        target = blind["val_loss"].min()
        guided = run(
            seed,
            search="tpe",
            prune=options.prune,
            round_limit=10 * options.random_trials,  # A pruned trial takes few epochs.
            performance_target=["val_loss", target, True],
        )
        epochs = epochs_to_reach(guided, target)
        shares.append(epochs / budget)
        spent, share = epochs, f"{shares[-1]:.2f}"
        if epochs == math.inf:
            spent, share = f"not within {guided['round_epochs'].sum()}", "missed"
        print(
            f"| {seed} | {target:.4f} | {epochs_to_reach(blind, target)} | {len(guided)} "
            f"| {spent} | {share} |",
            flush=True,
        )
    print(f"\nMedian share: {statistics.median(shares):.2f}.")


if __name__ == "__main__":
    main()
