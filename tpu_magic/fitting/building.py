"""Creating a model's remaining state (losses, metrics, optimizer) before its first step."""

from typing import Any

import keras

from tpu_magic.data.table import Batch
from tpu_magic.fitting.context import current_context
from tpu_magic.upstream import keras_trainer


def build(model: keras.Model, batch: Batch) -> None:
    if current_context().fast:
        _build_from_known_output(model, batch)
    keras_trainer.build_symbolically(model, batch)


def _build_from_known_output(model: keras.Model, batch: Batch) -> None:
    """Keras traces the model, its loss and its metrics to learn a shape that a graph model knows.

    Those traces take as long as the training of a small trial.
    """
    output = _only_output(model)
    y = batch[1] if len(batch) > 1 else None
    if output is None or y is None or keras.tree.is_nested(y):
        return
    y_true = keras.KerasTensor(y.shape, keras.backend.standardize_dtype(y.dtype))
    y_pred = keras.KerasTensor((y.shape[0], *output.shape[1:]), output.dtype)
    metrics, loss = keras_trainer.COMPILED_METRICS.of(model), keras_trainer.COMPILED_LOSS.of(model)
    if metrics is not None and not metrics.built:
        given = keras_trainer.given_metrics(metrics)
        if given is None or not all(map(_is_plain_mean, keras.tree.flatten(given))):
            return
        metrics.build(y_true, y_pred)
    if loss is not None and not loss.built:
        loss.build(y_true, y_pred)


def _only_output(model: keras.Model) -> Any:
    """The symbolic output of a model that is nothing but a graph, if it has one of known shape."""
    graph = keras_trainer.graph_of(model)
    if graph is None or vars(model).keys() & {"call", "compute_loss", "compute_metrics"}:
        return None
    output = graph.output
    return output if isinstance(output, keras.KerasTensor) and all(output.shape[1:]) else None


def _is_plain_mean(metric: Any) -> bool:
    """Other metrics, such as F1Score, create variables only when they first see a batch."""
    if metric is None or (isinstance(metric, str) and metric in ("accuracy", "acc")):
        return True
    if isinstance(metric, str):
        metric = keras.metrics.get(metric)
    if not isinstance(metric, keras.Metric):
        return callable(metric)
    return type(metric).update_state is keras.metrics.MeanMetricWrapper.update_state
