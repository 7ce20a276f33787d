"""The epochs of each model that an evaluation fits, and which of them its weights stand for."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from tpu_magic.data.weights import weight_digest

Logs = dict[str, float]
History = dict[str, list[float]]
WeightDigests = list[str]  # One for each weight of a model.
# Beyond this, the columns of single classes would bury the table.
_MOST_CLASSES = 20
_ROUNDING = 1e-3  # The share by which two computations of one score may differ.


@dataclass
class Fit:
    """One call of `fit`."""

    epochs: list[Logs] = field(default_factory=list)
    # Of the weights after each epoch, by its number here, where they may be put back later.
    digests: dict[int, WeightDigests] = field(default_factory=dict)
    reported: list[tuple[int, float]] = field(default_factory=list)  # By its callbacks.


@dataclass
class Curve:
    """All fits of one model. It outlives the model, which a loop over folds must free."""

    number: int
    shapes: list[tuple[int, ...]]  # Of the model's weights.
    fits: list[Fit] = field(default_factory=list)
    epochs: list[Logs] = field(default_factory=list)  # Of all those fits.
    kept: Logs = field(default_factory=dict)  # The scores of the weights that the last fit left.
    digests: WeightDigests = field(default_factory=list)  # Of those weights.
    # What its last fit validated on: how many rows, and a hash of some.
    validation_rows: int = 0
    validation_sample: int = 0

    def history(self) -> History:
        return history_of(self.epochs)

    def scores_of(self, digests: WeightDigests) -> Logs | None:
        """The logs of any epoch that ended with these weights, as after `load_weights`."""
        ends = [(fit.digests[n], fit.epochs[n]) for fit in self.fits for n in fit.digests]
        for scored, logs in reversed([*ends, (self.digests, self.kept)]):
            # The model may be a part of the one that was fitted, or have it as a part.
            fewer, more = sorted((digests, scored), key=len)
            if fewer == more or (0 < len(fewer) < len(more) and Counter(fewer) <= Counter(more)):
                return logs
        return None

    def completed(self, validated: Logs) -> Logs:
        """The scores of a validation, with the other logs of the epoch that had the same scores.

        There is one where a checkpoint holds its weights in another form, as with LoRA.
        """

        def distance(logs: Logs) -> float:
            gaps = (
                abs(logs.get(name, math.inf) - value) / (abs(value) or 1)
                for name, value in validated.items()
            )
            return max(gaps, default=math.inf)

        nearest = min(self.epochs, key=distance)
        return (nearest if distance(nearest) < _ROUNDING else self.kept) | validated


def digests_of(model: keras.Model) -> WeightDigests:
    return [weight_digest(weight) for weight in model.weights]


def validated(model: keras.Model, arguments: Mapping[str, Any]) -> Logs:
    """`evaluate`'s scores, named as `fit` names them. Empty where the model cannot be scored."""
    try:
        logs = model.evaluate(**arguments, verbose=0, return_dict=True)
    except Exception:  # Whatever the user's model or stream raises.
        return {}
    return as_numbers({f"val_{name}": value for name, value in logs.items()})


def history_of(epochs: Sequence[Logs]) -> History:
    names = dict.fromkeys(name for logs in epochs for name in logs)
    return {name: [logs[name] for logs in epochs if name in logs] for name in names}


def has_diverged(logs: Mapping[str, float]) -> bool:
    return not all(math.isfinite(logs.get(name, 0.0)) for name in ("loss", "val_loss"))


def as_numbers(logs: Mapping[str, Any], taken: Container[str] | None = None) -> Logs:
    """Floats. A value for each class becomes their mean, beside `name_0`, `name_1` and so on.

    `taken` has the names of other columns, if `logs` are not all.
    """
    numbers, taken = {}, logs if taken is None else taken
    for name, value in logs.items():
        if type(value) is float:
            numbers[name] = value
        elif values := _floats(value):
            numbers[name] = sum(values) / len(values)
            if 1 < len(values) <= _MOST_CLASSES:
                numbers |= zip(_class_names(name, len(values), taken), values, strict=True)
    return numbers


def _class_names(name: str, count: int, taken: Container[str]) -> list[str]:
    """Keras calls a second metric of a kind `name_1`."""
    names = [f"{name}_{index}" for index in range(count)]
    return _class_names(f"{name}_class", count, taken) if any(n in taken for n in names) else names


def _floats(value: Any) -> list[float]:
    try:
        return [] if value is None else np.asarray(value).astype(float).ravel().tolist()
    except (TypeError, ValueError):
        return []
