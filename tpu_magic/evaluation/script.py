"""What the validation rows decided in each `fit`, and a refit that does the same without them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.patching import patched
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import Curve, Digests, Fit, Logs, digests_of

# Settings with which Keras's own callbacks decide nothing.
_DISARMED: dict[type, dict[str, Any]] = {
    keras.callbacks.EarlyStopping: {"patience": math.inf, "restore_best_weights": False},
    keras.callbacks.ReduceLROnPlateau: {"patience": math.inf},
    keras.callbacks.ModelCheckpoint: {"save_best_only": False},
}


def decisions_of(context: EvaluationContext, model: Any, own: Curve | None) -> dict[str, Any]:
    """For the result: each fit's epochs up to the weights that were kept, and any changing rates.

    `model` is the one that the function returned, and `own` its curve.
    """
    counts = {id(fit): _count_to(fit.kept, fit) or len(fit.epochs) for fit in context.fits}
    for curve in context.curves:
        kept = curve.kept
        if curve is own and isinstance(model, keras.Model) and any(f.digests for f in curve.fits):
            kept = curve.scores_of(digests_of(model)) or kept
        for place, fit in reversed(list(enumerate(curve.fits))):
            if count := _count_to(kept, fit):  # What later fits did was not kept.
                counts |= {id(fit): count} | {id(later): 0 for later in curve.fits[place + 1 :]}
                break
    rates = [
        fit.rates or [logs["learning_rate"] for logs in fit.epochs if "learning_rate" in logs]
        for fit in context.fits
    ]
    rates = [each if len(set(each)) > 1 else [] for each in rates]
    return {"kept_epochs": list(counts.values()), "rates": rates if any(rates) else []}


def _count_to(kept: Logs, fit: Fit) -> int | None:
    """Scores that were validated again are a new dict, but have their epoch's training loss."""
    numbered = list(enumerate(fit.epochs, 1))[::-1]
    same = (n for n, logs in numbered if logs is kept)
    alike = (n for n, logs in numbered if "loss" in logs and logs["loss"] == kept.get("loss"))
    return next(same, None) or next(alike, None)


class Script:
    """Holds a refit to the winner's epochs and rates. `cleanup` ends with the evaluation."""

    def __init__(self, context: EvaluationContext, cleanup: ExitStack) -> None:
        self._context, self._cleanup = context, cleanup
        self._prompters: list[_Prompter] = []

    def prompter(self, given: Sequence[keras.callbacks.Callback]) -> keras.callbacks.Callback:
        """For the next `fit`, which has the `given` callbacks."""
        plan = self._context.evaluation.refit or ()
        if len(self._prompters) >= len(plan):
            raise TpuMagicError(
                "The refit calls `fit` more often than the winner is known to have, so its epochs "
                "are unknown. Make the number of calls independent of the scores. If an earlier "
                "release trained the winner, scan again with `fresh=True`."
            )
        self.undo_going_back()
        for callback in given:
            for kind in filter(lambda kind: isinstance(callback, kind), _DISARMED):
                for name, value in _DISARMED[kind].items():
                    self._cleanup.enter_context(patched(callback, name, value))
        self._prompters.append(_Prompter(self._context, *plan[len(self._prompters)]))
        return self._prompters[-1]

    def undo_going_back(self) -> None:
        """The function may have loaded the weights of the epoch that looked best."""
        for prompter in self._prompters[-1:]:
            prompter.undo_going_back()


class _Prompter(keras.callbacks.Callback):
    """It follows the user's callbacks and the watcher, and so has the last word."""

    def __init__(self, context: EvaluationContext, epochs: int, rates: Sequence[float]) -> None:
        super().__init__()
        self._context, self._epochs, self._rates = context, epochs, rates
        self._earlier: list[Digests] = []
        self._latest: list[tuple[keras.Variable, np.ndarray]] = []

    def on_train_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        self._note_weights()

    def on_epoch_begin(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        if self._rates:
            with suppress(TypeError):  # A schedule cannot be set, and needs no help.
                rate = self._rates[min(self._done, len(self._rates) - 1)]
                self.model.optimizer.learning_rate = rate

    def on_test_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        if self._epochs:  # Before any callback has seen a score.
            self._note_weights()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        if self._epochs:
            self.undo_going_back()
            self._note_weights()
        self.model.stop_training = self._context.is_over or self._done >= self._epochs

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        if self._epochs:
            self.undo_going_back()
        else:  # It ran one epoch all the same, as the function may read its history.
            self._put_back()

    def undo_going_back(self) -> None:
        if digests_of(self.model) in self._earlier[1:-1]:
            self._put_back()

    @property
    def _done(self) -> int:
        return len(self._context.fits[-1].epochs)

    def _note_weights(self) -> None:
        digests, weights = digests_of(self.model), self.model.weights
        if digests in self._earlier[-1:]:
            return
        first = self._earlier[0] if self._earlier else digests
        self._earlier.append(digests)
        # A frozen base is as it was, and is not copied.
        self._latest = [
            (weight, np.array(weight.value))
            for weight, now, before in zip(weights, digests, first, strict=True)
            if now != before or not self._epochs
        ]

    def _put_back(self) -> None:
        for weight, value in self._latest:
            weight.assign(value)
