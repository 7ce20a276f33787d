"""One tuner on one workload, in this process: `python racers.py TUNER WORKLOAD RESULT.json`.

Each tuner runs the workload's own function over its whole grid, with the tuner's defaults.
Only tpu_magic writes each trial's model to disk.
"""

import json
import resource
import sys
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, points_of

Data = tuple[Any, Any, Any, Any]


def with_tpu_magic(data: Data, params: Any, model: Any) -> list[float]:
    import tpu_magic

    x, y, x_val, y_val = data
    result = tpu_magic.scan(x, y, params, model, "race", x_val=x_val, y_val=y_val)
    saved = {path.name.partition(".")[0] for path in result.path.glob("models/[0-9]*")}
    if len(saved) != len(result.data):
        raise SystemExit(f"{len(saved)} models were saved for {len(result.data)} trials.")
    return list(result.data["val_loss"])


def with_talos(data: Data, params: Any, model: Any) -> list[float]:
    import talos

    (x, y, x_val, y_val), points = data, points_of(params)

    def at_point(x_train: Any, y_train: Any, x_val: Any, y_val: Any, chosen: Any) -> Any:
        return model(x_train, y_train, x_val, y_val, points[chosen["point"]])

    grid = {"point": list(range(len(points)))}
    return list(talos.Scan(x, y, grid, at_point, "race", x_val=x_val, y_val=y_val).data["val_loss"])


def with_optuna(data: Data, params: Any, model: Any) -> list[float]:
    import optuna

    points = points_of(params)
    numbers = list(range(len(points)))

    def objective(trial: Any) -> float:
        return _final_loss(model(*data, points[trial.suggest_categorical("point", numbers)]))

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"point": numbers}))
    study.optimize(objective)
    return [trial.value for trial in study.trials]


def with_keras_tuner(data: Data, params: Any, model: Any) -> list[float]:
    import keras_tuner

    points, space = points_of(params), keras_tuner.HyperParameters()
    space.Choice("point", list(range(len(points))))

    class Grid(keras_tuner.GridSearch):
        def run_trial(self, trial: Any) -> float:
            return _final_loss(model(*data, points[trial.hyperparameters["point"]]))

    tuner = Grid(hyperparameters=space, directory="race", overwrite=True)
    tuner.search()
    return [trial.score for trial in tuner.oracle.trials.values()]


def _final_loss(outcome: tuple[Any, Any]) -> float:
    history, _ = outcome
    return float(history.history["val_loss"][-1])


TUNERS = {
    "tpu_magic": with_tpu_magic,
    "Talos": with_talos,
    "Optuna": with_optuna,
    "KerasTuner": with_keras_tuner,
}

if __name__ == "__main__":
    tuner, workload, destination = sys.argv[1:]
    *data, params, model = WORKLOADS[workload]()
    losses = TUNERS[tuner](tuple(data), params, model)
    if len(losses) != len(points_of(params)):
        raise SystemExit(f"It ran {len(losses)} of {len(points_of(params))} trials.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    Path(destination).write_text(json.dumps({"losses": losses, "peak_bytes": peak_bytes}))
