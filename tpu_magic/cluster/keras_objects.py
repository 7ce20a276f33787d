"""Sending the layers and models that a function captures, so that they arrive as they are.

Keras pickles each by itself, as a `.keras` file. That knows none of the notebook's classes, and
forgets seeds and whatever was set after construction. It also parts two models from the layers
that they share, so those are refused.
"""

import copy
import pickle
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.identity.reach import reach
from tpu_magic.storage.model_files import WEIGHTS_ONLY, describe, serialise
from tpu_magic.storage.model_loading import ModelFile
from tpu_magic.storage.model_parts import Frozen, write_pack
from tpu_magic.upstream.keras_trainer import all_layers
from tpu_magic.upstream.worker_internals import is_input, seed_generators

_ATTRIBUTES = (bool, int, float, str, np.ndarray, np.generic, keras.initializers.Initializer)


def reduce(value: Any) -> Any:
    """For a pickler's `reducer_override`."""
    if isinstance(value, keras.Loss):  # It has no variables, so its attributes are all of it.
        return object.__new__, (type(value),), vars(value)
    if isinstance(value, keras.Optimizer | keras.Metric):
        state = [variable.numpy() for variable in value.variables]
        return _with_state, (value.__reduce__(), describe(value)[1], state)
    if isinstance(value, keras.Layer):
        return _rebuilt, (value.name, *_saved(value))
    if isinstance(value, keras.callbacks.Callback) and type(value) is not keras.callbacks.History:
        # It keeps the model that it last saw, until the next `fit` gives it another.
        callback = copy.copy(value)
        keras.callbacks.Callback.set_model(callback, None)
        return callback.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if keras.backend.is_keras_tensor(value) and not is_input(value):
        raise pickle.PicklingError("it is a symbolic tensor, which its layers do not follow")
    return NotImplemented


def refuse_sharing(objects: Iterable[Any], function: Callable[..., Any]) -> None:
    """Refuse two objects with state in common, by the names that they have in `function`."""
    owners: dict[int, Any] = {}
    for whole in objects:
        for part in _stateful_parts(whole):
            if (other := owners.setdefault(id(part), whole)) is not whole:
                names = {id(value): name for name, value in reach(function)}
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


def _saved(value: keras.Layer) -> tuple[Any, ...]:
    """Its file, and what the file lacks, in the order of `_rebuilt`'s arguments."""
    if WEIGHTS_ONLY in describe(value)[0]["config"]:
        raise pickle.PicklingError("Keras cannot save it, for want of a `get_config`")
    attributes = list(map(_attributes, all_layers(value)))
    optimizer = getattr(value, "optimizer", None)
    # Loading would tie an unused optimizer to the weights that are trainable now.
    if isinstance(optimizer, keras.Optimizer) and not optimizer.built:
        attributes[0]["optimizer"] = optimizer
    seeds = [generator.state.numpy() for generator in seed_generators(value)]
    return serialise(value), _outline(value), attributes, seeds


def _rebuilt(
    name: str, file: tuple[Any, ...], outline: list[Any], attributes: list[Any], seeds: list[Any]
) -> keras.Layer:
    try:
        value = _load(*file)
        if _outline(value) != outline:
            raise ValueError("saved and loaded again, it has other layers or weights")
        for layer, own in zip(all_layers(value), attributes, strict=True):
            vars(layer).update(own)
        for generator, seed in zip(seed_generators(value), seeds, strict=True):
            generator.state.assign(seed)
    except Exception as error:  # Keras, h5py and the user's own layers each have theirs.
        raise TpuMagicError(
            f"A worker cannot rebuild `{name}`, which the function captures. Create it inside "
            f"the function. The cause: {first_cause(error)}"
        ) from error
    return value


def _load(content: bytes, frozen: Frozen | None, definitions: dict[str, Any]) -> keras.Layer:
    with tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
        whole, own, pack = (Path(folder, name) for name in ("whole.keras", "own", "frozen"))
        own.write_bytes(content)
        write_pack(frozen or {}, pack)
        return ModelFile(whole, [own, pack], trusted=True).load(definitions)


def _attributes(layer: keras.Layer) -> dict[str, Any]:
    """What may have been drawn in its constructor or set since, and so is not in its file."""
    return {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith("_") and name != "built" and not isinstance(value, keras.Variable)
        if isinstance(value, _ATTRIBUTES) or keras.ops.is_tensor(value)
    }


def _outline(value: keras.Layer) -> list[Any]:
    return [
        [type(layer).__name__, *(tuple(weight.shape) for weight in layer.weights)]
        for layer in all_layers(value)
    ]
