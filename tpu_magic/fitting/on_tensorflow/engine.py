"""The ordinary path on TensorFlow: tf.data input to Keras's own step functions."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.table import Batch
from tpu_magic.fitting.array_feeds import ArrayFeed
from tpu_magic.fitting.building import build, is_stateful
from tpu_magic.fitting.engine import CompiledPasses, Devices, Logs, Phase, made_outside
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.on_tensorflow.compiled import TensorFlowPasses
from tpu_magic.fitting.on_tensorflow.inputs import dataset_of, per_replica
from tpu_magic.fitting.on_tensorflow.replicas import as_one_device, sharing_batches


class TensorFlowEngine:
    """Training splits each batch among the replicas. Scoring gives each of them whole batches."""

    def __init__(self, model: Any, devices: Devices) -> None:
        self._model = model
        self._devices = devices
        self._strategy = devices.strategy
        self.steps_per_call = model.steps_per_execution
        self.shares = 1 if is_stateful(model) else devices.replicas
        self._refuse_outsiders()

    def session(self) -> AbstractContextManager[None]:
        return as_one_device(self._model, self._devices.replicas)

    def build(self, batch: Batch) -> None:
        # Keras takes no NumPy text for a symbolic input.
        batch = map_leaves(lambda a: tf.constant(a) if a.dtype.hasobject else a, batch)
        build(self._model, batch)

    def obstacle(self, feed: Feed) -> str | None:
        if tf.config.functions_run_eagerly():
            return "the model runs eagerly"
        if not isinstance(feed, ArrayFeed):
            return "on TensorFlow, a stream is fed a batch at a time"
        return None

    def compiled(self) -> CompiledPasses:
        return TensorFlowPasses(self._model, self._devices)

    def batches(self, feed: Feed) -> Iterator[Batch]:
        if isinstance(feed, ArrayFeed) and not self._devices.remote:
            return (batch for block in feed.blocks() for batch in dataset_of(feed.table, block))
        return (map_leaves(tf.convert_to_tensor, batch) for batch in feed.batches())

    def reset_metrics(self, phase: Phase) -> None:
        if phase == "test" and self._devices.replicas > 1:
            self._reset_each_replica()
        else:
            self._model.reset_metrics()

    def step(self, phase: Phase, batches: list[Batch]) -> Logs:
        function = getattr(self._model, f"{phase}_function")
        with sharing_batches(phase == "train"):
            for batch in batches:
                shares = per_replica(self._strategy, batch) if phase == "train" else batch
                logs = function(iter([shares]))
        return logs

    def result(self, phase: Phase, logs: Logs) -> Logs:
        if phase == "train" or self._devices.replicas == 1:
            return self._model._get_metrics_result_or_logs(logs)
        # Each replica has scored every row, and Keras would report their sum.
        results = self._strategy.experimental_local_results(self._results_of_each_replica())[0]
        return results if set(results) == set(logs) else logs

    def predictions(self, batches: Iterator[Batch]) -> Iterator[Any]:
        model, strategy, replicas = self._model, self._strategy, self._devices.replicas
        for batch in batches:
            rows = len(leaves(batch)[0])
            tensors = map_leaves(tf.convert_to_tensor, batch)
            if not model.built:
                model(tensors[0])
            model.make_predict_function()
            # A batch that the replicas do not divide is computed whole by each.
            copies = 1 if rows % replicas == 0 else replicas
            shares = per_replica(strategy, tensors, split=copies == 1)
            yield map_leaves(partial(_first_copy, copies), model.predict_function([shares]))

    @cached_property
    def _reset_each_replica(self) -> Any:
        return _on_replicas(self._strategy, self._model.reset_metrics)

    @cached_property
    def _results_of_each_replica(self) -> Any:
        def results() -> Logs:
            # A metric may return its variable, which outside the replica reads as the sum.
            return map_leaves(tf.convert_to_tensor, self._model.get_metrics_result())

        return _on_replicas(self._strategy, results)

    def _refuse_outsiders(self) -> None:
        model, strategy = self._model, self._strategy
        optimizer = getattr(model, "optimizer", None)
        if model.distribute_strategy is not strategy:
            raise made_outside("model")
        parts = {
            "model": model.variables,
            "optimizer": getattr(optimizer, "variables", []),
            "model's compile() call": model.metrics_variables,
        }
        for what, variables in parts.items():
            for variable in variables:
                value = variable._value
                if value is not None and not strategy.extended.variable_created_in_scope(value):
                    raise made_outside(what)


def _first_copy(copies: int, outputs: Any) -> Any:
    return np.split(np.asarray(outputs), copies)[0]


def _on_replicas(strategy: Any, function: Any) -> Any:
    # A TPU runs nothing eagerly.
    return tf.function(lambda: strategy.run(function), autograph=False)
