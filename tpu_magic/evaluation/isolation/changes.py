"""Seeing whether the user's own code has a state that a saved one would lack."""

import io
import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import keras
import numpy as np

from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import has_users_state, is_users, members_of, state_of
from tpu_magic.identity.reach import reach
from tpu_magic.identity.variables import variables_of
from tpu_magic.upstream.keras_trainer import all_layers

_SCALARS = (type(None), bool, int, float, str, np.generic)
_SAMPLED_NUMBERS = 100_000
_RANDOM_NAMES = ("random", "dropout")
# Keras sets these in every `fit`.
_STOP_FLAGS = ("stop_training", "stop_evaluating", "stop_predicting")


class Snapshot:
    """All that the methods of `kind` can reach, and `attributes`, but for the model in training."""

    def __init__(self, attributes: Mapping[str, Any], kind: type, model: keras.Model) -> None:
        # Held, so that no new object can take the id of one in `_content`.
        self._found = found = reach(kind, attributes)
        variables = (*model.variables, *getattr(model.optimizer, "variables", ()))
        self._saved = set(map(id, variables))
        self._content = [
            _tokens(attributes),
            [_token(variable.value) for variable in found.variables],
            [self._state(value) for _, value in found.objects],
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._content == other._content

    def _state(self, value: Any) -> Any:
        """What can change in `value` itself. The objects that it holds have their own turn."""
        if isinstance(value, Mapping):
            return _tokens(value) if isinstance(value, dict) else None
        if isinstance(value, list | deque | set):
            return list(map(_token, value))
        if isinstance(value, np.ndarray):
            return _checksum(value)
        if isinstance(value, keras.Variable | keras.Layer):
            variables = getattr(value, "variables", [value])
            return [_checksum(one.numpy()) for one in variables if id(one) not in self._saved]
        if isinstance(value, np.random.Generator):
            return repr(value.bit_generator.state)
        if isinstance(value, np.random.RandomState):
            return [_checksum(np.asarray(part)) for part in value.get_state()]
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return object()  # Its place cannot be read, so it never equals an earlier one.
        if isinstance(value, type):
            return _tokens(members_of(value)) if is_users(value) else None
        is_code = isinstance(value, FunctionType | ModuleType)
        return _tokens(state_of(value)) if has_users_state(value) and not is_code else None


def settings_of(model: keras.Model) -> list[Any]:
    """What a callback may set, such as `layer.trainable`, `dropout.rate` or `optimizer.beta_1`."""
    settings: list[Any] = [id(model.optimizer)]
    for owner in (*all_layers(model), model.optimizer):
        settings.append(getattr(owner, "trainable", None))
        settings += [
            (name, repr(value))
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, _SCALARS[1:]) and name[0] != "_" and name not in _STOP_FLAGS
        ]
    return settings


def draws_from_tensorflow(model: keras.Model) -> bool:
    """Whether the user's own layers seem to call the likes of `tf.random.normal`.

    Their state is inside TensorFlow's kernels, where nothing can read it.
    """
    if keras.config.backend() != "tensorflow":
        return False
    layers = all_layers(model)
    code = [model.loss, *map(type, layers), *(getattr(one, "function", None) for one in layers)]
    for _, function in reach(code).objects:
        if isinstance(function, FunctionType) and is_users(function):
            modules = {getattr(one.value, "__name__", None) for one in variables_of(function)}
            names = bytecode.names(function.__code__)
            if "tensorflow" in modules and any(n.startswith(_RANDOM_NAMES) for n in names):
                return True
    return False


def _tokens(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _token(value) for name, value in values.items()}


def _token(value: Any) -> Any:
    return repr(value) if isinstance(value, _SCALARS) else id(value)


def _checksum(array: np.ndarray) -> int:
    """Of a sample, because a callback often holds a whole data set."""
    array = np.asarray(array)
    return zlib.crc32(array.flat[:: array.size // _SAMPLED_NUMBERS + 1].tobytes())
