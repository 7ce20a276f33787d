"""The ordinary path on JAX: Keras's own step functions, a batch at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import keras
import numpy as np

from tpu_magic.common.patching import patched
from tpu_magic.data.table import Batch
from tpu_magic.fitting.building import build
from tpu_magic.fitting.engine import CompiledPasses, Logs, Phase, made_outside
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.on_jax.compiled import JaxPasses
from tpu_magic.fitting.on_jax.state import Placement, Variables


class JaxEngine:
    shares = 1  # A step is one computation over the whole batch, however the devices split it.

    def __init__(self, model: Any) -> None:
        self._model = model
        self._placement = Placement()
        self._variables: dict[str, Variables] = {}
        self.steps_per_call = model.steps_per_execution
        self._refuse_outsiders()

    @contextmanager
    def session(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.steps_per_call > 1:
                # Keras's functions for several steps want input that differs by version.
                stack.enter_context(patched(self._model, "steps_per_execution", 1))
                for phase in ("train", "test", "predict"):
                    stack.enter_context(patched(self._model, f"{phase}_function", None))
            yield

    def build(self, batch: Batch) -> None:
        build(self._model, batch)

    def obstacle(self, feed: Feed) -> str | None:
        if keras.config.is_nnx_enabled():
            return "Keras runs on Flax NNX"
        if not self._model.jit_compile or jax.config.jax_disable_jit:
            return "the model runs without jit_compile"
        return None

    def compiled(self) -> CompiledPasses:
        return JaxPasses(self._model, self._placement)

    def batches(self, feed: Feed) -> Iterator[Batch]:
        # JAX runs a step in the background, so the next batch is read while it does.
        return map(self._placement.put, feed.batches())

    def reset_metrics(self, phase: Phase) -> None:
        self._model.reset_metrics()
        self._variables[phase] = Variables(self._model, phase)

    def step(self, phase: Phase, batches: list[Batch]) -> Logs:
        function = getattr(self._model, f"{phase}_function")
        variables = self._variables[phase]
        for batch in batches:
            logs, state = function(variables.read(), iter([batch]))
            variables.write(state)
        return logs

    def result(self, phase: Phase, logs: Logs) -> Logs:
        return self._model._get_metrics_result_or_logs(logs)

    def predictions(self, batches: Iterator[Batch]) -> Iterator[Any]:
        model, variables = self._model, None
        for batch in map(self._placement.put, batches):
            if variables is None:
                if not all(layer.built for layer in model._flatten_layers()):
                    with keras.StatelessScope():
                        model(batch[0])
                model.make_predict_function()
                variables = Variables(model, "predict")
            outputs, state = model.predict_function(variables.read(), iter([batch]))
            variables.write(state)
            yield jax.tree.map(np.asarray, outputs)

    def _refuse_outsiders(self) -> None:
        mesh = self._placement.mesh
        if mesh is None:
            return
        model = self._model
        parts = {
            "model": model.variables,
            "optimizer": getattr(getattr(model, "optimizer", None), "variables", []),
            "model's compile() call": model.metrics_variables,
        }
        devices = set(mesh.devices.flat)
        for what, variables in parts.items():
            for variable in variables:
                if variable._value is not None and variable._value.devices() != devices:
                    raise made_outside(what)
