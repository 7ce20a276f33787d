"""A model's training, test or prediction step as a traced computation."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.patching import patched, wrapped
from tpu_magic.common.process import cache
from tpu_magic.fitting.engine import all_variables, final_logs
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_jax.carrying import discovering, traced_step
from tpu_magic.fitting.on_jax.layout import Layout
from tpu_magic.fitting.on_jax.padding import ROWS, has_rows, size_unknown, with_rows
from tpu_magic.fitting.on_jax.programs import settings
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.tracing import (
    SAME_LITERALS,
    Computation,
    Constants,
    Inputs,
    Key,
    Results,
    trace,
)
from tpu_magic.upstream.keras_trainer import all_layers
from tpu_magic.upstream.keras_variables import keeping_mask, values_of


@dataclass(frozen=True)
class Step:
    """A computation with one model's constants and variables. No weight is set apart as frozen."""

    computation: Computation
    constants: Constants
    weights: list[Any]  # Those of the model and its optimizer, and then the outside variables.
    metrics: list[Any]


@dataclass
class Traces:
    """The steps of one phase of one model, which keep the model as it was when each was traced."""

    phase: str
    steps: dict[Key, Step] = field(default_factory=dict)  # By the shapes of their batches.
    outside: list[Any] = field(default_factory=list)  # All that they have met. See carrying.py.


class Tracer:
    """Traces a model as it is now. Equal models of Keras's own parts share their traces."""

    def __init__(self, model: Any, placement: Placement) -> None:
        self.model, self.placement = model, placement

    @property
    def is_stock(self) -> bool:
        """Whether the model has nothing but Keras's own parts, and so no outside variables."""
        return self._key is not None

    def step(self, traces: Traces, layout: Layout, size: Any, scored: int | None = None) -> Step:
        """For batches of that many of the layout's rows."""
        batch = layout.batch(size)
        key = Key(layout.structure, *jax.tree.leaves(batch), scored)
        if key not in traces.steps:
            phase, outside = traces.phase, list(traces.outside)
            shared_key = self._key, phase, key
            if shared_key not in self._shared:
                self._shared[shared_key] = discovering(
                    outside, lambda: self._trace(phase, batch, outside, scored)
                )
            computation, constants = self._shared[shared_key]
            traces.steps[key] = Step(computation, constants, *self._variables(phase, outside))
            traces.outside = outside
        return traces.steps[key]

    def symbolic(self, traces: Traces, layout: Layout, scored: int | None = None) -> Step | None:
        """The step for batches of `ROWS` rows. None if it must know how many those are.

        With `scored`, the loss and the metrics do know, and it serves only batches of that size.
        """
        refused = self._key, traces.phase, *jax.tree.leaves(layout.batch(ROWS)), scored
        if refused in self._shared:
            return None
        try:
            step = self.step(traces, layout, ROWS, scored)
        except Exception:  # If the model is at fault, the trace for a known size will say so.
            self._shared[refused] = True
            return None
        results = jax.tree.leaves(step.computation.results)
        return None if any(has_rows(atom.aval.shape) for atom in results) else step

    @cached_property
    def _key(self) -> Key | None:
        structure = model_key(self.model, all_variables(self.model))
        return None if structure is None else Key(structure, self.placement.mesh, settings())

    @cached_property
    def _shared(self) -> Any:
        return cache("JAX steps") if self.is_stock else {}

    def _variables(self, phase: str, outside: list[Any]) -> tuple[list[Any], list[Any]]:
        """The weights and the metrics."""
        groups = list(Variables.of(self.model, phase).groups)
        metrics = [] if phase == "predict" else groups.pop()
        return list(itertools.chain(*groups, outside)), metrics

    def _trace(
        self, phase: str, batch: Any, outside: list[Any], scored: int | None
    ) -> tuple[Computation, Constants]:
        model, groups = self.model, Variables.of(self.model, phase).groups
        weights, metrics = self._variables(phase, outside)
        own = len(weights) - len(outside)

        def step(inputs: Inputs) -> Results:
            before = [*inputs.weights[:own], *inputs.metrics]
            arrays = iter(before)
            state = tuple(list(itertools.islice(arrays, len(group))) for group in groups)
            values = inputs.weights[own:]
            logs, state, values = traced_step(model, phase, outside, state, values, inputs.batch)
            # A loop needs the state back in the types that it came in.
            pairs = zip(before, itertools.chain(*state), strict=True)
            after = [jnp.asarray(new, old.dtype) for old, new in pairs]
            if metrics and not self.is_stock:  # Keras's own steps return the metrics' results.
                with keras.StatelessScope(list(zip(metrics, after[own:], strict=True))):
                    logs = final_logs(model, logs)
            return Results(logs, [*after[:own], *values], after[own:])

        def shapes(variables: list[Any]) -> list[jax.ShapeDtypeStruct]:
            return [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in values_of(variables)]

        with doing(Activity.COMPILING), _guarding_layers(model), ExitStack() as stack:
            if not self.is_stock and has_rows(jax.tree.leaves(batch)[0].shape):
                stack.enter_context(size_unknown())
            # An optimizer repeats its terms, such as `beta ** step`, for each weight. Once will do.
            if isinstance(optimizer := getattr(model, "optimizer", None), keras.Optimizer):
                stack.enter_context(wrapped(optimizer, "apply", jax.named_scope(SAME_LITERALS)))
            for name in ("compute_loss", "compute_metrics") if scored else ():
                stack.enter_context(wrapped(model, name, partial(_given_rows, scored)))
            return trace(step, Inputs([], shapes(weights), shapes(metrics), batch))


def _given_rows(rows: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with that many rows in place of `ROWS` in each array that it is passed."""

    def sized(*arguments: Any, **options: Any) -> Any:
        resize = partial(keeping_mask, partial(with_rows, rows))
        arguments, options = keras.tree.map_structure(resize, (arguments, options))
        return method(*arguments, **options)

    return sized


@contextmanager
def _guarding_layers(model: Any) -> Iterator[None]:
    """Keeps what layers hold beside their variables from spoiling this trace or the next."""
    before = [(layer, dict(vars(layer))) for layer in all_layers(model)]
    try:
        with ExitStack() as stack:
            # The mesh of a tensor, such as a `Normalization`'s mean, would pass into the type of
            # all that follows from it. Such a step cannot run in a lane, which has one device.
            for layer, attributes in before:
                for name, value in attributes.items():
                    if _is_on_a_mesh(value):
                        stack.enter_context(patched(layer, name, jnp.asarray(np.asarray(value))))
            yield
    except Exception:
        # If a loss fails, Keras keeps the terms of `add_loss`, and its next trace goes without.
        for layer, attributes in before:
            vars(layer).update(attributes)
        raise


def _is_on_a_mesh(value: Any) -> bool:
    if not isinstance(value, jax.Array) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return False
    sharding = getattr(value, "sharding", None)  # A tracer that a layer has kept has none.
    return isinstance(sharding, jax.NamedSharding) and not (value.weak_type or value.is_deleted())
