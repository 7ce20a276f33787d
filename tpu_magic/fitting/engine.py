"""What the loops need from a backend, and what the backends share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import keras

from tpu_magic.data.batches import Batches
from tpu_magic.data.table import Batch
from tpu_magic.fitting.context import current_context
from tpu_magic.upstream import keras_trainer

Phase = Literal["train", "test", "predict"]
StepLogs = dict[str, Any]
StepListener = Callable[[int, StepLogs], None]  # Told the last finished step, and its logs.


class Untraceable(Exception):
    """The fast path could not trace a step that Keras itself may well run."""


@dataclass(eq=False)
class FitScope:
    """An open scope. It belongs to its thread, as Keras's do, and so to all its greenlets."""

    replicas: int
    remote: bool  # Whether the devices belong to a TPU node, which cannot call back into Python.
    engine_for: Callable[[keras.Model], "FitEngine"]
    # Gives a model's variables arrays of their own, which a step of Keras's may then delete.
    unshare: Callable[[Any], None] = field(default=lambda model: None)
    thread: int = field(default_factory=threading.get_ident)


class CompiledPasses(Protocol):
    """The fast path: whole passes over the data, from programs that outlive the model."""

    @property
    def compile_seconds(self) -> float: ...

    def prepare(self, feeds: dict[Phase, Batches]) -> None:
        """Trace these phases from the model as it is now, or raise `Untraceable`."""

    def reload(self, phase: Phase, feed: Batches) -> None:
        """Read a prepared feed's table again, which may have been changed in place."""

    def run(self, phase: Phase, feed: Batches, progress: StepListener | None) -> StepLogs: ...


class FitEngine(Protocol):
    """One call on one model. Its own methods are the ordinary path: Keras's step functions."""

    steps_per_call: int  # The model's `steps_per_execution`.

    def session(self) -> AbstractContextManager[None]:
        """The block in which the model is built, traced and run."""

    def build(self, batch: Batch) -> None: ...

    def obstacle(self, feed: Batches) -> str | None:
        """Why this backend's fast path cannot run the model on the feed exactly, if so."""

    def compiled(self) -> CompiledPasses: ...

    def reset_metrics(self, phase: Phase) -> None: ...

    def step(self, phase: Phase, batches: list[Batch]) -> StepLogs:
        """Run up to `steps_per_call` batches."""

    def prepare_predictions(self, batch: Batch) -> None:
        """Build the model, if it is not built yet."""

    def compiled_predictions(self, feed: Batches) -> Iterator[Any] | None:
        """The fast path to the NumPy outputs of each batch, where the backend has one."""

    def predict(self, batch: Batch) -> Any:
        """The NumPy outputs."""

    def single_batch(self, phase: str, batch: Batch, method: Callable[..., Any]) -> Any:
        """What `method`, Keras's own `{phase}_on_batch`, gives. It needs no session."""


def final_logs(model: keras.Model, logs: StepLogs) -> StepLogs:
    """The model's metrics, unless its own step logs something else: then the last step's logs."""
    results = model.get_metrics_result()
    return results if isinstance(logs, dict) and logs.keys() == results.keys() else logs


def all_variables(model: keras.Model) -> list[Any]:
    """Those of the model, its optimizer and its metrics, in the order of a training step's."""
    optimizer = getattr(model, "optimizer", None)
    return [
        *model.trainable_variables,
        *model.non_trainable_variables,
        *(optimizer.variables if optimizer else []),
        *model.metrics_variables,
    ]


def overrides(model: keras.Model, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def build(model: keras.Model, batch: Batch) -> None:
    """Create the state of its losses, metrics and optimizer, before its first step."""
    if current_context().fast:
        _build_from_known_output(model, batch)
    keras_trainer.SYMBOLIC_BUILD.of(model)(data_batch=batch)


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
