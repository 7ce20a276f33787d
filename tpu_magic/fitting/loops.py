"""`fit`, `evaluate` and `predict` with Keras's arguments and Keras's order of events."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.notices import notify, saying_once
from tpu_magic.fitting import feeds
from tpu_magic.fitting.building import is_stateful
from tpu_magic.fitting.choice import engine_for
from tpu_magic.fitting.context import current_context
from tpu_magic.fitting.engine import Devices, Engine, Logs, Phase
from tpu_magic.fitting.passes import Passes, overrides, plain

_running_fit: ContextVar[Passes] = ContextVar("running fit")


def fit(
    devices: Devices,
    model: Any,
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
    model._assert_compile_called("fit")
    started = time.perf_counter()
    context = current_context()
    epochs = _epoch_count(epochs)
    with ExitStack() as stack:
        stack.enter_context(saying_once())
        engine = engine_for(model, devices)
        source, validation = feeds.read_input(model, x, y, sample_weight), None
        if validation_data is not None:
            validation = feeds.read_validation(model, validation_data)
        elif validation_split:
            source, validation = feeds.split_input(source, validation_split)
        training = feeds.training_feed(
            source,
            batch_size=batch_size,
            steps=steps_per_epoch,
            epochs=epochs - initial_epoch,
            shuffle=shuffle,
            class_weight=class_weight,
            fill_to=_fill_to(model, engine, devices),
            remote=devices.remote,
        )
        fed: dict[Phase, feeds.Feed] = {"train": stack.enter_context(closing(training))}
        validation_batch_size = validation_batch_size or batch_size
        if validation is not None:
            due = (model._should_eval(e, validation_freq) for e in range(initial_epoch, epochs))
            scoring = feeds.scoring_feed(
                validation,
                batch_size=validation_batch_size,
                steps=validation_steps,
                passes=sum(due),
                remote=devices.remote,
                steps_name="validation_steps",
            )
            fed["test"] = stack.enter_context(closing(scoring))

        stack.enter_context(engine.session())
        engine.build(training.sample())
        if context.extra_callbacks:
            given = _as_list(callbacks)
            callbacks = [*given, *context.extra_callbacks(model, given)]
        callbacks = _callback_list(callbacks, model, verbose, training, epochs, add_history=True)
        passes = Passes(model, engine, fed, callbacks)

        def validate(epoch: int) -> Logs:
            if validation is None or not model._should_eval(epoch, validation_freq):
                return {}
            if not overrides(model, "evaluate"):
                return _score(model, passes)
            return model.evaluate(
                **validation.arguments(),
                batch_size=validation_batch_size,
                steps=validation_steps,
                callbacks=callbacks,
                return_dict=True,
                _use_cached_eval_dataset=True,
            )

        stack.callback(_running_fit.reset, _running_fit.set(passes))
        try:
            _train(model, passes, training, validate, initial_epoch, epochs)
        finally:
            context.compile_seconds += passes.compile_seconds
            context.train_seconds += time.perf_counter() - started - passes.compile_seconds
            reason = next(iter(passes.ordinary_reasons.values()), None)
            context.ordinary_reason = context.ordinary_reason or reason
    return model.history


def evaluate(
    devices: Devices,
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
    model._assert_compile_called("evaluate")
    with ExitStack() as stack:
        stack.enter_context(saying_once())
        if _use_cached_eval_dataset:
            # As in Keras, `fit` validates on its own data, whatever a subclass passes on here.
            passes = _running_fit.get()
        else:
            engine = engine_for(model, devices)
            feed = _single_pass(
                feeds.read_input(model, x, y, sample_weight), batch_size, steps, devices
            )
            stack.enter_context(closing(feed))
            stack.enter_context(engine.session())
            engine.build(feed.sample())
            passes = Passes(
                model, engine, {"test": feed}, _callback_list(callbacks, model, verbose, feed)
            )
        logs = _score(model, passes)
    return logs if return_dict else model._flatten_metrics_in_order(logs)


def predict(
    devices: Devices,
    model: Any,
    x: Any,
    batch_size: Any = None,
    verbose: Any = "auto",
    steps: Any = None,
    callbacks: Any = None,
) -> Any:
    engine = engine_for(model, devices)
    outputs = []
    with saying_once():
        feed = _single_pass(feeds.read_input(model, x, None, None), batch_size, steps, devices)
        with closing(feed), engine.session():
            callbacks = _callback_list(callbacks, model, verbose, feed)
            model.stop_predicting = False
            callbacks.on_predict_begin()
            for step, output in enumerate(engine.predictions(feed.batches())):
                callbacks.on_predict_batch_begin(step)
                outputs.append(output)
                callbacks.on_predict_batch_end(step, {"outputs": output})
                if model.stop_predicting:
                    break
            callbacks.on_predict_end()
    return keras.tree.map_structure(_joined, *outputs)


def _train(
    model: Any,
    passes: Passes,
    training: feeds.TrainingFeed,
    validate: Callable[[int], Logs],
    initial_epoch: int,
    epochs: int,
) -> None:
    callbacks = passes.callbacks
    model.make_train_function()
    model.stop_training = False
    logs: Logs = {}
    callbacks.on_train_begin()
    try:
        # BackupAndRestore sets `_initial_epoch` when training begins.
        for epoch in range(model._initial_epoch or initial_epoch, epochs):
            training.go_to_epoch(max(0, epoch - initial_epoch))
            callbacks.on_epoch_begin(epoch)
            trained = passes.run("train")
            scores = {f"val_{name}": value for name, value in validate(epoch).items()}
            logs = plain(trained) | scores
            callbacks.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
    finally:
        if isinstance(model.optimizer, keras.optimizers.Optimizer) and epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs=logs)


def _score(model: Any, passes: Passes) -> Logs:
    model.make_test_function()
    if getattr(model, "stop_evaluating", True):  # Setting an attribute of a model is slow.
        model.stop_evaluating = False
    passes.callbacks.on_test_begin()
    logs = plain(passes.run("test"))
    passes.callbacks.on_test_end(logs)
    return logs


def _single_pass(source: feeds.Input, batch_size: Any, steps: Any, devices: Devices) -> feeds.Feed:
    return feeds.scoring_feed(
        source,
        batch_size=batch_size,
        steps=steps,
        passes=1,
        remote=devices.remote,
        steps_name="steps",
    )


def _fill_to(model: Any, engine: Engine, devices: Devices) -> int | None:
    """What the one size of all training batches is a multiple of. None keeps Keras's batches."""
    if is_stateful(model):  # Its state has a line for each row, so no batch may be short.
        return 1
    if getattr(current_context(), "fill_batches", False):
        return devices.replicas
    return engine.shares if engine.shares > 1 else None


def _epoch_count(epochs: Any) -> int:
    count = 0 if epochs == 0 else positive_integer("epochs", epochs)
    limit = keras.config.max_epochs()
    if limit and limit < count:
        notify(f"keras.config.max_epochs limits `epochs` to {limit}.")
        return int(limit)
    return count


def _as_list(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return keras.tree.flatten(callbacks) if callbacks else []


def _callback_list(
    callbacks: Any,
    model: Any,
    verbose: Any,
    feed: feeds.Feed,
    epochs: int = 1,
    add_history: bool = False,
) -> Any:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    return keras.callbacks.CallbackList(
        _as_list(callbacks),
        add_history=add_history,
        add_progbar=verbose != 0,
        verbose=verbose,
        epochs=epochs,
        steps=feed.steps,
        model=model,
    )


def _joined(*parts: Any) -> Any:
    return None if parts[0] is None else np.concatenate(parts)
