"""`evaluate` and `predict`, with Keras's arguments and Keras's order of events."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np

from tpu_magic.common.notices import saying_once
from tpu_magic.common.process import notify_once_per_process
from tpu_magic.data.batches import Batches
from tpu_magic.fitting import feeds
from tpu_magic.fitting.callbacks import callback_list, progress_bar
from tpu_magic.fitting.context import current_context
from tpu_magic.fitting.engine import FitEngine, FitScope, Logs, Untraceable
from tpu_magic.fitting.passes import (
    Passes,
    plain,
    steps_fed_as_in_keras,
    untraceable_notice,
    why_step_by_step,
)
from tpu_magic.upstream.keras_trainer import assert_compiled, in_metrics_order

_validating: ContextVar["OwnValidation | None"] = ContextVar("validating", default=None)


class OwnValidation:
    """The validation of a `fit` through the model's own `evaluate`, which may prepare the rows.

    So it gets them as the user gave them, and `feed` reads them only if it passes them on.
    """

    def __init__(
        self,
        model: Any,
        engine: FitEngine,
        arguments: dict[str, Any],
        feed: Callable[[], Batches],
    ) -> None:
        self.model, self.feed = model, feed
        self.passes: Passes | None = None
        self._engine, self._arguments = engine, arguments
        self._callbacks: Any = None

    def run(self, callbacks: Any) -> Logs:
        token = _validating.set(self)
        try:
            return self.model.evaluate(
                **self._arguments,
                callbacks=callbacks,
                return_dict=True,
                _use_cached_eval_dataset=True,
            )
        finally:
            _validating.reset(token)

    def passes_over(self, feed: Batches, callbacks: Any, verbose: Any) -> Passes:
        """The last epoch's where they can serve, so that the step is traced once, as in Keras."""
        if not (self.passes and callbacks is self._callbacks and self.passes.take("test", feed)):
            self._callbacks = callbacks
            callbacks = callback_list(callbacks, self.model, verbose, feed.steps)
            self.passes = Passes(
                self.model, self._engine, {"test": feed}, callbacks, is_watched=True
            )
        return self.passes


def evaluate(
    scope: FitScope,
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: Any = None,
    verbose: Any = "auto",
    sample_weight: Any = None,
    steps: Any = None,
    callbacks: Any = None,
    return_dict: bool = False,
    _use_cached_eval_dataset: bool = False,
) -> Any:
    assert_compiled(model, "evaluate")
    with ExitStack() as stack:
        stack.enter_context(saying_once())
        validation = _validating.get()
        if validation and validation.model is not model:
            validation = None
        if validation and _use_cached_eval_dataset:
            # As in Keras, `fit` validates on its own data, whatever a subclass passes on here.
            feed = validation.feed()
        else:
            source = feeds.read_input(scope, model, x, y, sample_weight)
            feed = stack.enter_context(closing(feeds.scoring_feed(source, batch_size, steps)))
        stack.enter_context(steps_fed_as_in_keras(model, {"test": feed}))
        if validation:
            passes = validation.passes_over(feed, callbacks, verbose)
        else:
            engine = scope.engine_for(model)
            stack.enter_context(engine.session())
            engine.build(feed.sample())
            callbacks = callback_list(callbacks, model, verbose, feed.steps)
            passes = Passes(model, engine, {"test": feed}, callbacks)
        logs = score(model, passes)
    if not validation:
        logs = current_context().observer.on_scores(logs)
    return logs if return_dict else in_metrics_order(model, logs)


def score(model: Any, passes: Passes) -> Logs:
    model.make_test_function()
    if getattr(model, "stop_evaluating", True):  # Setting an attribute of a model is slow.
        model.stop_evaluating = False
    passes.callbacks.on_test_begin()
    logs = plain(passes.run("test"))
    passes.callbacks.on_test_end(logs)
    return logs


def predict(
    scope: FitScope,
    model: Any,
    x: Any,
    batch_size: Any = None,
    verbose: Any = "auto",
    steps: Any = None,
    callbacks: Any = None,
) -> Any:
    with saying_once():
        engine = scope.engine_for(model)
        feed = feeds.scoring_feed(feeds.read_input(scope, model, x), batch_size, steps)
        with closing(feed), engine.session(), steps_fed_as_in_keras(model, {"predict": feed}):
            engine.prepare_predictions(feed.sample())
            callbacks = callback_list(callbacks, model, verbose, feed.steps)
            model.make_predict_function()
            model.stop_predicting = False
            callbacks.on_predict_begin()
            outputs = _outputs(model, engine, feed, callbacks)
            callbacks.on_predict_end()
    return _joined(outputs)


def _outputs(model: Any, engine: FitEngine, feed: Batches, callbacks: Any) -> list[Any]:
    """From the fast path, which computes ahead, unless that could be told from Keras's way."""
    is_exact = not (
        model.stop_predicting or why_step_by_step(model, "predict", callbacks.callbacks)
    )
    predictions, failure = None, ""
    try:
        predictions = engine.compiled_predictions(feed) if is_exact else None
    except Untraceable as error:
        failure = untraceable_notice(error)
    if predictions is None:
        outputs = _predict_step_by_step(model, engine, feed, callbacks)
        if failure:
            notify_once_per_process(failure)
        return outputs
    bar, outputs = progress_bar(callbacks.callbacks), []
    for step, output in enumerate(predictions):
        outputs.append(output)
        if bar:
            bar.on_predict_batch_end(step)
    return outputs


def _predict_step_by_step(
    model: Any, engine: FitEngine, feed: Batches, callbacks: Any
) -> list[Any]:
    outputs = []
    batches = feed.batches()
    step = 0
    while group := list(itertools.islice(batches, engine.steps_per_call)):
        callbacks.on_predict_batch_begin(step)
        parts = [engine.predict(batch) for batch in group]
        outputs.append(parts[0] if len(parts) == 1 else _joined(parts))
        step += engine.steps_per_call
        callbacks.on_predict_batch_end(step - 1, {"outputs": outputs[-1]})
        if model.stop_predicting:
            break
    return outputs


def _joined(outputs: list[Any]) -> Any:
    return keras.tree.map_structure(
        lambda *parts: None if parts[0] is None else np.concatenate(parts), *outputs
    )
