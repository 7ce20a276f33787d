"""What the scope changes in Keras besides its loops: cases that Keras refuses or drops silently."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakSet

import keras
from keras import ops

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.common.patching import patched, wrapped
from tpu_magic.common.spellings import IGNORED_DECAY

_FORWARD_PASS = "compute_loss_and_updates"

_given_decay: WeakSet[keras.Optimizer] = WeakSet()


def allowing_short_batches(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `RNN.call`. A short batch, which Keras refuses, uses the state's first lines."""

    @functools.wraps(original)
    def call(
        layer: Any,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: Any = False,
    ) -> Any:
        states = keras.tree.flatten(layer.states) if layer.stateful else []
        rows = sequences.shape[0]
        if not states or (rows is not None and rows >= states[0].shape[0]):
            return original(layer, sequences, initial_state, mask, training)
        # An RNN keeps its rows apart, so the blank rows touch only what is cut off below.
        rows, lines = ops.shape(sequences)[0], states[0].shape[0]

        def padded(part: Any) -> Any:
            if part is None:
                return None
            return ops.concatenate(
                [part, ops.zeros((lines - rows, *ops.shape(part)[1:]), part.dtype)]
            )

        unused = [state[rows:] for state in states]
        arguments = keras.tree.map_structure(padded, (sequences, initial_state, mask))
        outputs = original(layer, *arguments, training)
        for state, rest in zip(states, unused, strict=True):
            state.assign(ops.reshape(ops.concatenate([state[:rows], rest]), state.shape))
        return keras.tree.map_structure(lambda output: output[:rows], outputs)

    return call


def keeping_layer_metrics() -> AbstractContextManager[None]:
    """Metrics that a layer updates in its `call`, on JAX.

    Keras's step hands the forward pass only the weights, so it drops those updates and reports 0.
    On TensorFlow they count, and here they do too.
    """
    if not hasattr(keras.Model, _FORWARD_PASS):  # A later Keras, whose step works in another way.
        return nullcontext()
    return wrapped(keras.Model, _FORWARD_PASS, _keeping)


def _keeping(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward_pass(model: keras.Model, *arguments: Any, **options: Any) -> Any:
        # As a layer, a model lists the metrics in its attributes, and not those of `compile`.
        if len(arguments) < 3 or not keras.Layer.metrics.fget(model):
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


def refuse_decay_among(values: Iterable[Any]) -> None:
    """A scan would rank settings that were never trained."""
    for value in values if _given_decay else ():
        is_wrapper = isinstance(value, keras.optimizers.LossScaleOptimizer)
        optimizer = value.inner_optimizer if is_wrapper else value
        if isinstance(optimizer, keras.Optimizer) and optimizer in _given_decay:
            raise UnsoundScan(f"The trials would train without their decay. {IGNORED_DECAY.cure}")


def noting_decay(original: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Optimizer.__init__`, which drops Keras 2's `decay=` without a trace."""

    @functools.wraps(original)
    def initialise(optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if kwargs.get("decay"):
            _given_decay.add(optimizer)

    return initialise
