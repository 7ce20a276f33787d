"""The ordinary path on JAX: Keras's own step functions, a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import keras
import numpy as np

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.common.notices import listed, notify
from tpu_magic.common.patching import patched
from tpu_magic.data.batches import Batches
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import CompiledPasses, Phase, StepLogs, all_variables, build
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_jax.frozen import take_back, unshare
from tpu_magic.fitting.on_jax.planning import JaxPasses, predictions
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.upstream.keras_trainer import LAYOUT, all_layers

# These say that they cannot be compiled because TensorFlow cannot. JAX can, and draws the same
# random numbers. Not RandomCrop, which slices at a random place.
_COMPILABLE = (
    keras.layers.RandomPerspective,
    keras.layers.RandomRotation,
    keras.layers.RandomShear,
    keras.layers.RandomTranslation,
    keras.layers.RandomZoom,
)


class JaxEngine:
    def __init__(self, model: Any) -> None:
        distribution = keras.distribution.distribution()
        if distribution and not isinstance(distribution, keras.distribution.DataParallel):
            raise UnsoundScan(
                f"The active Keras distribution is a {type(distribution).__name__}, and tpu_magic "
                "supports only DataParallel. Remove your `set_distribution(...)` call and run "
                "`keras.distribution.set_distribution(None)`, or use this model outside the scope."
            )
        self._model = model
        self._placement = Placement()
        self._variables: dict[str, Variables] = {}
        self._last_logs: StepLogs = {}
        self.steps_per_call = model.steps_per_execution
        self._move_to_devices()

    @contextmanager
    def session(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(unshare, self._model)
            if _turn_compiling_on(self._model):
                stack.callback(setattr, self._model, "jit_compile", False)
            if self.steps_per_call > 1:
                # Keras's functions for several steps want input that differs by version.
                stack.enter_context(patched(self._model, "steps_per_execution", 1))
                for phase in ("train", "test", "predict"):
                    stack.enter_context(patched(self._model, f"{phase}_function", None))
            yield

    def build(self, batch: Batch) -> None:
        build(self._model, batch)

    def obstacle(self, feed: Batches) -> str | None:
        if keras.config.is_nnx_enabled():
            return "Keras runs on Flax NNX"
        if not self._model.jit_compile or jax.config.jax_disable_jit:
            return "the model runs without jit_compile"
        return None

    def compiled(self) -> CompiledPasses:
        return JaxPasses(self._model, self._placement)

    def reset_metrics(self, phase: Phase) -> None:
        self._model.reset_metrics()
        self._variables[phase] = Variables.of(self._model, phase)

    def step(self, phase: Phase, batches: list[Batch]) -> StepLogs:
        for batch in batches:
            logs = self._run(phase, batch)
            # Stay one step ahead: a full queue can deadlock XLA's collectives on a CPU.
            jax.block_until_ready(self._last_logs)
            self._last_logs = logs
        return self._last_logs

    def prepare_predictions(self, batch: Batch) -> None:
        if not all(layer.built for layer in all_layers(self._model)):
            with keras.StatelessScope():
                self._model(self._placement.put(batch)[0])
        self._variables["predict"] = Variables.of(self._model, "predict")

    def compiled_predictions(self, feed: Batches) -> Iterator[Any]:
        return predictions(self._model, self._placement, feed)

    def predict(self, batch: Batch) -> Any:
        return jax.tree.map(np.array, self._run("predict", batch))

    def single_batch(self, phase: str, batch: Batch, method: Callable[..., Any]) -> Any:
        prepare = self.prepare_predictions if phase == "predict" else self.build
        prepare(batch)
        getattr(self._model, f"make_{phase}_function")()
        # Under a distribution, Keras would place the batch again, and fail on an uneven one.
        distribution = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            return method(*self._placement.put(batch))
        finally:
            keras.distribution.set_distribution(distribution)

    def _run(self, phase: Phase, batch: Batch) -> Any:
        function, variables = getattr(self._model, f"{phase}_function"), self._variables[phase]
        take_back(variables)
        result, state = function(variables.read(), iter([self._placement.put(batch)]))
        variables.write(state)
        return result

    def _move_to_devices(self) -> None:
        """Adopt the variables of a layer, model or optimizer that was made outside the scope."""
        everywhere = self._placement.replicated
        if everywhere is None:
            return
        for variable in all_variables(self._model):
            if variable.value.devices() != everywhere.device_set:
                LAYOUT.set(variable, everywhere)
                variable.assign(np.asarray(variable.value))


def _turn_compiling_on(model: Any) -> bool:
    """One augmentation layer can make Keras run every operation of every step as a call of its own.

    Returns whether `jit_compile` has been set in spite of that. If it cannot be, a notice says why.
    """
    layers = [] if model.jit_compile or model.run_eagerly else all_layers(model)
    blocking = [layer for layer in layers if not layer.supports_jit]
    if not blocking:
        return False
    # Python code runs in each uncompiled step, and only once in a compiled one.
    if (
        not all(type(layer) in _COMPILABLE for layer in blocking)
        or any(isinstance(layer, keras.layers.AugMix) for layer in layers)  # It draws in Python.
        or model_key(model, all_variables(model)) is None  # There is code that is not Keras's.
    ):
        notify(_why_slow(blocking))
        return False
    with ExitStack() as stack:  # Only for the setter's check: other models may share the layers.
        for layer in blocking:
            stack.enter_context(patched(layer, "supports_jit", True))
        model.jit_compile = True
    return True


def _why_slow(blocking: list[Any]) -> str:
    names = listed(sorted({type(layer).__name__ for layer in blocking}))
    cure = "Take that out of the model, and apply it to the data instead."
    if all(type(layer) in _COMPILABLE for layer in blocking):
        cure = (
            "If your own layers, loss and metrics use only `keras.ops` and `keras.random`, set "
            f"`supports_jit = True` on each {names} layer before `compile()`."
        )
    return f"Keras does not compile a model with {names}, so it runs many times slower. {cure}"
