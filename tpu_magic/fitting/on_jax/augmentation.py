"""Compiling the models that Keras leaves uncompiled for the sake of an augmentation layer.

One such layer makes every operation of every step a call of its own. The layers below say that
they cannot be compiled because TensorFlow cannot. JAX can, and draws the same random numbers.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from tpu_magic.common.notices import notify
from tpu_magic.common.patching import patched
from tpu_magic.common.words import listed
from tpu_magic.fitting.model_key import model_key
from tpu_magic.upstream.keras_trainer import all_layers

_COMPILABLE = (  # Not RandomCrop, which slices at a random place.
    keras.layers.RandomPerspective,
    keras.layers.RandomRotation,
    keras.layers.RandomShear,
    keras.layers.RandomTranslation,
    keras.layers.RandomZoom,
)


@contextmanager
def compiled_if_exact(model: Any, variables: list[Any]) -> Iterator[None]:
    """Turn `jit_compile` on for a block, or say what keeps it off."""
    layers = [] if model.jit_compile or model.run_eagerly else all_layers(model)
    blocking = [layer for layer in layers if not layer.supports_jit]
    if blocking and not _is_exact(model, variables, layers, blocking):
        notify(_why_slow(blocking))
        blocking = []
    if not blocking:
        yield
        return
    with ExitStack() as stack:  # Only for the setter's check: other models may share the layers.
        for layer in blocking:
            stack.enter_context(patched(layer, "supports_jit", True))
        model.jit_compile = True
    try:
        yield
    finally:
        model.jit_compile = False


def _why_slow(blocking: list[Any]) -> str:
    names = listed(sorted({type(layer).__name__ for layer in blocking}))
    cure = "Take that out of the model, and apply it to the data instead."
    if all(type(layer) in _COMPILABLE for layer in blocking):
        cure = (
            "If your own layers, loss and metrics use only `keras.ops` and `keras.random`, set "
            f"`supports_jit = True` on each {names} layer before `compile()`."
        )
    return f"Keras does not compile a model with {names}, so it runs many times slower. {cure}"


def _is_exact(model: Any, variables: list[Any], layers: list[Any], blocking: list[Any]) -> bool:
    """Python code runs in each uncompiled step, and only once in a compiled one."""
    return (
        all(type(layer) in _COMPILABLE for layer in blocking)
        and not any(isinstance(layer, keras.layers.AugMix) for layer in layers)  # Draws in Python.
        and model_key(model, variables) is not None  # Nothing but Keras's own code.
    )
