"""The ordinary path on TensorFlow: Keras's own step functions."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpu_magic.common.patching import patched
from tpu_magic.data.arrays import leaves, map_leaves, rows_of
from tpu_magic.data.batches import Batches
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import Phase, StepLogs, all_variables, build, overrides
from tpu_magic.fitting.on_tensorflow.compiled import TensorFlowPasses
from tpu_magic.fitting.on_tensorflow.replicas import Splitting, per_replica, through_run_step
from tpu_magic.upstream import tf_replicas


class TensorFlowEngine:
    """The replicas split a batch where that is exact. Otherwise each computes all of it."""

    def __init__(self, model: keras.Model, strategy: Any) -> None:
        self._model = model
        self._strategy = strategy
        self._has_trained = False
        self.steps_per_call = model.steps_per_execution
        _move_to_devices(model, self._strategy)

    @contextmanager
    def session(self) -> Iterator[None]:
        logger = tf.get_logger()
        with patched(logger, "filters", [*logger.filters, _is_worth_showing]):
            yield

    def build(self, batch: Batch) -> None:
        # Keras takes no NumPy text for a symbolic input.
        batch = map_leaves(lambda a: tf.constant(a) if a.dtype.hasobject else a, batch)
        try:
            build(self._model, batch)
        except (NotImplementedError, RuntimeError, TypeError, ValueError):
            # A model with its own step need not be callable. That step then creates its variables.
            if not (overrides(self._model, "train_step") or overrides(self._model, "test_step")):
                raise

    def obstacle(self, feed: Batches) -> str | None:
        if tf.config.functions_run_eagerly():
            return "the model runs eagerly"
        if any(array.dtype.hasobject for array in leaves(feed.sample())):
            return "text is fed a batch at a time"
        return None

    def compiled(self) -> TensorFlowPasses:
        return TensorFlowPasses(self._model, self._strategy, self._splitting)

    def reset_metrics(self, phase: Phase) -> None:
        self._model.reset_metrics()

    def step(self, phase: Phase, batches: list[Batch]) -> StepLogs:
        function = getattr(self._model, f"{phase}_function")
        if phase == "train" and not self._has_trained:
            self._has_trained = True
            self._splitting.explain(rows_of(batches[0]))
        for batch in batches:
            with self._on_replicas(phase, batch) as placed:
                logs = function(iter([placed]))
        return logs

    def prepare_predictions(self, batch: Batch) -> None:
        if not self._model.built and not overrides(self._model, "predict_step"):
            self._model(map_leaves(tf.convert_to_tensor, batch[0]))

    def compiled_predictions(self, feed: Batches) -> None:
        return None

    def predict(self, batch: Batch) -> Any:
        with self._on_replicas("predict", batch) as placed:
            return map_leaves(np.asarray, self._model.predict_function([placed]))

    def single_batch(self, phase: str, batch: Batch, method: Callable[..., Any]) -> Any:
        with self.session():
            if phase != "predict":
                self.build(batch)
                with self._on_replicas(phase, batch) as placed:
                    return method(*placed)
            self.prepare_predictions(batch)
            self._model.make_predict_function()
            return self.predict(batch)

    @contextmanager
    def _on_replicas(self, phase: str, batch: Batch) -> Iterator[Batch]:
        """A block in which to call one of Keras's step functions, and the batch to give it."""
        split = self._splitting.splits(rows_of(batch))
        with through_run_step(self._model, self._strategy, split, has_logs=phase != "predict"):
            yield per_replica(self._strategy, map_leaves(tf.convert_to_tensor, batch), split)

    @cached_property
    def _splitting(self) -> Splitting:
        return Splitting(self._model, self._strategy.num_replicas_in_sync)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """TensorFlow takes the first steps of a scan's many models for one function that retraces."""
    message = record.getMessage()
    return "tf.function retracing" not in message or "one_step_on_data" not in message


def _move_to_devices(model: keras.Model, strategy: Any) -> None:
    """Adopt what was made outside the scope: each replica gets a copy of its variables."""
    outsiders = {
        id(variable): variable
        for variable in all_variables(model)
        if not strategy.extended.variable_created_in_scope(variable.value)
    }
    if outsiders:
        moves = [(variable.value, _moved(variable)) for variable in outsiders.values()]
        # Other models may share the variables, and their graphs would read the old ones.
        for other in [item for item in gc.get_objects() if issubclass(type(item), keras.Model)]:
            variables = getattr(other, "variables", ())  # Its `__init__` may have failed.
            if other is model or any(id(variable) in outsiders for variable in variables):
                _forget_graphs(other)
                for optimizer in _optimizers(other):
                    tf_replicas.rename_variables(optimizer, moves)
        for optimizer in _optimizers(model):
            tf_replicas.OPTIMIZER_STRATEGY.set(optimizer, strategy)
    if model.distribute_strategy is not strategy or outsiders:
        tf_replicas.MODEL_STRATEGY.set(model, strategy)
        _forget_graphs(model)


def _moved(variable: Any) -> Any:
    old = variable.value
    value = tf.convert_to_tensor(old.numpy(), old.dtype)
    new = tf.Variable(
        value,
        trainable=old.trainable,
        name=variable.name,
        synchronization=old.synchronization,
        aggregation=old.aggregation,
    )
    new.assign(value)  # A variable that is read as a sum over the replicas shares the value out.
    tf_replicas.SET_STORAGE.of(variable)(new)
    return new


def _forget_graphs(model: keras.Model) -> None:
    model.train_function = model.test_function = model.predict_function = None


def _optimizers(model: keras.Model) -> list[Any]:
    """Also those of a GAN, and the one inside a LossScaleOptimizer."""
    own = [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]
    return own + [each.inner_optimizer for each in own if hasattr(each, "inner_optimizer")]
