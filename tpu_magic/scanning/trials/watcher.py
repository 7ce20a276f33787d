"""The callback that a trial adds to each `fit`: it reports, stops, and knows the epoch kept."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import keras

from tpu_magic.scanning.trials.runner import Setup

Logs = dict[str, float]
# Keras 3.13 lets these keep their best score, so a shared one judges a trial by an earlier trial.
_REMEMBER_A_BEST = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau)


def has_diverged(logs: Mapping[str, float]) -> bool:
    return not all(math.isfinite(logs.get(name, 0.0)) for name in ("loss", "val_loss"))


class TrialWatch:
    """What the `fit` calls of one trial have done so far."""

    def __init__(self, setup: Setup, report: Callable[[int, Logs], bool]) -> None:
        self.setup = setup
        self.epochs: list[Logs] = []
        self.diverged = False
        self.pruned = False
        self._report = report
        self._callbacks_seen: set[int] = set()
        # For each model's last `fit`: the logs of its epochs, and of the one whose weights stayed.
        self._fits: dict[int, tuple[list[Logs], Logs]] = {}

    def callbacks(self, model: Any, user_callbacks: Sequence[Any]) -> list["_FitWatcher"]:
        for callback in user_callbacks:
            if type(callback) in _REMEMBER_A_BEST and id(callback) not in self._callbacks_seen:
                self._callbacks_seen.add(id(callback))
                callback.best = None
        return [_FitWatcher(self, id(model), user_callbacks)]

    def epoch_ended(self, logs: Logs, *, is_last: bool) -> bool:
        """Whether training should stop."""
        self.epochs.append(logs)
        self.diverged |= has_diverged(logs)
        is_hopeless = self._report(len(self.epochs) - 1, logs)
        self.pruned |= is_hopeless and not is_last
        return self.diverged or self.pruned

    def fit_ended(self, model_id: int, epochs: list[Logs], kept: Logs) -> None:
        self._fits.pop(model_id, None)
        self._fits[model_id] = epochs, kept

    def history(self) -> dict[str, list[float]]:
        names = dict.fromkeys(name for logs in self.epochs for name in logs)
        return {name: [logs[name] for logs in self.epochs if name in logs] for name in names}

    def describing(self, model: Any, metrics: Logs) -> Logs:
        """`metrics`, with those of the last epoch replaced by those of the weights in `model`."""
        if not self._fits:
            return metrics
        epochs, kept = self._fits.get(id(model)) or next(reversed(self._fits.values()))
        if kept is epochs[-1]:
            return metrics
        last = {name: value for logs in epochs for name, value in logs.items()}
        # A value that `fit` did not log is the function's own, such as a test score or a mean.
        return {
            name: kept.get(name, math.nan) if last.get(name) == value else value
            for name, value in metrics.items()
        }


class _FitWatcher(keras.callbacks.Callback):
    def __init__(self, watch: TrialWatch, model_id: int, user_callbacks: Sequence[Any]) -> None:
        super().__init__()
        self._watch = watch
        self._model_id = model_id
        self._user_callbacks = list(user_callbacks)
        self._epochs: dict[int, Logs] = {}
        self._best: tuple[float, int, list[Any]] | None = None

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        numbers = self._epochs[epoch] = {}
        for name, value in (logs or {}).items():
            with suppress(TypeError, ValueError):  # Such as a score for each class.
                numbers[name] = float(value)
        setup = self._watch.setup
        if setup.keep == "best":
            badness = numbers.get(setup.metric, math.nan) * (1 if setup.direction == "min" else -1)
            if badness < (self._best[0] if self._best else math.inf):
                self._best = badness, epoch, self.model.get_weights()
        is_last = epoch + 1 == (self.params or {}).get("epochs")
        if self._watch.epoch_ended(numbers, is_last=is_last):
            self.model.stop_training = True

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        if not self._epochs:
            return
        kept = max(self._epochs)
        for callback in self._user_callbacks:
            restores = getattr(callback, "restore_best_weights", False)
            if restores and getattr(callback, "best_weights", None) is not None:
                kept = getattr(callback, "best_epoch", kept)
        if self._best is not None:
            _, kept, weights = self._best
            self.model.set_weights(weights)
            self._best = None
        epochs = list(self._epochs.values())
        self._watch.fit_ended(self._model_id, epochs, self._epochs.get(kept, epochs[-1]))
