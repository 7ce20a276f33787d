"""Seeing whether the user's own code has a state that a saved one would lack."""

import io
import random
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import keras
import numpy as np

from tpu_magic.evaluation.isolation.snapshots import Members, Snapshots, Weight
from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import has_users_state, is_users, members_of, state_of
from tpu_magic.identity.reach import reach
from tpu_magic.identity.variables import variables_of
from tpu_magic.upstream.keras_trainer import all_layers

_SCALARS = (bool, int, float, str, np.generic)
# Any use changes these, and their state is not read.
_CONSUMED = (Iterator, random.Random, np.random.RandomState, np.random.Generator)
_RANDOM_NAMES = ("random", "dropout")
# Keras sets these in every `fit`.
_STOP_FLAGS = ("stop_training", "stop_evaluating", "stop_predicting")


class CallbackWatch:
    """Snapshots of `attributes()` and all that the methods of `kind` reach, but for `model`."""

    def __init__(
        self, attributes: Callable[[], Mapping[str, Any]], kind: type, model: keras.Model
    ) -> None:
        def variables(_: type) -> dict[str, Any]:
            found = reach(kind, attributes()).variables
            return {f"{one.scope} {one.name}": one.value for one in found}

        self._snapshots = Snapshots(room=0)  # Samples: a callback often holds a whole data set.
        self._snapshots.keep(Members("", kind, lambda _: attributes()))
        self._snapshots.keep(Members("", kind, variables))
        self._has_hidden_state = False
        self._known = set(map(id, (*model.variables, *getattr(model.optimizer, "variables", ()))))
        for name, value in reach(kind, attributes()).objects:
            self._add(name, value)

    def has_changed(self) -> bool:
        return self._has_hidden_state or bool(self._snapshots.changed())

    def _add(self, name: str, value: Any) -> None:
        if self._snapshots.add(name, value):
            return
        if isinstance(value, keras.Variable | keras.Layer):
            for variable in getattr(value, "variables", [value]):
                if id(variable) not in self._known:
                    self._known.add(id(variable))
                    self._snapshots.keep(Weight(name, variable))
        elif isinstance(value, _CONSUMED) and not isinstance(value, io.IOBase):
            self._has_hidden_state = True
        elif isinstance(value, type):
            if is_users(value):
                self._snapshots.keep(Members(name, value, members_of))
        elif has_users_state(value) and not isinstance(value, FunctionType | ModuleType):
            self._snapshots.keep(Members(name, value, state_of))


def settings_of(model: keras.Model) -> list[Any]:
    """What a callback may set, such as `layer.trainable`, `dropout.rate` or `optimizer.beta_1`."""
    settings: list[Any] = [id(model.optimizer)]
    for owner in (*all_layers(model), model.optimizer):
        settings.append(getattr(owner, "trainable", None))
        settings += [
            (name, repr(value))
            for name, value in getattr(owner, "__dict__", {}).items()
            if isinstance(value, _SCALARS) and name[0] != "_" and name not in _STOP_FLAGS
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
