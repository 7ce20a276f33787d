"""Sending the layers and models that a function captures, so that they arrive as they are.

Keras pickles each by itself, as a `.keras` file. That knows none of the notebook's classes, and
forgets seeds and whatever was set after construction. It also parts two models from the layers
that they share, so those are refused.
"""

import copy
import pickle
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.storage.model_configs import WEIGHTS_ONLY
from tpu_magic.storage.model_files import describe, serialise
from tpu_magic.storage.model_loading import ModelFile
from tpu_magic.storage.model_parts import Frozen, write_pack
from tpu_magic.upstream.keras_trainer import all_layers
from tpu_magic.upstream.train_internals import operation_behind, seed_generators

_ATTRIBUTES = (bool, int, float, str, np.ndarray, np.generic, keras.initializers.Initializer)


def reduce(value: Any) -> Any:
    """For a pickler's `reducer_override`."""
    if isinstance(value, keras.Loss):  # It has no variables, so its attributes are all of it.
        return object.__new__, (type(value),), vars(value)
    if isinstance(value, keras.Optimizer | keras.Metric):
        state = [variable.numpy() for variable in value.variables]
        return _with_state, (value.__reduce__(), describe(value)[1], state)
    if isinstance(value, keras.Layer):
        return _rebuilt, (_SavedLayer.of(value),)
    if isinstance(value, keras.callbacks.Callback) and type(value) is not keras.callbacks.History:
        return _without_last_model(value).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if keras.backend.is_keras_tensor(value) and not _is_input(value):
        raise pickle.PicklingError("it is a symbolic tensor, which its layers do not follow")
    return NotImplemented


def has_state(value: Any) -> bool:
    return isinstance(value, keras.Layer | keras.Optimizer | keras.Variable)


def refuse_sharing(objects: Iterable[Any], names: Mapping[int, str]) -> None:
    """Refuse two objects with state in common. `names` has their variables' names, by id."""
    owners: dict[int, Any] = {}
    for whole in objects:
        for part in _stateful_parts(whole):
            if (other := owners.setdefault(id(part), whole)) is not whole:
                first, second = (names.get(id(each), each.name) for each in (other, whole))
                raise TpuMagicError(
                    f"`{first}` and `{second}` share `{part.name}`, and on a worker each would "
                    "have its own. Create them inside the function, or capture only one and take "
                    "the other from it there, as with `get_layer`."
                )


def _stateful_parts(value: Any) -> list[Any]:
    """`value`, and all in it that has state or will have."""
    if not isinstance(value, keras.Layer):
        return [value]
    layers = [layer for layer in all_layers(value)[1:] if layer.variables or not layer.built]
    optimizer = getattr(value, "optimizer", None)
    is_used = isinstance(optimizer, keras.Optimizer) and optimizer.built
    return [value, *layers, *value.weights, *([optimizer] if is_used else [])]


def _with_state(pickled: Any, definitions: dict[str, Any], state: list[Any]) -> Any:
    load, arguments = pickled
    with keras.saving.custom_object_scope(definitions):
        value = load(*arguments)
    # Without its model, an optimizer has only its first variables: the step count and the rate.
    for variable, array in zip(value.variables, state, strict=False):
        variable.assign(array)
    return value


def _is_input(tensor: Any) -> bool:
    return isinstance(operation_behind(tensor), keras.layers.InputLayer | None)


def _without_last_model(callback: Any) -> Any:
    """A callback keeps the model that it last saw, until the next `fit` gives it another."""
    callback = copy.copy(callback)
    keras.callbacks.Callback.set_model(callback, None)
    return callback


def _attributes(layer: Any) -> dict[str, Any]:
    """What may have been drawn in its constructor or set since, and so is not in its file."""
    return {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith("_") and name != "built" and not isinstance(value, keras.Variable)
        if isinstance(value, _ATTRIBUTES) or keras.ops.is_tensor(value)
    }


def _outline(layer: Any) -> list[Any]:
    return [type(layer).__name__, *(tuple(weight.shape) for weight in layer.weights)]


class _SavedLayer(NamedTuple):
    name: str
    file: bytes
    frozen: Frozen | None
    definitions: dict[str, Any]
    outlines: list[list[Any]]  # For each layer, as are the attributes.
    attributes: list[dict[str, Any]]
    seeds: list[Any]
    unused_optimizer: Any  # Loading would tie it to the weights that are trainable now.

    @classmethod
    def of(cls, value: Any) -> "_SavedLayer":
        if WEIGHTS_ONLY in describe(value)[0]["config"]:
            raise pickle.PicklingError("Keras cannot save it, for want of a `get_config`")
        layers = all_layers(value)
        seeds = [generator.state.numpy() for generator in seed_generators(value)]
        optimizer = getattr(value, "optimizer", None)
        unused = (
            optimizer if isinstance(optimizer, keras.Optimizer) and not optimizer.built else None
        )
        outlines, attributes = list(map(_outline, layers)), list(map(_attributes, layers))
        return cls(value.name, *serialise(value), outlines, attributes, seeds, unused)

    def load(self) -> Any:
        with tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
            path, parts = Path(folder, "whole.keras"), []
            if self.frozen is None:
                path.write_bytes(self.file)
            else:
                parts = [Path(folder, "own"), Path(folder, "frozen")]
                parts[0].write_bytes(self.file)
                write_pack(self.frozen, parts[1])
            return ModelFile(path, parts, trusted=True).load(self.definitions)


def _rebuilt(saved: _SavedLayer) -> Any:
    try:
        value = saved.load()
        _restore(value, saved)
    except Exception as error:  # Keras, h5py and the user's own layers each have theirs.
        raise TpuMagicError(
            f"A worker cannot rebuild `{saved.name}`, which the function captures. Create it "
            f"inside the function. The cause: {first_cause(error)}"
        ) from error
    return value


def _restore(value: Any, saved: _SavedLayer) -> None:
    layers = all_layers(value)
    if list(map(_outline, layers)) != saved.outlines:
        raise ValueError("saved and loaded again, it has other layers or weights")
    for layer, attributes in zip(layers, saved.attributes, strict=True):
        vars(layer).update(attributes)
    for generator, seed in zip(seed_generators(value), saved.seeds, strict=True):
        generator.state.assign(seed)
    if saved.unused_optimizer is not None:
        value.optimizer = saved.unused_optimizer
