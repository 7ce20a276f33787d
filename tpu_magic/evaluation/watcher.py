"""The callback that an evaluation adds to each `fit`: it reports, stops, and knows what is kept."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tpu_magic.data.batches import Batches
from tpu_magic.data.row_hashes import count_of, sample_hash
from tpu_magic.evaluation.best_epoch import BestEpoch
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import Curve, Fit, as_numbers, digests_of, has_diverged
from tpu_magic.evaluation.script import FitRecord, as_logs
from tpu_magic.fitting.context import RunningFit
from tpu_magic.fitting.engine import overrides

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
    ) -> None:
        super().__init__()
        self._context, self._curve, self._best, self._call = context, curve, best, call
        self._may_be_saved = any(type(one) not in _SAVE_NO_WEIGHTS for one in call.callbacks)
        self._fit = Fit()
        self._first_epoch = 0
        curve.fits.append(self._fit)
        context.fits.append(self._fit)
        trained, scored = (_arrays_of(call.feeds.get(phase)) for phase in ("train", "test"))
        context.calls.append(
            FitRecord(
                rows=count_of(trained),
                sample=sample_hash(trained),
                is_own_fit=overrides(call.model, "fit"),
            )
        )
        curve.validation_rows, curve.validation_sample = count_of(scored), sample_hash(scored)
        context.last_curve, context.validation = curve, call.validation

    def on_test_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        """These weights get the epoch's scores. At its end, a callback may put in others."""
        if self._may_be_saved:
            self._fit.digests[len(self._fit.epochs)] = digests_of(self.model)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        context = self._context
        self._first_epoch = epoch - len(self._fit.epochs)
        if len(self._fit.epochs) not in self._fit.digests:
            self.on_test_begin()
        left = self.params["epochs"] - epoch - 1
        context.add_epoch(self._curve, logs or {}, left)
        if self._best:
            self._best.consider(self.model, self._fit.epochs[-1])
        context.is_pruned |= context.is_hopeless and left > 0
        if scripted := context.scripted:
            self.model.stop_training = len(self._fit.epochs) >= len(scripted.epochs)
        if context.is_over:
            self.model.stop_training = True

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        curve, model, fit = self._curve, self.model, self._fit
        if fit.epochs:
            number = self._restored_epoch()
            curve.kept, curve.digests = fit.epochs[number], fit.digests.get(number, [])
        best = self._best.put_in(model) if self._best else {}
        digests, is_scored = digests_of(model), True
        if best:
            curve.kept, curve.digests = best, []
        if self._may_be_saved:  # A callback of the user's own may have put in any weights.
            scores = curve.scores_of(digests)
            curve.kept, is_scored = scores or curve.kept, bool(scores)
        # With `validation_freq`, the last epoch may not have been validated.
        is_scored &= not self._call.validation or any(n.startswith("val_") for n in curve.kept)
        # With `use_ema`, Keras has just swapped in the averages.
        if fit.epochs and (not is_scored or _averages_weights(model.optimizer)):
            curve.kept = curve.completed(as_numbers(self._call.validate()))
        curve.digests = digests

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on after the epochs so far."""
        return {
            "first_epoch": self._first_epoch,
            "digests": list(self._fit.digests.items()),
            "reported": self._fit.reported,
            "scores": self._context.calls[-1].scores,
            "is_hopeless": self._context.is_hopeless,
            "best": self._best and self._best.state(),
        }

    def restore(self, state: Mapping[str, Any], epochs: Sequence[Mapping[str, Any]]) -> None:
        """Tell the listener of the epochs again. Its verdicts on them were heard at the time."""
        self._first_epoch, self._fit.digests = state["first_epoch"], dict(state["digests"])
        self._context.calls[-1].scores[:] = state["scores"]
        for done, logs in enumerate(epochs, self._first_epoch + 1):
            self._context.add_epoch(self._curve, logs, self.params["epochs"] - done)
        for step, value in state["reported"][len(self._fit.reported) :]:
            self._context.add_score(step, value)
        self._context.is_hopeless = state["is_hopeless"]
        if self._best:
            self._best.restore(state["best"])

    def _restored_epoch(self) -> int:
        """The number in this fit of the epoch that `EarlyStopping` went back to, or of the last."""
        found = last = len(self._fit.epochs) - 1
        for callback in self._call.callbacks:
            restores = getattr(callback, "restore_best_weights", False)
            if restores and getattr(callback, "best_weights", None) is not None:
                number = getattr(callback, "best_epoch", -1) - self._first_epoch
                found = number if 0 <= number <= last else found
        return found


class Prompter(keras.callbacks.Callback):
    """In a refit it runs around each callback of the user's, and puts the winner's logs in."""

    def __init__(self, context: EvaluationContext) -> None:
        super().__init__()
        self._context = context

    def on_test_end(self, logs: dict[str, Any]) -> None:
        heard = self._heard(len(self._context.calls[-1].epochs))
        logs.update({name: heard[f"val_{name}"] for name in logs if f"val_{name}" in heard})

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if not has_diverged(as_numbers(logs)):  # That must not be covered up.
            logs.update(self._heard(len(self._context.calls[-1].epochs)))

    def on_train_end(self, logs: dict[str, Any]) -> None:
        logs.update(self._heard(len(self._context.calls[-1].epochs) - 1))

    def _heard(self, epoch: int) -> dict[str, Any]:
        epochs = scripted.epochs if (scripted := self._context.scripted) else []
        return as_logs(epochs[epoch]) if 0 <= epoch < len(epochs) else {}


def _arrays_of(feed: Batches | None) -> Any:
    return feed.table.arrays[:2] if feed and feed.table else None


def _averages_weights(optimizer: Any) -> bool:
    """Or may do so: one that wraps others passes this last step of training on to them."""
    finalize = getattr(type(optimizer), "finalize_variable_values", None)
    is_stock = finalize in (None, keras.Optimizer.finalize_variable_values)
    return bool(getattr(optimizer, "use_ema", False)) or not is_stock
