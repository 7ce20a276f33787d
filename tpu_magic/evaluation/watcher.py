"""The callback that an evaluation adds to each `fit`: it reports, stops, and knows what is kept."""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy as np

from tpu_magic.data.arrays import rows_of
from tpu_magic.data.batches import Batches
from tpu_magic.data.digest import sample_hash
from tpu_magic.data.weights import copy_on_device, is_immutable, is_large, on_host, weight_digest
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import Curve, Fit, WeightDigests, as_numbers, digests_of
from tpu_magic.fitting.context import RunningFit
from tpu_magic.fitting.engine import overrides
from tpu_magic.storage.records import Logs

_SAVE_NO_WEIGHTS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.TerminateOnNaN,
    keras.callbacks.CSVLogger,
    keras.callbacks.History,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.TensorBoard,
)
_frozen_copies: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()  # By digest.


class Watcher(keras.callbacks.Callback):
    def __init__(
        self, context: EvaluationContext, curve: Curve, best: "BestEpoch | None", call: RunningFit
    ) -> None:
        super().__init__()
        self._context, self._curve, self._best, self._call = context, curve, best, call
        self._may_be_saved = any(type(one) not in _SAVE_NO_WEIGHTS for one in call.callbacks)
        trained, scored = (_arrays_of(call.feeds.get(phase)) for phase in ("train", "test"))
        self._fit = Fit(rows=rows_of(trained), sample=sample_hash(trained))
        self._fit.is_own_fit = overrides(call.model, "fit")
        self._digests: dict[int, WeightDigests] = {}  # By the epoch's number in this fit.
        self._first_epoch, self._earlier_reports = 0, len(context.reported)
        curve.fits.append(self._fit)
        context.calls.append(self._fit)
        curve.validation_rows, curve.validation_sample = rows_of(scored), sample_hash(scored)
        context.last_curve, context.validation = curve, call.validation

    def on_test_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        """These weights get the epoch's scores. At its end, a callback may put in others."""
        if self._may_be_saved:
            self._digests[len(self._fit.epochs)] = digests_of(self.model)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        context, done = self._context, len(self._fit.epochs)
        self._first_epoch = epoch - done
        if done not in self._digests:
            self.on_test_begin()
        left = self.params["epochs"] - epoch - 1
        context.add_epoch(self._curve, logs or {}, left)
        if self._best:
            self._best.consider(self.model, self._curve.epochs[-1])
        context.is_pruned |= context.is_hopeless and left > 0
        if scripted := context.scripted:
            self.model.stop_training = done + 1 >= len(scripted.epochs)
        if context.is_over:
            self.model.stop_training = True

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        curve, model = self._curve, self.model
        if epochs := curve.epochs[len(curve.epochs) - len(self._fit.epochs) :]:
            curve.scored += [(digests, epochs[number]) for number, digests in self._digests.items()]
            curve.kept = epochs[self._restored_epoch()]
        if self._best and self._best.logs:
            self._best.put_in(model)
            curve.kept = self._best.logs
        digests = digests_of(model)
        # A callback of the user's own may have put in any weights.
        scores = curve.scores_of(digests) if self._may_be_saved else curve.kept
        curve.kept = scores or curve.kept
        # With `validation_freq`, the last epoch may not have been validated.
        lacks_scores = self._call.validation and not any(n.startswith("val_") for n in curve.kept)
        # With `use_ema`, Keras has just swapped in the averages.
        if epochs and (scores is None or lacks_scores or _averages_weights(model.optimizer)):
            curve.kept = curve.completed(as_numbers(self._call.validate()))
        curve.scored.append((digests, curve.kept))

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on after the epochs so far."""
        return {
            "first_epoch": self._first_epoch,
            "digests": list(self._digests.items()),
            "reported": self._context.reported[self._earlier_reports :],
            "scores": self._fit.scores,
            "is_hopeless": self._context.is_hopeless,
            "best": self._best and {"logs": self._best.logs, "weights": self._best.values},
        }

    def restore(self, state: Mapping[str, Any], epochs: Sequence[Mapping[str, Any]]) -> None:
        """Tell the listener of the epochs again. Its verdicts on them were heard at the time."""
        context = self._context
        self._first_epoch, self._digests = state["first_epoch"], dict(state["digests"])
        self._fit.scores = state["scores"]
        for done, logs in enumerate(epochs, self._first_epoch + 1):
            context.add_epoch(self._curve, logs, self.params["epochs"] - done)
        for step, value in state["reported"][len(context.reported) - self._earlier_reports :]:
            context.add_score(step, value)
        context.is_hopeless = state["is_hopeless"]
        if self._best:
            self._best.logs, self._best.values = state["best"]["logs"], state["best"]["weights"]

    def _restored_epoch(self) -> int:
        """The number in this fit of the epoch that `EarlyStopping` went back to, or of the last."""
        found = last = len(self._fit.epochs) - 1
        for callback in self._call.callbacks:
            restores = getattr(callback, "restore_best_weights", False)
            if restores and getattr(callback, "best_weights", None) is not None:
                number = getattr(callback, "best_epoch", -1) - self._first_epoch
                found = number if 0 <= number <= last else found
        return found


class BestEpoch:
    """`keep="best"`: the weights of a model's best epoch, over all of its fits."""

    def __init__(self, metric: str, direction: str) -> None:
        self._metric, self._sign = metric, 1 if direction == "min" else -1
        self.logs: Logs = {}  # Empty until an epoch has the metric.
        self.values: list[np.ndarray] = []
        self._displaced: list[np.ndarray] = []  # The last fit's, while the best take their place.

    def begin_fit(self, model: keras.Model) -> None:
        """Let a further fit go on from where Keras would, unless the function set weights."""
        displaced, self._displaced = self._displaced, []
        if [tuple(one.shape) for one in model.weights] != [one.shape for one in self.values]:
            self.logs, self.values = {}, []  # The model has grown, so they no longer fit.
        elif displaced and all(map(np.array_equal, self.values, map(_copy, model.weights))):
            _swap_in(model, displaced)

    def consider(self, model: keras.Model, logs: Logs) -> None:
        best = self._sign * self.logs[self._metric] if self.logs else math.inf
        if self._sign * logs.get(self._metric, math.nan) < best:
            self.logs, self.values = logs, list(map(_copy, model.weights))

    def put_in(self, model: keras.Model) -> None:
        self._displaced = _swap_in(model, self.values)


def _swap_in(model: keras.Model, values: list[np.ndarray]) -> list[np.ndarray]:
    """Give the model's weights these values, and return those that they had."""
    before = list(map(_copy, model.weights))
    for weight, old, new in zip(model.weights, before, values, strict=False):
        if new is not old:  # A frozen weight keeps its array, which other trials may share.
            weight.assign(new)
    return before


def _copy(weight: keras.Variable) -> np.ndarray:
    """A weight's value on the host. A frozen base is copied once, for all epochs and trials."""
    if weight.trainable or not is_large(weight) or not is_immutable(weight.value):
        return np.array(on_host(weight))
    digest = weight_digest(weight)
    if (copy := _frozen_copies.get(digest)) is None:
        copy = _frozen_copies[digest] = on_host(copy_on_device(weight.value))
    return copy


def _arrays_of(feed: Batches | None) -> Any:
    return feed.table.arrays[:2] if feed and feed.table else None


def _averages_weights(optimizer: Any) -> bool:
    """Or may do so: one that wraps others passes this last step of training on to them."""
    finalize = getattr(type(optimizer), "finalize_variable_values", None)
    is_stock = finalize in (None, keras.Optimizer.finalize_variable_values)
    return bool(getattr(optimizer, "use_ema", False)) or not is_stock
