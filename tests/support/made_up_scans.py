"""Seeded, made-up scans for the explorer, which takes tables and needs no training."""

import math
import random

from tpu_magic.explorer import Explorer, Heading, Row


class Adam:
    pass


class RMSprop:
    pass


GRID = {
    "lr": [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2],
    "units": [16, 32, 64, 128],
    "activation": ["relu", "elu", "tanh"],
    "optimizer": [Adam, RMSprop],
    "l2": [None, 0, 1e-5, 1e-3],
    "batch_size": [32],
}


def heading(planned, **changes):
    fields = {
        "name": "made-up",
        "device": "8 virtual CPU devices",
        "backend": "JAX",
        "metric": "val_loss",
        "direction": "min",
        "planned": planned,
        "grid_size": max(planned, math.prod(map(len, GRID.values()))),
    }
    return Heading(**fields | changes)


def row(number):
    """`lr` matters most and `units` next. Trial 7 of every 24 fails, and trial 13 diverges."""
    draw = random.Random(number)
    params = {name: draw.choice(values) for name, values in GRID.items()}
    params["dropout"] = round(draw.uniform(0, 0.5), 3)
    if number % 24 == 7:
        traceback = "Traceback (most recent call last):\n  line 9, in model\nValueError: no luck"
        error = "ValueError: no luck"
        return Row(number=number, params=params, status="failed", error=error, traceback=traceback)
    floor = 0.08 + 0.3 * abs(math.log10(params["lr"] / 3e-3)) + 3 / params["units"]
    floor *= draw.uniform(0.95, 1.05)
    loss = [floor + 1.6 * math.exp(-0.35 * epoch) for epoch in range(draw.randint(12, 20))]
    val_loss = [value * draw.uniform(1.05, 1.1) for value in loss]
    diverged = number % 24 == 13
    if diverged:
        val_loss[-2:] = [math.inf, math.nan]
    history = {
        "loss": loss,
        "accuracy": [math.exp(-value / 2) for value in loss],
        "val_loss": val_loss,
        "val_accuracy": [math.exp(-value / 2) for value in val_loss],
    }
    return Row(
        number=number,
        params=params,
        metrics={name: values[-1] for name, values in history.items()},
        history=history,
        status="diverged" if diverged else "completed",
        duration=0.16,
        compile_seconds=0.05,
        train_seconds=0.1,
        notices=["Batch 20 became 24 for 8 devices, 5 steps an epoch."],
    )


def rows(count):
    return [row(number) for number in range(count)]


def finished(table, **changes):
    explorer = Explorer(heading(len(table), **changes), table)
    explorer.finish()
    return explorer


def play(explorer, trial):
    """Report one trial as a scan would."""
    explorer.trial_started(trial.number, trial.params)
    for values in zip(*trial.history.values(), strict=True):
        explorer.epoch_ended(trial.number, dict(zip(trial.history, values, strict=True)))
    explorer.trial_finished(trial)
