"""A model's training or test step as a traced computation."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.patching import patched
from tpu_magic.common.process import cache
from tpu_magic.fitting.engine import Phase, all_variables
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_jax.carrying import discovering, traced_step
from tpu_magic.fitting.on_jax.padding import padded, size_unknown
from tpu_magic.fitting.on_jax.programs import settings
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.tracing import SAME_LITERALS, Computation, Key, Step, trace
from tpu_magic.upstream.keras_trainer import all_layers
from tpu_magic.upstream.names import is_tested


class Steps:
    """The steps of a model as it is now, each traced at most once."""

    def __init__(self, model: Any, placement: Placement) -> None:
        self._model = model
        structure = model_key(model, all_variables(model))  # None if there are outside variables.
        self.is_stock = structure is not None
        self._model_key = Key(structure, placement.mesh, settings())
        self._steps = cache("JAX steps") if self.is_stock else {}

    def step(self, phase: Phase, batch: Any, outside: list[Any]) -> Step:
        """`(constants, frozen, weights, metrics, batch) -> (logs, weights, metrics)`.

        It is for the shapes and types of `batch`. No weights are set apart as frozen yet. It takes
        the variables in `outside`, to which it adds those that it finds.
        """
        shapes, structure = jax.tree.flatten(batch)
        key = (self._model_key, phase, structure, tuple((a.shape, a.dtype) for a in shapes))
        if key not in self._steps:
            self._steps[key] = discovering(outside, lambda: self._trace(phase, batch, outside))
        return self._steps[key]

    def padded(
        self, phase: Phase, batch: Any, outside: list[Any], width: Callable[[Computation], int]
    ) -> Step | None:
        """The step for batches of any length up to a width. None if it must know their length.

        `batch` has `ROWS` rows. `width` chooses for the trace on those.
        """
        refused = Key(self._model_key, phase, *jax.tree.leaves(batch))
        if refused in self._steps or not is_tested("jax"):
            return None
        try:
            with nullcontext() if self.is_stock else size_unknown():
                step = self.step(phase, batch, outside)
            return replace(step, computation=padded(step.computation, width(step.computation)))
        except Exception:  # If the model is at fault, the trace for a known size will say so.
            self._steps[refused] = True
            return None

    def _trace(self, phase: Phase, batch: Any, outside: list[Any]) -> Step:
        model, variables = self._model, Variables(self._model, phase, outside)

        def step(frozen: Any, weights: Any, metrics: Any, batch: Any) -> Any:
            before = (*weights, metrics)
            logs, state = traced_step(model, phase, outside, before, batch)
            # A loop needs the state back in the types that it came in.
            *weights, metrics = (
                [jnp.asarray(new, old.dtype) for old, new in zip(olds, news, strict=True)]
                for olds, news in zip(before, state, strict=True)
            )
            if not self.is_stock:  # Keras's own steps already return the metrics' results.
                with keras.StatelessScope(list(zip(variables.groups[-1], metrics, strict=True))):
                    results = model.get_metrics_result()
                if isinstance(logs, dict) and logs.keys() == results.keys():
                    logs = results
            return logs, tuple(weights), metrics

        *weights, metrics = variables.shapes()
        with doing(Activity.COMPILING), _tensors_off_the_mesh(model), _one_update(model):
            return trace(step, [], tuple(weights), metrics, batch)


def _one_update(model: Any) -> AbstractContextManager[None]:
    """An optimizer repeats its terms, such as `beta ** step`, for each weight. Once will do."""
    if not isinstance(optimizer := getattr(model, "optimizer", None), keras.Optimizer):
        return nullcontext()
    return patched(optimizer, "apply", jax.named_scope(SAME_LITERALS)(optimizer.apply))


@contextmanager
def _tensors_off_the_mesh(model: Any) -> Iterator[None]:
    """Those that layers hold beside their variables, such as a `Normalization`'s mean.

    Their mesh would pass into the type of all that follows from them, and such a step cannot run
    in a lane, which has one device.
    """
    with ExitStack() as stack:
        for layer in all_layers(model):
            for name, value in list(vars(layer).items()):
                if _is_on_a_mesh(value):
                    stack.enter_context(patched(layer, name, jnp.asarray(np.asarray(value))))
        yield


def _is_on_a_mesh(value: Any) -> bool:
    if not isinstance(value, jax.Array) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return False
    sharding = getattr(value, "sharding", None)  # A tracer that a layer has kept has none.
    return isinstance(sharding, jax.NamedSharding) and not (value.weak_type or value.is_deleted())
