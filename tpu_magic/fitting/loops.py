"""`fit`, `evaluate` and `predict`, with Keras's arguments and Keras's order of events."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import keras

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.notices import notify, saying_once
from tpu_magic.common.patching import setting
from tpu_magic.data.batches import Batches
from tpu_magic.data.table import PARTS, validation_parts
from tpu_magic.fitting import feeds
from tpu_magic.fitting.callbacks import as_list, callback_list, runs_users_code
from tpu_magic.fitting.context import RunningFit, current_context
from tpu_magic.fitting.engine import FitEngine, FitScope, Phase, StepLogs, overrides
from tpu_magic.fitting.passes import Passes, plain, steps_fed_as_in_keras
from tpu_magic.upstream.keras_trainer import ASSERT_COMPILED, IN_METRICS_ORDER, RESTORED_EPOCH


def fit(
    scope: FitScope,
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: Any = None,
    epochs: Any = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: Any = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: Any = None,
    validation_steps: Any = None,
    validation_batch_size: Any = None,
    validation_freq: Any = 1,
) -> Any:
    ASSERT_COMPILED.of(model)("fit")
    started = time.perf_counter()
    context = current_context()
    epochs = _epoch_count(epochs)
    with ExitStack() as stack:
        stack.enter_context(saying_once())
        engine = scope.engine_for(model)
        source, held_out = feeds.read_input(scope, model, x, y, sample_weight), None
        if validation_data is None and validation_split:
            rest, held_out = feeds.split_input(source, validation_split)
            source = source if context.trains_on_all else rest
            validation_data = held_out.data.arrays
        is_own = validation_data is not None and overrides(model, "evaluate")
        is_watched = any(map(runs_users_code, as_list(callbacks)))
        # The user's callbacks could change the preprocessor between two validations.
        if is_own and source.batch_size and not (validation_batch_size or is_watched):
            prepared = feeds.prepared_validation(scope, model, validation_data)
            held_out, is_own = prepared or held_out, prepared is None
        training = feeds.training_feed(
            source,
            batch_size=batch_size,
            steps=steps_per_epoch,
            epochs=epochs - initial_epoch,
            shuffle=shuffle,
            class_weight=class_weight,
            is_watched=is_watched,
        )
        fed: dict[Phase, Batches] = {"train": stack.enter_context(closing(training))}
        validation_batch_size = validation_batch_size or batch_size

        validation, arguments = None, None
        if validation_data is not None:
            parts = validation_parts(validation_data)
            arguments = dict(zip(PARTS, parts, strict=True))
            arguments |= {"batch_size": validation_batch_size, "steps": validation_steps}
            count = _due_count(range(initial_epoch, epochs), validation_freq)

            @cache
            def validation_feed() -> Batches:
                rows = held_out or feeds.read_input(scope, model, *parts, name="validation_data")
                scoring = feeds.scoring_feed(
                    rows, validation_batch_size, validation_steps, count, "validation_steps"
                )
                return stack.enter_context(closing(scoring))

            validation = Validation(model, arguments, validation_feed, is_own, validation_freq)
            fed |= validation.feeds

        stack.enter_context(engine.session())
        stack.enter_context(steps_fed_as_in_keras(model, fed))
        engine.build(training.sample())
        unseen = partial(validation.run_unseen, engine) if validation else dict
        running = RunningFit(model, as_list(callbacks), unseen, fed, arguments)
        observed = stack.enter_context(context.observer.running(running))
        if observed is not running.callbacks:  # A `CallbackList` of the user's otherwise stays.
            callbacks = observed
        callbacks = callback_list(
            callbacks, model, verbose, training.steps, epochs, add_history=True
        )
        passes = Passes(model, engine, fed, callbacks, is_watched=is_own)
        try:
            _train(model, passes, training, validation, range(initial_epoch, epochs))
        finally:
            context.compile_seconds += passes.compile_seconds
            context.train_seconds += time.perf_counter() - started - passes.compile_seconds
            context.ordinary_reason = context.ordinary_reason or passes.ordinary_reason
    return model.history


def _train(
    model: keras.Model,
    passes: Passes,
    training: Batches,
    validation: "Validation | None",
    epochs: range,
) -> None:
    callbacks = passes.callbacks
    # A schedule gets only the epoch and the rate, and resetting costs transfers for each model.
    others = (
        c for c in callbacks.callbacks if type(c) is not keras.callbacks.LearningRateScheduler
    )
    may_read_metrics = any(map(runs_users_code, others))
    model.make_train_function()
    model.stop_training = False
    logs: StepLogs = {}
    callbacks.on_train_begin()
    try:
        for epoch in range(RESTORED_EPOCH.of(model) or epochs.start, epochs.stop):
            training.go_to_epoch(max(0, epoch - epochs.start))
            if may_read_metrics:  # Each pass resets them too, but only after this callback.
                model.reset_metrics()
            callbacks.on_epoch_begin(epoch)
            trained = passes.run("train")
            scores = validation.run(passes) if validation and validation.is_due(epoch) else {}
            logs = plain(trained) | scores
            passes.check_loss(logs)
            passes.explain_slowness()
            callbacks.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
    finally:
        if isinstance(model.optimizer, keras.optimizers.Optimizer) and epochs.stop > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs=logs)


def _due_count(epochs: range, frequency: Any) -> int:
    """How many of them validate. With a stopper, they may be too many to go through."""
    if isinstance(frequency, list):
        return sum(number - 1 in epochs for number in set(frequency))
    every = positive_integer("validation_freq", frequency)
    return max(0, epochs.stop // every - epochs.start // every)


def _epoch_count(epochs: Any) -> int:
    count = 0 if epochs == 0 else positive_integer("epochs", epochs)
    limit = keras.config.max_epochs()
    if limit and limit < count:
        notify(f"keras.config.max_epochs limits `epochs` to {limit}.")
        return int(limit)
    return count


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
    frequency: int | list[int]

    @property
    def feeds(self) -> dict[Phase, Batches]:
        return {} if self.is_own else {"test": self.feed()}

    def is_due(self, epoch: int) -> bool:
        return _due_count(range(epoch, epoch + 1), self.frequency) > 0

    def run(self, passes: Passes) -> StepLogs:
        logs = self._own_evaluate(passes) if self.is_own else passes.score()
        return {f"val_{name}": value for name, value in logs.items()}

    def run_unseen(self, engine: FitEngine) -> StepLogs:
        """One more pass, of which no callback hears."""
        if not all(feed.can_start_again for feed in self.feeds.values()):
            return {}
        callbacks = callback_list(None, self.model, 0)
        return self.run(Passes(self.model, engine, self.feeds, callbacks, is_watched=self.is_own))

    def _own_evaluate(self, passes: Passes) -> StepLogs:
        options = {"return_dict": True, "_use_cached_eval_dataset": True}
        with setting(_validating, (self, passes)):
            return self.model.evaluate(**self.arguments, callbacks=passes.callbacks, **options)


_validating: ContextVar[tuple[Validation, Passes] | None] = ContextVar("validating", default=None)


def evaluate(
    scope: FitScope,
    model: keras.Model,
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
    ASSERT_COMPILED.of(model)("evaluate")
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
            # An `evaluate` that one of its callbacks makes is no part of the validation.
            stack.enter_context(setting(_validating, None))
        else:
            engine = scope.engine_for(model)
            stack.enter_context(engine.session())
            engine.build(feed.sample())
            callbacks = callback_list(callbacks, model, verbose, feed.steps)
            passes = Passes(model, engine, {"test": feed}, callbacks)
        logs = passes.score()
    if not validation:
        logs = current_context().observer.on_scores(logs)
    return logs if return_dict else IN_METRICS_ORDER.of(model)(logs)


def predict(
    scope: FitScope,
    model: keras.Model,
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
            return Passes(model, engine, {"predict": feed}, callbacks).predict()
