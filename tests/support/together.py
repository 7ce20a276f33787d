"""A small model function, and running it together and one at a time."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
from support.fitting import assert_close, on, rows_of

from tpu_magic.common.activity import Activity
from tpu_magic.data.splits import ScanData, Split, Splits
from tpu_magic.evaluation.runner import Evaluation, Setup
from tpu_magic.evaluation.together import open_together

X, Y, _ = rows_of(44)
RATES = [{"rate": 0.02}, {"rate": 0.1}, {"rate": 0.3}]
_runs = itertools.count()


def network(params, *middle):
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(6, "tanh"),
            *middle,
            keras.layers.Dropout(params.get("dropout", 0.25)),
            keras.layers.Dense(3, "softmax"),
        ]
    )
    model.compile(keras.optimizers.SGD(params["rate"], 0.5), "sparse_categorical_crossentropy")
    return model


def fit(model, data, epochs=3, **options):
    x_train, y_train, *validation = data
    options = {"batch_size": 16, "verbose": 0} | options
    return model.fit(x_train, y_train, validation_data=validation, epochs=epochs, **options)


def plain(*arguments):
    *data, params = arguments
    model = network(params)
    return fit(model, data, params.get("epochs", 3)), model


@dataclass
class Ran:
    outcomes: list
    together: int
    note: str
    events: list

    @property
    def results(self):
        return [outcome.result for outcome in self.outcomes]

    @property
    def numbers(self):
        return [(result.metrics, result.history) for result in self.results]


def run(function, points=RATES, together="auto", devices=1, data=None, folds=(), listener=None):
    """Evaluate each point as the trial loop would. With `folds`, point `i` gets fold `i`."""
    data = data or (X[:32].copy(), Y[:32], X[32:], Y[32:])
    scan_data = ScanData(X, Y, None, None, None) if folds else ScanData(*data, None)
    splits = [Split.of(rows, len(X)) for rows in folds]
    setup = Setup(model=function, splits=Splits(scan_data, splits), together=together)
    folder = Path(f"run-{next(_runs)}")
    waiting = [
        Evaluation(
            key=key,
            trial=key,
            split=key if folds else 0,
            params=point,
            seed=key + 1,
            folder=folder / "trials" / str(key),
            progress_folder=folder / "progress" / str(key),
        )
        for key, point in enumerate(points)
    ]
    outcomes, events = {}, []

    def hear(key, event):
        if isinstance(event, Activity):
            return False
        events.append((key, event))
        return bool(listener and listener(key, event))

    with on(devices), open_together(setup, hear, "test") as runner:
        while len(outcomes) < len(points):
            while waiting and runner.has_room:
                runner.submit(waiting.pop(0))
            if ended := runner.wait():
                key, outcome = ended
                assert key not in outcomes
                outcomes[key] = outcome
    return Ran([outcomes[key] for key in sorted(outcomes)], runner.together, runner.note, events)


def assert_agree(ran, alone):
    assert [(r.status, r.error, r.epochs) for r in ran.results] == [
        (r.status, r.error, r.epochs) for r in alone.results
    ]
    for actual, expected in zip(ran.results, alone.results, strict=True):
        if expected.status in ("completed", "pruned"):
            assert_close((actual.metrics, actual.history), (expected.metrics, expected.history))


def weight_sum(model):
    return float(sum(np.abs(weights).sum() for weights in model.get_weights()))
