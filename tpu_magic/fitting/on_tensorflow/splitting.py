"""Whether TensorFlow's replicas can split a batch and still compute what one device would.

That is known only of Keras's own layers, losses and metrics, and not of all of those.
"""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import keras

from tpu_magic.common.notices import inform
from tpu_magic.upstream.keras_trainer import all_layers

_KERAS_PARTS = tuple(
    f"keras.src.{package}"
    for package in (
        *("activations", "applications", "backend", "layers", "losses", "metrics", "models"),
        *("ops", "trainers"),
    )
)
_MIXING = frozenset(
    {
        *("circle", "dice", "tversky"),
        *("CutMix", "Equalization", "Lambda", "MelSpectrogram", "MixUp", "Mosaic"),
        "TextVectorization",  # It pads to the longest row.
    }
)
_ARITHMETIC = frozenset({"Add", "Multiply", "Subtract", "TrueDivide"})


class Splitting:
    """The verdicts for one built model."""

    def __init__(self, model: keras.Model, replicas: int) -> None:
        self._replicas = replicas
        self._obstacle = next(_mixing_parts(model), None) if replicas > 1 else None

    def splits(self, rows: int) -> bool:
        return self._replicas > 1 and self._obstacle is None and rows % self._replicas == 0

    def explain(self, batch_size: int) -> None:
        """Say why the devices do not split the batches, if they do not."""
        if self._obstacle:
            cause = f"{self._obstacle} may need all of its rows"
            cure = "JAX splits the batches of any model (`%env KERAS_BACKEND=jax` in a new kernel)"
        elif batch_size % self._replicas:
            cause = f"{self._replicas} does not divide the batch size"
            cure = f"A multiple of {self._replicas} is split among them"
        else:
            return
        inform(
            f"Each of TensorFlow's {self._replicas} devices computes the whole batch, because "
            f"{cause}. That is exact, but no faster than one device. {cure}."
        )


def _mixing_parts(model: keras.Model) -> Iterator[str]:
    yield from _mixing_among(model, set())
    layers = all_layers(model)
    if any(type(e) is keras.layers.InputLayer and e.batch_shape[0] for e in layers):
        yield "an `Input` with a fixed batch size"
    if any(len(output.shape) < 2 for output in getattr(model, "outputs", ())):
        yield "the loss of an output with one axis"  # Losses reduce the last axis.
    if any(type(each) is keras.layers.Masking or vars(each).get("mask_zero") for each in layers):
        # Keras does not synchronise masked statistics.
        yield from (f"`{e.name}`" for e in layers if type(e) is keras.layers.BatchNormalization)


def _mixing_among(value: Any, seen: set[int]) -> Iterator[str]:
    """Of `value`, and of the functions, layers, losses and metrics that it holds."""
    if id(value) in seen or isinstance(value, keras.Initializer | keras.constraints.Constraint):
        return
    seen.add(id(value))
    if isinstance(value, dict):
        if any(axis == 0 for axis in keras.tree.flatten(value.get("axis"))):
            yield "`axis=0`"
        # A penalty on weights never sees the rows.
        parts = [part for name, part in value.items() if not _is_weight_penalty(str(name))]
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif not callable(value):
        return
    elif _may_mix(value):
        yield f"`{_name_of(value)}`"
        return
    else:
        parts = [vars(value)]
    for part in parts:
        yield from _mixing_among(part, seen)


def _is_weight_penalty(name: str) -> bool:
    return name.endswith("_regularizer") and not name.endswith("activity_regularizer")


def _may_mix(part: Any) -> bool:
    module, name = str(getattr(part, "__module__", "")), _name_of(part)
    if not module.startswith(_KERAS_PARTS) or name in _MIXING:
        return True
    if isinstance(part, keras.layers.Attention):  # Without an axis of time, it attends to rows.
        return len(part.output.shape) < 3
    if isinstance(part, keras.Operation) and not isinstance(part, keras.Layer):
        # Broadcasting rows against rows shows as a second axis of unknown size.
        return name not in _ARITHMETIC or None in part.output.shape[1:]
    return bool(getattr(part, "stateful", False))


def _name_of(part: Any) -> str:
    return part.__name__ if isinstance(part, FunctionType) else type(part).__name__
