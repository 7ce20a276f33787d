"""`keep="best"`: the weights of a model's best epoch, over all of its fits."""

import math
from dataclasses import dataclass, field

import keras
import numpy as np

from tpu_magic.evaluation.curves import Logs


@dataclass
class BestEpoch:
    metric: str
    direction: str
    logs: Logs = field(default_factory=dict)
    weights: list[np.ndarray] = field(default_factory=list)
    # The weights that the last fit ended with, while the best ones are in their place.
    _displaced: list[np.ndarray] = field(default_factory=list)

    def consider(self, model: keras.Model, logs: Logs) -> None:
        if self._badness(logs) < self._badness(self.logs):
            self.logs, self.weights = logs, model.get_weights()

    def put_in(self, model: keras.Model, kept: Logs) -> Logs:
        """Give the model its best weights in place of those with `kept`. Returns their scores."""
        if not self.logs:
            return kept
        self._displaced = model.get_weights()
        model.set_weights(self.weights)
        return self.logs

    def take_out(self, model: keras.Model) -> None:
        """Let a further fit go on from where Keras would, unless the function set weights."""
        displaced, self._displaced = self._displaced, []
        if not displaced:
            return
        weights = model.get_weights()
        if [array.shape for array in weights] != [array.shape for array in self.weights]:
            self.logs, self.weights = {}, []  # The model has grown, so they no longer fit.
        elif all(map(np.array_equal, weights, self.weights)):
            model.set_weights(displaced)

    def _badness(self, logs: Logs) -> float:
        score = logs.get(self.metric, math.nan)
        if math.isnan(score):
            return math.inf
        return score if self.direction == "min" else -score
