"""Time a scan of 16 heads on a frozen ResNet-18 against computing its features by hand.

Each way runs in a fresh process with empty caches. Its time starts once the base is loaded, and
includes the features. Needs `pip install keras-hub huggingface_hub safetensors`, and downloads the
base from huggingface.co once.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from against import CHECKOUT, export
from fresh import in_fresh_process
from racers import with_keras_tuner
from sklearn.datasets import load_digits
from workloads import _fit, _split

PRESET = "hf://timm/resnet18.a1_in1k"
PARAMS = {
    "units": [64, 128],
    "dropout": [0.1, 0.3],
    "lr": [1e-3, 3e-3, 1e-2, 3e-2],
    "batch_size": [32],
    "epochs": [6],
}


def images() -> tuple[Any, ...]:
    """320 digits as colour images of 32 by 32, scaled as the base expects."""
    digits = load_digits()
    enlarged = np.kron(digits.images[:320, :, :, None] / 16, np.ones((1, 4, 4, 3)))
    return _split((enlarged - 0.45) / 0.225, digits.target[:320])


def heads_on(front: Any) -> Any:
    """The model function for heads behind the layers that `front()` gives."""

    def model(x_train: Any, y_train: Any, x_val: Any, y_val: Any, params: Any) -> Any:
        import keras

        head = [
            keras.layers.Dense(params["units"], activation="relu"),
            keras.layers.Dropout(params["dropout"]),
            keras.layers.Dense(10, activation="softmax"),
        ]
        net = keras.Sequential([keras.Input(x_train.shape[1:]), *front(), *head])
        data = x_train, y_train, x_val, y_val
        optimizer = keras.optimizers.Adam(params["lr"])
        return _fit(net, optimizer, "categorical_crossentropy", *data, params)

    return model


def measure(way: str, source: str) -> dict[str, float]:
    sys.path.insert(0, source)
    import tpu_magic

    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    import keras_hub

    base = keras_hub.models.Backbone.from_preset(PRESET)
    base.trainable = False
    x, y, x_val, y_val = images()

    def front() -> list[Any]:
        return [base, keras.layers.GlobalAveragePooling2D()]

    started = time.perf_counter()
    model = heads_on(list if way == "by hand" else front)
    if way == "by hand":
        pooled = keras.Sequential(front())
        x, x_val = (pooled.predict(rows, batch_size=32, verbose=0) for rows in (x, x_val))
    if way == "KerasTuner":
        losses = with_keras_tuner((x, y, x_val, y_val), PARAMS, model)
    else:
        scan = tpu_magic.scan(x, y, PARAMS, model, "race", x_val=x_val, y_val=y_val, seed=0)
        losses = list(scan.data["val_loss"])
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "seconds": seconds,
        "stored": sum(path.stat().st_size for path in Path().rglob("*") if path.is_file()) / 1e6,
        "peak": peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6,
        "loss": statistics.mean(losses),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keras-tuner", action="store_true", help="race KerasTuner too")
    parser.add_argument("--commit", help="also time the scan with that commit's tpu_magic")
    parser.add_argument("--rounds", type=int, default=3, help="for ours and by hand, in turns")
    options = parser.parse_args()
    # The download is no part of any way, so it must outlive the empty caches.
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    with tempfile.TemporaryDirectory() as old:
        laps = [(way, way, CHECKOUT) for way in ("by hand", "tpu_magic")] * options.rounds
        if options.commit:
            export(options.commit, old)
            laps.append((f"tpu_magic at {options.commit}", "tpu_magic", Path(old)))
        if options.keras_tuner:
            laps.append(("KerasTuner", "KerasTuner", CHECKOUT))
        results: dict[str, list[dict[str, float]]] = {}
        for name, way, source in laps:
            results.setdefault(name, []).append(in_fresh_process(__file__, way, str(source)))
    medians = {
        name: {figure: statistics.median(lap[figure] for lap in each) for figure in each[0]}
        for name, each in results.items()
    }
    print("| Way | Seconds | Times by hand | MB stored | Peak MB | Mean val_loss |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, lap in medians.items():
        times = f"{lap['seconds']:.1f} | {lap['seconds'] / medians['by hand']['seconds']:.2f}"
        print(f"| {name} | {times} | {lap['stored']:.0f} | {lap['peak']:.0f} | {lap['loss']:.4f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        main()
