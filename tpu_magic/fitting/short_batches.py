"""A short batch in a stateful RNN, which Keras refuses. Here it uses the state's first lines."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from tpu_magic.common.patching import wrapped


def allowed() -> AbstractContextManager[None]:
    return wrapped(keras.layers.RNN, "call", _on_first_lines)


def _on_first_lines(original: Callable[..., Any]) -> Callable[..., Any]:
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
