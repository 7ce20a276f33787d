"""Seeded, made-up scans for the explorer, which takes tables and needs no training."""

import math
import random
import statistics
from dataclasses import replace

from tpu_magic.common.activity import Activity
from tpu_magic.explorer import Advice, Explorer, Finalists, Finding, Heading, Progress, Row
from tpu_magic.storage import EvaluationRecord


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


def heading(planned, /, **changes):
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


def scored(number, score, params=None, **fields):
    params = {"n": number} if params is None else params
    return Row(number=number, params=params, metrics={"val_loss": score}, **fields)


def with_folds(trial, count=5):
    """The trial as the mean of `count` folds."""
    if trial.status != "completed":
        return trial
    mean = trial.metrics["val_loss"]
    scores = [mean * (1 + 0.05 * (fold - (count - 1) / 2)) for fold in range(count)]
    folds = [
        EvaluationRecord(number=trial.number, fold=fold, metrics={"val_loss": score})
        for fold, score in enumerate(scores)
    ]
    return replace(
        trial, evaluations=folds, is_mean=True, spread={"val_loss": statistics.stdev(scores)}
    )


def finalists(numbers):
    """Four trials: a winner, one that is as good, one that is worse, and one that failed."""
    means = [0.181, 0.187, 0.24, math.nan]
    return Finalists(
        metric="val_loss",
        numbers=numbers,
        mean=means,
        low=[mean - 0.01 for mean in means],
        high=[mean + 0.01 for mean in means],
        evaluations=[10] * 4,
        tied=[True, True, False, False],
        summary=f"Trial {numbers[0]} wins with 0.181 (0.171 to 0.191).",
    )


ADVICE = Advice(
    [Finding("edge", "units", "The score still improves at `units=128`: try 256.")],
    {"units": [128, 256], "optimizer": [Adam], "lr": (0.001, 0.01, 3)},
)

LONG_GRID = {
    **{
        f"learning_rate_{part}": [1e-5 * 7.742637**power for power in range(5)]
        for part in ["of_the_backbone", "of_the_classifier_head", "of_the_embeddings"]
    },
    **{f"encoder_block_{block}_dropout_rate": [0.0, 0.01, 0.02, 0.25, 0.5] for block in (1, 2, 3)},
    "kernel_initializer_name": ["glorot_uniform", "glorot_normal", "he_uniform", "he_normal"],
    "pretrained_backbone_preset": [f"efficientnet_v2_b{size}_imagenet" for size in range(4)],
    "hidden_layer_sizes": [[256, 128, 64, 32], [256, 128, 64, 16], [512]],
    "activation_function": ["relu", "elu", "selu", "gelu", "silu", "mish", "tanh", "softplus"],
    "number_of_attention_heads": [1, 2, 3, 4, 6, 8, 12, 16],
    "weight_decay_coefficient": [0, 1e-6, 1e-4, 1e-2],
    "use_batch_normalization": [True, False],
    "label_smoothing_factor": [0.0, 0.1, 0.2],
    "gradient_clipping_norm": [None, 1.0, 5.0],
}


def long_row(number):
    """A trial of 15 parameters with long names and values."""
    draw, trial = random.Random(-number - 1), row(number)
    params = {name: draw.choice(values) for name, values in LONG_GRID.items()}
    rates = LONG_GRID["learning_rate_of_the_backbone"]
    params["learning_rate_of_the_backbone"] = rates[GRID["lr"].index(trial.params["lr"]) % 5]
    return replace(trial, params=params)


def finished(table, confirmation=None, advice=None, **changes):
    explorer = Explorer(heading(len(table), **changes), table)
    explorer.conclude(confirmation, advice or Advice())
    explorer.finish()
    return explorer


def play(explorer, trial):
    """Report one trial as a scan would."""
    explorer.trial_started(trial.number, trial.params)
    explorer.note_progress(Progress(Activity.TRAINING, seconds_left=9))
    for values in zip(*trial.history.values(), strict=True):
        explorer.epoch_ended(trial.number, dict(zip(trial.history, values, strict=True)))
    explorer.trial_finished(trial)
