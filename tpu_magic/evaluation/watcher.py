"""The callback that an evaluation adds to each `fit`: it reports, stops, and knows what is kept."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tpu_magic.evaluation.best_epoch import BestEpoch
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import Curve, Fit, as_numbers
from tpu_magic.fitting.context import RunningFit

_SAVE_NO_WEIGHTS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.TerminateOnNaN,
    keras.callbacks.CSVLogger,
)


class Watcher(keras.callbacks.Callback):
    def __init__(
        self,
        context: EvaluationContext,
        curve: Curve,
        best: BestEpoch | None,
        call: RunningFit,
        user_callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        super().__init__()
        self._context, self._curve, self._best, self._call = context, curve, best, call
        self._user_callbacks = user_callbacks
        self._may_be_saved = any(type(one) not in _SAVE_NO_WEIGHTS for one in user_callbacks)
        self._fit = Fit()
        self._first_epoch = 0

    def on_train_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        self._curve.fits.append(self._fit)
        self._context.running_fit, self._context.last_curve = self._fit, self._curve

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        context, numbers = self._context, as_numbers(logs or {})
        self._first_epoch = epoch - len(self._fit.epochs)
        if self._best:
            self._best.consider(self.model, numbers)
        if self._may_be_saved:
            self._fit.checksums.append(checksum(self.model))
        left = self.params["epochs"] - epoch - 1
        context.add_epoch(self._curve, numbers, left)
        context.is_pruned |= context.is_hopeless and left > 0
        if context.is_over:
            self.model.stop_training = True

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        self._context.running_fit = None
        curve, model = self._curve, self.model
        epochs = dict(enumerate(self._fit.epochs, self._first_epoch))
        for callback in self._user_callbacks:
            restores = getattr(callback, "restore_best_weights", False)
            if restores and getattr(callback, "best_weights", None) is not None:
                curve.kept = epochs.get(getattr(callback, "best_epoch", -1), curve.kept)
        if self._fit.checksums:  # A callback of the user's own may have put weights back.
            curve.checksum = self._checksum_of_kept()
            curve.kept = curve.scores_of(checksum(model))
        if self._best:
            curve.kept = self._best.put_in(model, curve.kept)
        if epochs and _averages_weights(model.optimizer):
            # Keras has just swapped in the averages, which no epoch has scored.
            curve.kept = curve.kept | as_numbers(self._call.validate())
        if any(fit.checksums for fit in curve.fits):
            curve.checksum = checksum(model)

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on after the epochs so far."""
        return {
            "first_epoch": self._first_epoch,
            "checksums": self._fit.checksums,
            "reported": self._fit.reported,
            "is_hopeless": self._context.is_hopeless,
            "best": self._best and {"logs": self._best.logs, "weights": self._best.weights},
        }

    def restore(self, state: Mapping[str, Any], epochs: Sequence[Mapping[str, Any]]) -> None:
        """Tell the listener of the epochs again. Its verdicts on them were heard at the time."""
        self._first_epoch, self._fit.checksums = state["first_epoch"], state["checksums"]
        for done, logs in enumerate(epochs, self._first_epoch + 1):
            self._context.add_epoch(self._curve, as_numbers(logs), self.params["epochs"] - done)
        for step, value in state["reported"][len(self._fit.reported) :]:
            self._context.add_score(step, value)
        self._context.is_hopeless = state["is_hopeless"]
        if self._best:
            self._best.logs, self._best.weights = state["best"]["logs"], state["best"]["weights"]

    def _checksum_of_kept(self) -> int | None:
        pairs = zip(self._fit.checksums, self._fit.epochs, strict=True)
        return next((number for number, logs in pairs if logs is self._curve.kept), None)


def checksum(model: keras.Model) -> int:
    """Tells the epochs of a training apart by its last two weights: a kernel and a bias."""
    arrays = (np.asarray(weight.value) for weight in model.trainable_weights[-2:])
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def _averages_weights(optimizer: Any) -> bool:
    return bool(getattr(getattr(optimizer, "inner_optimizer", optimizer), "use_ema", False))
