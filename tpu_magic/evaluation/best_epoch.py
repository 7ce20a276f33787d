"""`keep="best"`: the weights of a model's best epoch, over all of its fits."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tpu_magic.common.notices import notify
from tpu_magic.data.weights import array_digest, is_immutable, is_large, on_host, weight_digest
from tpu_magic.evaluation.curves import Logs


@dataclass
class _Kept:
    """A weight's value: a copy on the host, or with a digest, the very array that JAX holds.

    That array never changes. But a step that takes it as part of its state deletes it.
    """

    array: Any
    digest: str | None = None

    @classmethod
    def copy_of(cls, weight: keras.Variable) -> "_Kept":
        return cls(np.array(on_host(weight)))

    def is_in(self, weight: keras.Variable) -> bool:
        return (self.digest or array_digest(self.array)) == weight_digest(weight)


class BestEpoch:
    def __init__(self, metric: str, direction: str) -> None:
        self._metric, self._direction = metric, direction
        self._logs: Logs = {}
        self._kept: list[_Kept] = []
        self._frozen_before: dict[int, weakref.ref[Any]] = {}  # By position, an epoch ago.
        self._trainable: list[bool] = []
        # By position: the weights that the last fit ended with, while the best are in their place.
        self._displaced: dict[int, _Kept] = {}

    def begin_fit(self, model: keras.Model) -> None:
        """Let a further fit go on from where Keras would, unless the function set weights."""
        weights, (displaced, self._displaced) = model.weights, (self._displaced, {})
        if [tuple(one.shape) for one in weights] != [one.array.shape for one in self._kept]:
            self._logs, self._kept = {}, []  # The model has grown, so they no longer fit.
        self._replace_deleted(weights)
        trainable = [weight.trainable for weight in weights]
        if trainable != self._trainable:  # Steps will take arrays that they have left alone so far.
            self._kept = [_Kept(np.array(one.array)) if one.digest else one for one in self._kept]
        if self._kept and displaced and all(map(_Kept.is_in, self._kept, weights)):
            for place, value in displaced.items():
                weights[place].assign(value.array)
        self._trainable = trainable
        self._frozen_before = _frozen_arrays(weights)

    def consider(self, model: keras.Model, logs: Logs) -> None:
        weights = model.weights
        self._replace_deleted(weights)
        before, self._frozen_before = self._frozen_before, _frozen_arrays(weights)
        if self._badness(logs) < self._badness(self._logs):
            self._logs = logs
            self._kept = [
                _Kept(weight.value, weight_digest(weight))
                if place in before and _was_left_alone(weight, before[place]())
                else _Kept.copy_of(weight)
                for place, weight in enumerate(weights)
            ]

    def put_in(self, model: keras.Model) -> Logs:
        """Give the model its best weights, and return their scores. Empty if no epoch had one."""
        weights = model.weights
        self._replace_deleted(weights)
        for place, (weight, value) in enumerate(zip(weights, self._kept, strict=False)):
            if value.array is not weight.value:
                self._displaced[place] = _Kept.copy_of(weight)
                weight.assign(value.array)
        return self._logs

    def state(self) -> dict[str, Any]:
        return {"logs": self._logs, "weights": [value.array for value in self._kept]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._logs, self._kept = state["logs"], list(map(_Kept, state["weights"]))

    def _replace_deleted(self, weights: list[keras.Variable]) -> None:
        """Such a step hands the same numbers back, unless it has changed them."""
        for place, (weight, value) in enumerate(zip(weights, self._kept, strict=False)):
            if value.digest is None or not value.array.is_deleted():
                continue
            if not value.is_in(weight):
                notify(
                    "A frozen weight was trained outside `fit`, or unfrozen within it, so "
                    "`keep='best'` chooses among the epochs after that. Unfreeze between two "
                    "`fit` calls to have it choose among all."
                )
                self._logs, self._kept = {}, []
                return
            self._kept[place] = _Kept.copy_of(weight)

    def _badness(self, logs: Logs) -> float:
        score = logs.get(self._metric, math.nan)
        if math.isnan(score):
            return math.inf
        return score if self._direction == "min" else -score


def _was_left_alone(weight: keras.Variable, array_before: Any) -> bool:
    """Whether an epoch's steps have only read it, so that the next one's will not delete it."""
    from tpu_magic.fitting.on_jax.frozen import is_lent

    return weight.value is array_before or is_lent(weight)


def _frozen_arrays(weights: list[keras.Variable]) -> dict[int, weakref.ref[Any]]:
    """The arrays that are worth not copying. Weakly, as the fit may swap one for an equal."""
    return {
        place: weakref.ref(weight.value)
        for place, weight in enumerate(weights)
        if not weight.trainable and is_large(weight) and is_immutable(weight.value)
    }
