"""The callback that an evaluation adds to each `fit`: it reports, stops, and knows what is kept."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tpu_magic.data.weights import on_host
from tpu_magic.evaluation.best_epoch import BestEpoch
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import Curve, Fit, as_numbers, digests_of
from tpu_magic.evaluation.validation import Validation
from tpu_magic.fitting.callbacks import runs_users_code
from tpu_magic.fitting.context import RunningFit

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
        self._may_set_rates = any(map(runs_users_code, user_callbacks))
        self._fit = Fit()
        self._first_epoch = 0

    def on_train_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        if self._context.last_curve is None and self._context.setup.size_limits:
            self._context.stop_if_too_large(self.model.count_params() if self.model.built else 0)
        for before in self._curve.fits[-1:]:  # The function may have loaded a checkpoint since.
            if before.digests:
                before.kept = self._curve.scores_of(digests_of(self.model)) or before.kept
        self._curve.fits.append(self._fit)
        self._context.fits.append(self._fit)
        if earlier := self._context.last_curve:
            earlier.validation = None  # A loop over folds must free its rows too.
        self._curve.validation = Validation.of(self._call)
        self._context.running_fit, self._context.last_curve = self._fit, self._curve

    def on_epoch_begin(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        if self._may_set_rates and isinstance(self.model.optimizer, keras.Optimizer):
            self._fit.rates.append(float(on_host(self.model.optimizer.learning_rate)))

    def on_test_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        """These weights get the epoch's scores. At its end, a callback may put in others."""
        if self._may_be_saved:
            self._fit.digests[len(self._fit.epochs)] = digests_of(self.model)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        context, numbers = self._context, as_numbers(logs or {})
        self._first_epoch = epoch - len(self._fit.epochs)
        if self._best:
            self._best.consider(self.model, numbers)
        if len(self._fit.epochs) not in self._fit.digests:
            self.on_test_begin()
        left = self.params["epochs"] - epoch - 1
        context.add_epoch(self._curve, numbers, left)
        context.is_pruned |= context.is_hopeless and left > 0
        if context.is_over:
            self.model.stop_training = True

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        self._context.running_fit = None
        curve, model, fit = self._curve, self.model, self._fit
        if fit.epochs:
            number = self._restored_epoch()
            curve.kept, curve.digests = fit.epochs[number], fit.digests.get(number, [])
        fit.kept = curve.kept
        best = self._best.put_in(model) if self._best else {}
        digests, is_scored = digests_of(model), True
        if best:
            curve.kept, curve.digests = best, []
        if self._may_be_saved:  # A callback of the user's own may have put in any weights.
            scores = curve.scores_of(digests)
            curve.kept, is_scored = scores or curve.kept, bool(scores)
            fit.kept = fit.kept if best else curve.kept
        # With `use_ema`, Keras has just swapped in the averages.
        if fit.epochs and (not is_scored or _averages_weights(model.optimizer)):
            curve.kept = curve.completed(as_numbers(self._call.validate()))
        curve.digests = digests

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on after the epochs so far."""
        return {
            "first_epoch": self._first_epoch,
            "checksums": [],  # The second release needs this entry.
            "digests": list(self._fit.digests.items()),
            "reported": self._fit.reported,
            "rates": self._fit.rates,
            "is_hopeless": self._context.is_hopeless,
            "best": self._best and self._best.state(),
        }

    def restore(self, state: Mapping[str, Any], epochs: Sequence[Mapping[str, Any]]) -> None:
        """Tell the listener of the epochs again. Its verdicts on them were heard at the time."""
        self._first_epoch, self._fit.digests = state["first_epoch"], dict(state.get("digests", ()))
        self._fit.rates = state.get("rates", [])
        for done, logs in enumerate(epochs, self._first_epoch + 1):
            self._context.add_epoch(self._curve, as_numbers(logs), self.params["epochs"] - done)
        for step, value in state["reported"][len(self._fit.reported) :]:
            self._context.add_score(step, value)
        self._context.is_hopeless = state["is_hopeless"]
        if self._best:
            self._best.restore(state["best"])

    def _restored_epoch(self) -> int:
        """The number in this fit of the epoch that `EarlyStopping` went back to, or of the last."""
        found = last = len(self._fit.epochs) - 1
        for callback in self._user_callbacks:
            restores = getattr(callback, "restore_best_weights", False)
            if restores and getattr(callback, "best_weights", None) is not None:
                number = getattr(callback, "best_epoch", -1) - self._first_epoch
                found = number if 0 <= number <= last else found
        return found


def _averages_weights(optimizer: Any) -> bool:
    return bool(getattr(getattr(optimizer, "inner_optimizer", optimizer), "use_ema", False))
