"""One pass over a feed, on the fast path where that is exact and on the ordinary one otherwise."""

import itertools
import time
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tpu_magic.fitting.context import current_context
from tpu_magic.fitting.engine import Engine, Logs, Phase, Progress
from tpu_magic.fitting.feeds import Feed

_BATCH_HOOKS = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating"}
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)


class Passes:
    """Runs the passes of one call, and knows how long their compilation took."""

    def __init__(
        self, model: Any, engine: Engine, feeds: dict[Phase, Feed], callbacks: Any
    ) -> None:
        self._model = model
        self._engine = engine
        self._feeds = feeds
        self.callbacks = callbacks
        self.ordinary_reasons = {
            phase: reason for phase in feeds if (reason := self._ordinary_reason(phase))
        }
        self._first_steps: dict[Phase, float] = {}
        self._compiled = engine.compiled()
        self._prepared = False

    @property
    def compile_seconds(self) -> float:
        # Keras compiles inside its first step, which is the closest measure of that.
        return self._compiled.compile_seconds + sum(self._first_steps.values())

    def run(self, phase: Phase) -> Logs:
        """The logs of the pass. The device may still be computing them."""
        if phase in self.ordinary_reasons:
            return self._step_by_step(phase)
        if not self._prepared:  # Only now, since a callback may change the model at the start.
            self._prepared = True
            fast = {p: feed for p, feed in self._feeds.items() if p not in self.ordinary_reasons}
            self._compiled.prepare(fast)
        return self._compiled.run(phase, self._feeds[phase], self._progress(phase))

    def _step_by_step(self, phase: Phase) -> Logs:
        model, engine = self._model, self._engine
        begin = getattr(self.callbacks, f"on_{phase}_batch_begin")
        end = getattr(self.callbacks, f"on_{phase}_batch_end")
        engine.reset_metrics(phase)
        batches = engine.batches(self._feeds[phase])
        logs: Logs = {}
        step = 0
        while group := list(itertools.islice(batches, engine.steps_per_call)):
            begin(step)
            started = time.perf_counter()
            logs = engine.step(phase, group)
            self._first_steps.setdefault(phase, time.perf_counter() - started)
            step += len(group)
            end(step - 1, logs)
            if getattr(model, _STOP_FLAGS[phase]):
                break
        return engine.result(phase, logs)

    def _progress(self, phase: Phase) -> Progress | None:
        for callback in self.callbacks.callbacks:
            if isinstance(callback, keras.callbacks.ProgbarLogger) and callback.verbose == 1:
                update = getattr(callback, f"on_{phase}_batch_end")
                return lambda step, logs: update(step, plain(logs))
        return None

    def _ordinary_reason(self, phase: Phase) -> str | None:
        model = self._model
        if not current_context().fast:
            return "fast=False"
        if model.run_eagerly:
            return "the model runs eagerly"
        if overrides(model, f"make_{phase}_function"):
            return f"the model has its own make_{phase}_function"
        if callback := _batch_callback(self.callbacks.callbacks, phase):
            return f"the callback {type(callback).__name__} acts on each batch"
        return self._engine.obstacle(self._feeds[phase])


def plain(logs: Logs) -> Logs:
    """Logs as Keras gives them to callbacks: flat, sorted, and with floats for single numbers.

    This waits for the device. Keras's own version would swallow an interrupt while it does.
    """
    flat: Logs = {}
    for name, value in sorted(logs.items()):
        if isinstance(value, dict):
            flat |= plain(value)
        else:
            array = np.asarray(value)
            flat[name] = float(array.item()) if array.size == 1 else array
    return flat


def overrides(model: Any, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def _batch_callback(callbacks: Iterable[Any], phase: Phase) -> Any:
    for callback in callbacks:
        idle = [keras.callbacks.Callback, keras.callbacks.ProgbarLogger]
        if getattr(callback, "save_freq", None) == "epoch":
            idle += _SAVERS
        for hook in _BATCH_HOOKS[phase]:
            function = getattr(getattr(callback, hook), "__func__", None)
            if not any(function is getattr(kind, hook) for kind in idle):
                return callback
    return None
