"""The epochs of each model that an evaluation fits, and which of them its weights stand for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Logs = dict[str, float]
History = dict[str, list[float]]
# Beyond this, the columns of single classes would bury the table.
_MOST_CLASSES = 20


@dataclass
class Fit:
    """One call of `fit`."""

    epochs: list[Logs] = field(default_factory=list)
    # A checksum of the weights after each epoch, where a callback may have saved them.
    checksums: list[int] = field(default_factory=list)
    reported: list[tuple[int, float]] = field(default_factory=list)  # By its callbacks.


@dataclass
class Curve:
    """All fits of one model. It outlives the model, which a loop over folds must free."""

    number: int
    shapes: list[tuple[int, ...]]  # Of the model's weights.
    fits: list[Fit] = field(default_factory=list)
    kept: Logs = field(default_factory=dict)  # The scores of the weights that the last fit left.
    checksum: int | None = None  # Of those weights, if any epoch has one.

    @property
    def epoch_count(self) -> int:
        return sum(len(fit.epochs) for fit in self.fits)

    @property
    def epochs(self) -> list[Logs]:
        return [logs for fit in self.fits for logs in fit.epochs]

    def history(self) -> History:
        return history_of(self.epochs)

    def scores_of(self, checksum: int) -> Logs:
        """Those of the epoch that ended with these weights, as after `load_weights`."""
        if checksum == self.checksum:
            return self.kept
        pairs = (pair for fit in self.fits for pair in zip(fit.checksums, fit.epochs, strict=False))
        return dict(pairs).get(checksum, self.kept)


def history_of(epochs: Sequence[Logs]) -> History:
    names = dict.fromkeys(name for logs in epochs for name in logs)
    return {name: [logs[name] for logs in epochs if name in logs] for name in names}


def has_diverged(logs: Mapping[str, float]) -> bool:
    return not all(math.isfinite(logs.get(name, 0.0)) for name in ("loss", "val_loss"))


def as_numbers(logs: Mapping[str, Any]) -> Logs:
    """Floats. A value for each class becomes their mean, beside `name_0`, `name_1` and so on."""
    numbers = {}
    for name, value in logs.items():
        if type(value) is float:
            numbers[name] = value
        elif values := _floats(value):
            numbers[name] = sum(values) / len(values)
            if 1 < len(values) <= _MOST_CLASSES:
                numbers |= {f"{name}_{index}": item for index, item in enumerate(values)}
    return numbers


def _floats(value: Any) -> list[float]:
    try:
        return [] if value is None else np.asarray(value).astype(float).ravel().tolist()
    except (TypeError, ValueError):
        return []
