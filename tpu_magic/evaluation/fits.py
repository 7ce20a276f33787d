"""Following the `fit` calls of one evaluation, through the callbacks that it adds to each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import keras
from keras.callbacks import BackupAndRestore, Callback, History

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.common.patching import patched
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import (
    UNLIKE_THE_WINNER,
    Curve,
    as_heard,
    as_logs,
    as_numbers,
    has_diverged,
)
from tpu_magic.evaluation.held_out import HeldOut
from tpu_magic.evaluation.isolation import SharedKeras
from tpu_magic.evaluation.progress.resumer import Resumer
from tpu_magic.evaluation.progress.saving import SavedProgress
from tpu_magic.evaluation.seen_rows import SeenRows
from tpu_magic.evaluation.watcher import BestEpoch, Watcher
from tpu_magic.fitting import keras_patches
from tpu_magic.fitting.context import FitObserver, RunningFit
from tpu_magic.identity.file_access import hear_stream


class Fits(FitObserver):
    """The observer of one evaluation. It adds its callbacks to each `fit`, and notes the rows.

    A `fit` that a callback makes, such as that of a probe, is no part of the evaluation.
    Every other `fit` is passed on to the observer `runner`, with all its callbacks.
    """

    def __init__(
        self,
        context: EvaluationContext,
        data: Arguments,
        progress: SavedProgress,
        shared: SharedKeras,
        runner: FitObserver,
    ) -> None:
        self._context, self._progress = context, progress
        self._shared, self._runner = shared, runner
        self.seen = SeenRows(data) if context.evaluation.save_model else None
        self.held_out = HeldOut(context.setup.splits, data, context.setup.model)
        self._curves: WeakKeyDictionary[keras.Model, Curve] = WeakKeyDictionary()
        self._best: WeakKeyDictionary[keras.Model, BestEpoch] = WeakKeyDictionary()
        self._callbacks_met: set[int] = set()

    def curve_of(self, model: object) -> Curve | None:
        """None unless the function has fitted that very model."""
        return self._curves.get(model) if isinstance(model, keras.Model) else None

    def on_call(self, method: str, model: keras.Model, arguments: Mapping[str, Any]) -> None:
        if method in ("fit", "train_on_batch"):
            # The function gets copies of the optimizers among its parameters.
            params = self._context.evaluation.params
            keras_patches.refuse_decay_among([*vars(model).values(), *params.values()])
        for name in ("x", "validation_data"):  # `tf.data` reads its files natively.
            hear_stream(arguments.get(name))
        if not self._context.is_in_fit:
            self.held_out.note(method, arguments)
            if self.seen:
                self.seen.note(method, model, arguments)

    def on_scores(self, logs: dict[str, Any]) -> dict[str, Any]:
        scores = self._context.calls[-1].scores
        if (scripted := self._context.scripted) and len(scores) < len(scripted.scores):
            logs = logs | as_logs(scripted.scores[len(scores)])
        scores.append(as_heard(logs))
        return logs

    @contextmanager
    def running(self, fit: RunningFit) -> Iterator[list[Callback]]:
        if self._context.is_in_fit:
            yield fit.callbacks
            return
        callbacks = self._with_ours(replace(fit, callbacks=_without_backups(fit.callbacks)))
        with (
            patched(self._context, "is_in_fit", True),
            self._runner.running(replace(fit, callbacks=callbacks)) as callbacks,
        ):
            yield callbacks

    def _with_ours(self, call: RunningFit) -> list[Callback]:
        context, model, given = self._context, call.model, call.callbacks
        context.stop_if_over()
        script = context.evaluation.refit
        if script and len(context.calls) == len(script):
            raise TpuMagicError(UNLIKE_THE_WINNER)
        for callback in given:
            # An id comes back only for a new callback, which has nothing to forget.
            if id(callback) not in self._callbacks_met:
                self._callbacks_met.add(id(callback))
                self._shared.make_forget(callback)
        watcher = Watcher(context, self._curve(model), self._best_epoch(model), call)
        # Keras would add its own last, too late for the resumer to fill it in.
        has_history = any(isinstance(one, History) for one in given)
        history = [] if has_history else [History()]
        resumer = Resumer(self._progress, watcher, call, [*given, *history])
        if script:
            scripted = ScriptedLogs(context)
            given = [scripted, *(each for own in given for each in (own, scripted))]
        return [*given, watcher, *history, resumer]

    def _curve(self, model: keras.Model) -> Curve:
        if model not in self._curves:
            shapes = [tuple(weight.shape) for weight in model.weights]
            self._curves[model] = Curve(len(self._context.curves), shapes)
            self._context.curves.append(self._curves[model])
        return self._curves[model]

    def _best_epoch(self, model: keras.Model) -> BestEpoch | None:
        setup = self._context.setup
        if setup.keep != "best":
            return None
        best = self._best.setdefault(model, BestEpoch(setup.metric, setup.direction))
        best.begin_fit(model)
        return best


class ScriptedLogs(Callback):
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


def _without_backups(callbacks: list[Callback]) -> list[Callback]:
    """A backup could reach another trial, and lacks the history and the seeds of its own."""
    kept = [callback for callback in callbacks if not isinstance(callback, BackupAndRestore)]
    if len(kept) < len(callbacks):
        inform("BackupAndRestore is left out, because the scan saves each trial's progress itself.")
    return kept
