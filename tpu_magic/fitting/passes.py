"""One pass over a feed, on the fast path where that is exact and on the ordinary one otherwise."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np

from tpu_magic.common.notices import inform, notify_once_per_process
from tpu_magic.common.patching import patched
from tpu_magic.data.arrays import map_leaves
from tpu_magic.data.batches import Batches
from tpu_magic.data.table import Batch
from tpu_magic.data.weights import on_host
from tpu_magic.fitting.callbacks import batch_callback, runs_users_code
from tpu_magic.fitting.context import current_context
from tpu_magic.fitting.engine import (
    CompiledPasses,
    FitEngine,
    Phase,
    StepListener,
    StepLogs,
    Untraceable,
    final_logs,
    overrides,
)
from tpu_magic.upstream.names import installed, tested

_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Passes:
    """Runs the passes of one call, and knows how long their compilation took.

    Keras traces a phase at its first step, and again after `make_train_function(force=True)`.
    Where a callback could tell, the fast path traces at those same moments.
    """

    def __init__(
        self,
        model: keras.Model,
        engine: FitEngine,
        feeds: dict[Phase, Batches],
        callbacks: Any,
        *,
        is_watched: bool = False,
    ) -> None:
        self._model = model
        self._engine = engine
        self._feeds = dict(feeds)
        self.callbacks = callbacks
        # Whether the user's code runs between passes, where it may change anything.
        self._is_watched = is_watched or any(map(runs_users_code, callbacks.callbacks))
        self._ordinary_reasons: dict[Phase, str] = {}
        self._failure = ""  # The notice that is due if Keras can run what we could not trace.
        self._first_steps: dict[Phase, float] = {}
        self._functions: dict[Phase, Any] = {}  # Keras's step function, at each phase's last pass.
        self._traced_early: set[Phase] = set()

    @cached_property
    def _compiled(self) -> CompiledPasses:
        return self._engine.compiled()

    @property
    def compile_seconds(self) -> float:
        # Keras compiles inside its first step, which is the closest measure of that.
        return self._compiled.compile_seconds + sum(self._first_steps.values())

    @property
    def ordinary_reason(self) -> str | None:
        """Why a pass went a batch at a time, if one did."""
        return next(iter(self._ordinary_reasons.values()), None)

    def run(self, phase: Phase) -> StepLogs:
        """The logs of the pass, perhaps still on the device."""
        feed = self._feeds[phase]
        if self._is_watched and phase in self._functions and phase not in self._ordinary_reasons:
            self._compiled.reload(phase, feed)
        function = getattr(self._model, f"{phase}_function")
        if phase not in self._functions or function is not self._functions[phase]:
            self._functions[phase] = function
            self._choose_path(phase)
        # Told to stop before a pass, Keras still takes its first step.
        if phase not in self._ordinary_reasons and not getattr(self._model, _STOP_FLAGS[phase]):
            return self._compiled.run(phase, feed, self._progress(phase))
        self._engine.reset_metrics(phase)
        logs = self._step_by_step(phase, partial(self._engine.step, phase))
        # A metric may return its variable, which the next pass changes.
        return map_leaves(on_host, final_logs(self._model, logs))

    def check_loss(self, logs: StepLogs) -> None:
        """After a fast pass. The loss is a running mean, so one bad batch still shows in it."""
        if "train" not in self._ordinary_reasons:
            for callback in self.callbacks.callbacks:
                if type(callback) is keras.callbacks.TerminateOnNaN:
                    callback.on_batch_end((self._feeds["train"].steps or 1) - 1, logs)

    def explain_slowness(self) -> None:
        reason = self.ordinary_reason
        if reason and current_context().fast and not self._failure:  # That has its own notice.
            inform(f"`fit` goes a batch at a time, which is slower, because {reason}.")

    @contextmanager
    def evaluating(self, feed: Batches, callbacks: Any) -> Iterator[None]:
        """Validate with what a model's own `evaluate` has passed on, in this block.

        The step is traced once, as in Keras, unless a table has other rows than the last time.
        """
        known = self._feeds.get("test", feed)
        has_table = known.table or feed.table
        serves = not has_table or known is feed or known.digest() == feed.digest()
        self._feeds["test"] = known if has_table and serves else feed
        if not serves or batch_callback(callbacks.callbacks, "test"):
            self._functions.pop("test", None)
        with patched(self, "callbacks", callbacks):
            yield

    def score(self) -> StepLogs:
        """A pass of `evaluate` or of a validation, with its callbacks."""
        self._model.make_test_function()
        if getattr(self._model, "stop_evaluating", True):  # Setting a model's attribute is slow.
            self._model.stop_evaluating = False
        self.callbacks.on_test_begin()
        logs = plain(self.run("test"))
        self.callbacks.on_test_end(logs)
        return logs

    def predict(self) -> Any:
        """A pass of `predict`, with its callbacks."""
        outputs: list[Any] = []

        def step(batches: list[Batch]) -> StepLogs:
            outputs.append(_joined([self._engine.predict(batch) for batch in batches]))
            return {"outputs": outputs[-1]}

        self._model.make_predict_function()
        self._model.stop_predicting = False
        self.callbacks.on_predict_begin()
        if predictions := self._compiled_predictions():
            progress = self._progress("predict")
            for number, output in enumerate(predictions):
                outputs.append(output)
                if progress:
                    progress(number, {})
        else:
            self._step_by_step("predict", step)
        self.callbacks.on_predict_end()
        return _joined(outputs)

    def _compiled_predictions(self) -> Iterator[Any] | None:
        """They are computed ahead, so None where that could be told from Keras's way."""
        if not (self._model.stop_predicting or self._obstacle("predict")):
            try:
                return self._engine.compiled_predictions(self._feeds["predict"])
            except Untraceable as failure:
                self._failure = _untraceable_notice(failure)
        return None

    def _choose_path(self, phase: Phase) -> None:
        if reason := self._ordinary_reasons.get(phase) or self._obstacle(phase):
            self._ordinary_reasons[phase] = reason
        elif phase in self._traced_early:
            self._traced_early.remove(phase)
        else:
            if not self._is_watched and len(self._functions) == 1:
                others = self._feeds.keys() - {phase}
                self._traced_early = {p for p in others if not self._obstacle(p)}
            try:
                self._compiled.prepare({p: self._feeds[p] for p in (phase, *self._traced_early)})
            except Untraceable as failure:
                self._failure = _untraceable_notice(failure)
                for each in (phase, *self._traced_early):
                    self._ordinary_reasons[each] = "their steps could not be traced"

    def _step_by_step(self, phase: Phase, run: Callable[[list[Batch]], StepLogs]) -> StepLogs:
        """Keras's own loop, and the last logs of `run`."""
        at_once = self._engine.steps_per_call
        begin = getattr(self.callbacks, f"on_{phase}_batch_begin")
        end = getattr(self.callbacks, f"on_{phase}_batch_end")
        batches = self._feeds[phase].batches()
        logs: StepLogs = {}
        step = 0
        while group := list(itertools.islice(batches, at_once)):
            begin(step)
            started = time.perf_counter()
            logs = run(group)
            self._first_steps.setdefault(phase, time.perf_counter() - started)
            step += at_once
            end(step - 1, logs)
            if getattr(self._model, _STOP_FLAGS[phase]):
                break
        # Only now is it known that the model is not at fault.
        if self._failure and phase == list(self._feeds)[-1]:
            notify_once_per_process(self._failure)
        return logs

    def _progress(self, phase: Phase) -> StepListener | None:
        """What moves the progress bar, if one is drawn."""
        for callback in self.callbacks.callbacks:
            if isinstance(callback, keras.callbacks.ProgbarLogger) and callback.verbose == 1:
                update = getattr(callback, f"on_{phase}_batch_end")
                return lambda step, logs: update(step, plain(logs))
        return None

    def _obstacle(self, phase: Phase) -> str | None:
        reason = why_step_by_step(self._model, phase, self.callbacks.callbacks)
        return reason or self._engine.obstacle(self._feeds[phase])


def why_step_by_step(model: keras.Model, phase: str, callbacks: list[Any]) -> str | None:
    """Why the fast path cannot be exact on any backend, if so."""
    if not current_context().fast:
        return "fast=False"
    if model.run_eagerly:
        return "the model runs eagerly"
    if overrides(model, f"make_{phase}_function"):
        return f"the model has its own make_{phase}_function"
    function = getattr(model, f"{phase}_function")
    if function is not None and not str(getattr(function, "__module__", "")).startswith("keras."):
        return f"the model has its own {phase}_function"
    if callback := batch_callback(callbacks, phase):
        return f"the callback {type(callback).__name__} acts on each batch"
    return None


def _untraceable_notice(failure: Untraceable) -> str:
    cause = failure.__cause__
    detail = f"{type(cause).__name__}: {cause}".partition("\n")[0][:200]
    return (
        f"Tracing a step failed with {installed('keras')} and {installed('jax')} ({detail}), so "
        "it runs as in plain Keras, which is slower. tpu_magic is tested with "
        f"{tested('keras')}, and {tested('jax')}. Install those, or upgrade tpu_magic."
    )


@contextmanager
def steps_fed_as_in_keras(model: keras.Model, feeds: dict[Any, Batches]) -> Iterator[None]:
    """Our batches are always tuples. Give a model's own step `x` alone where Keras would."""

    def unwrapping(step: Callable[..., Any]) -> Callable[..., Any]:
        def unwrapped(*arguments: Any) -> Any:
            *state, batch = arguments
            is_single = isinstance(batch, tuple) and len(batch) == 1
            return step(*state, batch[0] if is_single else batch)

        return unwrapped

    with ExitStack() as stack:
        for phase, feed in feeds.items():
            name = f"{phase}_step"
            if feed.bare and overrides(model, name):
                stack.enter_context(patched(model, name, unwrapping(getattr(model, name))))
        yield


def _joined(outputs: list[Any]) -> Any:
    return keras.tree.map_structure(
        lambda *parts: None if parts[0] is None else np.concatenate(parts), *outputs
    )


def plain(logs: StepLogs) -> StepLogs:
    """Logs as Keras gives them to callbacks: flat, sorted, and with floats for single numbers.

    This waits for the device. Keras's own version would swallow an interrupt while it does.
    """
    flat: StepLogs = {}
    for name, value in sorted(logs.items()):
        if isinstance(value, dict):
            flat |= plain(value)
        else:
            array = np.asarray(value)
            flat[name] = float(array.item()) if array.size == 1 else array
    return flat
