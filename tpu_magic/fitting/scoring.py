"""`evaluate` and `predict`, with Keras's arguments and Keras's order of events."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tpu_magic.common.notices import saying_once
from tpu_magic.common.process import notify_once_per_process
from tpu_magic.data.batches import Batches
from tpu_magic.fitting import feeds
from tpu_magic.fitting.callbacks import callback_list, progress_bar
from tpu_magic.fitting.context import current_context
from tpu_magic.fitting.engine import FitEngine, FitScope, Logs, Phase, Untraceable
from tpu_magic.fitting.passes import (
    Passes,
    steps_fed_as_in_keras,
    untraceable_notice,
    why_step_by_step,
)
from tpu_magic.upstream.keras_trainer import assert_compiled, in_metrics_order


@dataclass
class Validation:
    """The validation of a `fit`.

    A model's own `evaluate` may prepare the rows. So it gets `arguments` as the user gave them,
    and `feed` reads them only if it passes them on.
    """

    model: keras.Model
    arguments: dict[str, Any]
    feed: Callable[[], Batches]
    is_own: bool

    @property
    def feeds(self) -> dict[Phase, Batches]:
        return {} if self.is_own else {"test": self.feed()}

    def run(self, passes: Passes) -> Logs:
        logs = self._own_evaluate(passes) if self.is_own else passes.score()
        return {f"val_{name}": value for name, value in logs.items()}

    def run_unseen(self, engine: FitEngine) -> Logs:
        """One more pass, of which no callback hears."""
        if not all(feed.can_start_again for feed in self.feeds.values()):
            return {}
        return self.run(Passes(self.model, engine, self.feeds, callback_list(None, self.model, 0)))

    def _own_evaluate(self, passes: Passes) -> Logs:
        token = _validating.set((self, passes))
        try:
            options = {"return_dict": True, "_use_cached_eval_dataset": True}
            return self.model.evaluate(**self.arguments, callbacks=passes.callbacks, **options)
        finally:
            _validating.reset(token)


_validating: ContextVar[tuple[Validation, Passes] | None] = ContextVar("validating", default=None)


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
        validation, passes = _validating.get() or (None, None)
        if validation and validation.model is not model:
            validation = passes = None
        if validation and _use_cached_eval_dataset:
            # As in Keras, `fit` validates on its own data, whatever a subclass passes on here.
            feed = validation.feed()
        else:
            source = feeds.read_input(scope, model, x, y, sample_weight)
            feed = stack.enter_context(closing(feeds.scoring_feed(source, batch_size, steps)))
        stack.enter_context(steps_fed_as_in_keras(model, {"test": feed}))
        if passes:
            callbacks = callback_list(callbacks, model, verbose, feed.steps)
            stack.enter_context(passes.evaluating(feed, callbacks))
        else:
            engine = scope.engine_for(model)
            stack.enter_context(engine.session())
            engine.build(feed.sample())
            callbacks = callback_list(callbacks, model, verbose, feed.steps)
            passes = Passes(model, engine, {"test": feed}, callbacks)
        logs = passes.score()
    if not validation:
        logs = current_context().observer.on_scores(logs)
    return logs if return_dict else in_metrics_order(model, logs)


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
