"""Layers, models and optimizers that exist before a scan, such as a pretrained base.

A trial may train, freeze, build or compile them. They are put back afterwards, so that each trial
and each later scan finds them as this scan did.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tpu_magic.evaluation.isolation.snapshots import Members, Snapshots, Weight
from tpu_magic.upstream.keras_training import calls_of, tracker_of

_TRACKING = (keras.Layer, keras.Optimizer, keras.Metric)
_HOLDERS = (*_TRACKING, keras.Loss, keras.random.SeedGenerator)
_ROOTS = (keras.Layer, keras.Optimizer, keras.Variable, keras.random.SeedGenerator)


class SharedModels:
    """A snapshot of the Keras objects among `objects`, with a copy of their weights on the host."""

    def __init__(self, objects: Iterable[tuple[str, Any]]) -> None:
        self.structure = Snapshots()  # All but the values of variables.
        self._weights: dict[int, Weight] = {}
        self._generators: list[keras.random.SeedGenerator] = []
        self._seen: set[int] = set()
        self._names_taken: Counter[str] = Counter()
        waiting = [(name, value) for name, value in objects if isinstance(value, _ROOTS)][::-1]
        while waiting:
            name, value = waiting.pop()
            if id(value) not in self._seen:
                waiting += [(name, part) for part in self._note(name, value)]

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    def reserve_names(self) -> None:
        """After `clear_session()` a new layer would be "dense" too, and no model can hold both."""
        for prefix, count in self._names_taken.items():
            while keras.backend.get_uid(prefix) < count:
                pass

    def restore(self) -> None:
        self.structure.restore()
        for weight in self._weights.values():
            weight.restore()

    def copy_seeds(self) -> None:
        """Until `restore`, dropout counts in new variables, which no other evaluation has."""
        for generator in self._generators:
            seed = np.array(generator.state)
            generator.state = copy.copy(generator.state)
            generator.state.assign(seed)

    def changed_by(self, variables: Iterable[keras.Variable]) -> str | None:
        """The name of one whose weights have changed, or are among `variables`."""
        if not self._weights:
            return None
        trained = (self._weights[id(one)] for one in variables if id(one) in self._weights)
        changed = (weight for weight in self._weights.values() if not weight.is_same())
        first = next(trained, None) or next(changed, None)
        return first.name if first else None

    def _note(self, name: str, value: Any) -> Iterable[Any]:
        """Remember `value`, and return what it holds."""
        if isinstance(value, tuple):
            return value
        if isinstance(value, keras.Variable):
            self._seen.add(id(value))
            self._weights[id(value)] = Weight(name, value)
            self.structure.append(Members(name, value, lambda one: {"trainable": one.trainable}))
        elif isinstance(value, _HOLDERS):
            self._seen.add(id(value))
            if isinstance(value, keras.random.SeedGenerator):
                self._generators.append(value)
            if isinstance(value, keras.Layer):
                # These only grow, and a trial's model that the user keeps needs its entries.
                self._seen.add(id(calls_of(value)))
                for operation in (value, *getattr(value, "operations", ())):
                    self._names_taken |= _automatic_name(operation)
            trackers = [tracker_of(value)] if isinstance(value, _TRACKING) else []
            return [vars(owner) for owner in (value, *trackers)]
        elif isinstance(value, dict | list | set) and self.structure.add(name, value):
            self._seen.add(id(value))
            return value.values() if isinstance(value, dict) else value
        return ()


def _automatic_name(operation: Any) -> Counter[str]:
    """How many names Keras had given out when it called a Dense layer "dense_2": three."""
    parts = re.fullmatch(r"(.*?)(?:_(\d{1,5}))?", operation.name, re.DOTALL)
    assert parts is not None
    prefix, number = parts.groups("0")
    is_automatic = prefix.replace("_", "") == type(operation).__name__.replace("_", "").lower()
    return Counter({prefix: int(number) + 1} if is_automatic else {})
