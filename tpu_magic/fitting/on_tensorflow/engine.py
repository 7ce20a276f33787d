"""The ordinary path on TensorFlow: tf.data input to Keras's own step functions."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.table import Batch
from tpu_magic.fitting.array_feeds import ArrayFeed
from tpu_magic.fitting.building import build, is_stateful
from tpu_magic.fitting.engine import CompiledPasses, FitScope, Logs, Phase, final_logs, overrides
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.on_tensorflow.compiled import TensorFlowPasses
from tpu_magic.fitting.on_tensorflow.inputs import dataset_of, per_replica
from tpu_magic.fitting.on_tensorflow.moving import move_to_devices
from tpu_magic.fitting.on_tensorflow.predicting import FEWEST_STEPS, predictions
from tpu_magic.fitting.on_tensorflow.replicas import as_one_device, same_batch, sharing_batches
from tpu_magic.fitting.passes import plain


class TensorFlowEngine:
    """Training splits each batch among the replicas. Scoring gives each of them whole batches.

    A stateful model cannot have its batches split, so each replica computes all of each batch.
    """

    def __init__(self, model: Any, scope: FitScope) -> None:
        self._model = model
        self._scope = scope
        self._strategy = scope.strategy
        self.steps_per_call = model.steps_per_execution
        self.shares = 1 if is_stateful(model) else scope.replicas
        move_to_devices(model, self._strategy)

    @contextmanager
    def session(self) -> Iterator[None]:
        with as_one_device(self._model, self._scope.replicas), _without_retracing_logs():
            yield

    def build(self, batch: Batch) -> None:
        # Keras takes no NumPy text for a symbolic input.
        batch = map_leaves(lambda a: tf.constant(a) if a.dtype.hasobject else a, batch)
        if not (overrides(self._model, "train_step") or overrides(self._model, "test_step")):
            build(self._model, batch)
            return
        # Such a model need not be callable. Its first step then creates its variables.
        with suppress(NotImplementedError, RuntimeError, TypeError, ValueError):
            build(self._model, batch)

    def obstacle(self, feed: Feed) -> str | None:
        if tf.config.functions_run_eagerly():
            return "the model runs eagerly"
        if not isinstance(feed, ArrayFeed):
            return "on TensorFlow, a stream is fed a batch at a time"
        if feed.table.holds_text:
            return "text is fed a batch at a time"
        if self.shares < self._scope.replicas:
            return "a stateful model runs whole on each device"
        return None

    def compiled(self) -> CompiledPasses:
        return TensorFlowPasses(self._model, self._scope)

    def batches(self, feed: Feed) -> Iterator[Batch]:
        if isinstance(feed, ArrayFeed) and not self._scope.remote:
            return (batch for block in feed.blocks() for batch in dataset_of(feed.table, block))
        return (map_leaves(tf.convert_to_tensor, batch) for batch in feed.batches())

    def reset_metrics(self, phase: Phase) -> None:
        if self._each_has_all(phase):
            self._reset_each_replica()
        else:
            self._model.reset_metrics()

    def step(self, phase: Phase, batches: list[Batch]) -> Logs:
        function = getattr(self._model, f"{phase}_function")
        whole = self._each_has_all(phase)
        with same_batch() if whole else sharing_batches(True):
            for batch in batches:
                logs = function(iter([batch if whole else per_replica(self._strategy, batch)]))
        return logs

    def result(self, phase: Phase, logs: Logs) -> Logs:
        if not self._each_has_all(phase):
            return final_logs(self._model, logs)
        # Each replica has seen every row, and Keras would report their sum.
        results = self._strategy.experimental_local_results(self._results_of_each_replica())[0]
        return results if set(results) == set(logs) else logs

    def prepare_predictions(self, batch: Batch) -> None:
        if not self._model.built and not overrides(self._model, "predict_step"):
            self._model(map_leaves(tf.convert_to_tensor, batch[0]))

    def compiled_predictions(self, feed: Feed) -> Iterator[Any] | None:
        if self.obstacle(feed) or not isinstance(feed, ArrayFeed) or feed.steps < FEWEST_STEPS:
            return None
        return predictions(self._predict_tensors, feed)

    def predict(self, batch: Batch) -> Any:
        outputs = self._predict_tensors(map_leaves(tf.convert_to_tensor, batch))
        return map_leaves(np.asarray, outputs)

    def _predict_tensors(self, batch: Batch) -> Any:
        split = self._can_split(batch)
        with sharing_batches(False):
            outputs = self._model.predict_function([per_replica(self._strategy, batch, split)])
        copies = 1 if split else self._scope.replicas
        return outputs if copies == 1 else map_leaves(lambda o: tf.split(o, copies)[0], outputs)

    def single_batch(self, phase: str, batch: Batch, method: Callable[..., Any]) -> Any:
        with self.session():
            if phase != "predict":
                self.build(batch)
                return self._single_step(phase, batch, method)
            self.prepare_predictions(batch)
            self._model.make_predict_function()
            return self.predict(batch)

    def _single_step(self, phase: str, batch: Batch, method: Callable[..., Logs]) -> Logs:
        tensors = map_leaves(tf.convert_to_tensor, batch)
        if phase == "test" or not self._can_split(batch):
            with same_batch():
                return method(*tensors)
        with sharing_batches(True):
            logs = method(*per_replica(self._strategy, tensors))
        # Keras averages the replicas' results, which is right only for means.
        return plain(final_logs(self._model, logs))

    def _each_has_all(self, phase: Phase) -> bool:
        return self._scope.replicas > 1 and (phase == "test" or self.shares == 1)

    def _can_split(self, batch: Batch) -> bool:
        return self.shares == self._scope.replicas and leaves(batch)[0].shape[0] % self.shares == 0

    @cached_property
    def _reset_each_replica(self) -> Any:
        return _on_replicas(self._strategy, self._model.reset_metrics)

    @cached_property
    def _results_of_each_replica(self) -> Any:
        def results() -> Logs:
            # A metric may return its variable, which outside the replica reads as the sum.
            return map_leaves(tf.convert_to_tensor, self._model.get_metrics_result())

        return _on_replicas(self._strategy, results)


@contextmanager
def _without_retracing_logs() -> Iterator[None]:
    """TensorFlow takes the first steps of a scan's many models for one function that retraces."""

    def worth_showing(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return "tf.function retracing" not in message or "one_step_on_data" not in message

    tf.get_logger().addFilter(worth_showing)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(worth_showing)


def _on_replicas(strategy: Any, function: Any) -> Any:
    # A TPU runs nothing eagerly.
    return tf.function(lambda: strategy.run(function), autograph=False)
