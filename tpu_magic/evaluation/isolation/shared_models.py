"""Layers, models and optimizers that exist before a scan, such as a pretrained base.

A trial may train, freeze, build or compile them. They are put back afterwards, so that each trial
and each later scan finds them as this scan did.
"""

import re
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tpu_magic.upstream.keras_training import calls_of, tracker_of

_TRACKING = (keras.Layer, keras.Optimizer, keras.Metric)
_HOLDERS = (*_TRACKING, keras.Loss, keras.random.SeedGenerator)
_ROOTS = (keras.Layer, keras.Optimizer, keras.Variable, keras.random.SeedGenerator)


class _SavedVariable:
    def __init__(self, variable: keras.Variable) -> None:
        self._variable = variable
        self._value, self._is_trainable = np.array(variable.numpy()), variable.trainable
        self._array = weakref.ref(variable.value)

    def restore(self) -> None:
        variable = self._variable
        variable.trainable = self._is_trainable
        # JAX's arrays never change. A list of earlier trials' models then costs next to nothing.
        if keras.config.backend() != "jax" or variable.value is not self._array():
            variable.assign(self._value.copy())  # On a CPU, JAX may train in the array it is given.
            self._array = weakref.ref(variable.value)


class SharedModels:
    """A snapshot of those among `objects`. It keeps a copy of their weights on the host."""

    def __init__(self, objects: Iterable[tuple[str, Any]]) -> None:
        self._variables: list[_SavedVariable] = []
        # Each list, set and dict, those of attributes included, with its type and its content.
        self._containers: list[tuple[Any, type, Any]] = []
        self._seen: set[int] = set()
        self._names_taken: Counter[str] = Counter()
        waiting = [value for _, value in objects if isinstance(value, _ROOTS)]
        while waiting:
            value = waiting.pop()
            if id(value) not in self._seen:
                waiting.extend(self._note(value))

    def reserve_names(self) -> None:
        """After `clear_session()` a new layer would be "dense" too, and no model can hold both."""
        for prefix, count in self._names_taken.items():
            while keras.backend.get_uid(prefix) < count:
                pass

    def restore(self) -> None:
        for container, kind, content in self._containers:
            _refill(container, kind, content)
        for variable in self._variables:
            variable.restore()

    def _note(self, value: Any) -> Iterable[Any]:
        """Remember `value`, and return what it holds."""
        if isinstance(value, tuple):
            return value
        if isinstance(value, keras.Variable):
            self._seen.add(id(value))
            self._variables.append(_SavedVariable(value))
        elif isinstance(value, _HOLDERS):
            self._seen.add(id(value))
            if isinstance(value, keras.Layer):
                # These only grow, and a trial's model that the user keeps needs its entries.
                self._seen.add(id(calls_of(value)))
                for operation in (value, *getattr(value, "operations", ())):
                    self._names_taken |= _automatic_name(operation)
            trackers = [tracker_of(value)] if isinstance(value, _TRACKING) else []
            return [vars(owner) for owner in (value, *trackers)]
        for kind in (OrderedDict, dict, list, set):
            if issubclass(type(value), kind):
                self._seen.add(id(value))
                content = kind.copy(value)
                self._containers.append((value, kind, content))
                return content.values() if isinstance(content, dict) else content
        return ()


def _automatic_name(operation: Any) -> Counter[str]:
    """How many names Keras had given out when it called a Dense layer "dense_2": three."""
    parts = re.fullmatch(r"(.*?)(?:_(\d{1,5}))?", operation.name, re.DOTALL)
    assert parts is not None
    prefix, number = parts.groups("0")
    is_automatic = prefix.replace("_", "") == type(operation).__name__.replace("_", "").lower()
    return Counter({prefix: int(number) + 1} if is_automatic else {})


def _refill(container: Any, kind: Any, content: Any) -> None:
    """In place, and with the methods of `kind`, because Keras's subclasses keep books."""
    if kind is list:
        list.__setitem__(container, slice(None), content)
    elif kind is set:
        set.intersection_update(container, content)
        set.update(container, content)
    else:
        kind.update(container, content)
        if len(container) > len(content):
            for key in container.keys() - content.keys():
                kind.__delitem__(container, key)
