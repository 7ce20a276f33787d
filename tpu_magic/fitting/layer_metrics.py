"""Metrics that a layer updates in its `call`, on JAX.

Keras's step hands the forward pass only the weights, so it drops those updates and reports 0. On
TensorFlow they count, and here they do too.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from tpu_magic.common.patching import patched, wrapped

_FORWARD_PASS = "compute_loss_and_updates"


def kept() -> AbstractContextManager[None]:
    if not hasattr(keras.Model, _FORWARD_PASS):  # A later Keras, whose step works in another way.
        return nullcontext()
    return wrapped(keras.Model, _FORWARD_PASS, _keeping)


def _keeping(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward_pass(model: keras.Model, *arguments: Any, **options: Any) -> Any:
        if len(arguments) < 3 or not _has_own_metrics(model):
            return original(model, *arguments, **options)
        variables, values, call = model.metrics_variables, list(arguments[2]), model.call

        @functools.wraps(call)
        def counting(*inputs: Any, **keywords: Any) -> Any:
            # This runs in the step's stateless scope, and Keras reads `values` only afterwards.
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            outputs = call(*inputs, **keywords)
            values[:] = [variable.value for variable in variables]
            return outputs

        with patched(model, "call", counting):
            return original(model, *arguments[:2], values, *arguments[3:], **options)

    return forward_pass


def _has_own_metrics(model: keras.Model) -> bool:
    """As a layer, a model lists the metrics in its attributes, and not those of `compile`."""
    return bool(keras.Layer.metrics.fget(model))
