"""`train_on_batch`, `test_on_batch` and `predict_on_batch`: one batch, of any size, as it is.

Keras's own methods do the work, because releases differ in whether they reset the metrics. On one
device they need no help.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import FitScope, Phase
from tpu_magic.fitting.tables import read_table, with_class_weights
from tpu_magic.upstream.keras_trainer import assert_compiled, in_metrics_order

Method = Callable[..., Any]


def _train(
    original: Method,
    scope: FitScope,
    model: Any,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    return_dict: bool = False,
) -> Any:
    if scope.replicas == 1:
        return original(model, x, y, sample_weight, class_weight, return_dict)
    batch = _read(model, x, y, sample_weight)
    if class_weight:
        batch = with_class_weights(batch, class_weight)
    return _step(original, scope, model, "train", batch, return_dict)


def _test(
    original: Method,
    scope: FitScope,
    model: Any,
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    return_dict: bool = False,
) -> Any:
    if scope.replicas == 1:
        return original(model, x, y, sample_weight, return_dict)
    return _step(original, scope, model, "test", _read(model, x, y, sample_weight), return_dict)


def _predict(original: Method, scope: FitScope, model: Any, x: Any) -> Any:
    if scope.replicas == 1:
        return original(model, x)
    batch = _read(model, x, None, None)
    return scope.engine_for(model).single_batch("predict", batch, partial(original, model))


METHODS: dict[str, Method] = {
    "train_on_batch": _train,
    "test_on_batch": _test,
    "predict_on_batch": _predict,
}


def _read(model: Any, x: Any, y: Any, sample_weight: Any) -> Batch:
    return read_table(model, {"x": x, "y": y, "sample_weight": sample_weight}).take(slice(None))


def _step(
    original: Method, scope: FitScope, model: Any, phase: Phase, batch: Batch, return_dict: bool
) -> Any:
    assert_compiled(model, f"{phase}_on_batch")
    method = partial(original, model, return_dict=True)
    logs = scope.engine_for(model).single_batch(phase, batch, method)
    return logs if return_dict else in_metrics_order(model, logs)
