"""Variables whose arrays stay stacked on the devices between the passes of a group.

Cutting each model's arrays out after every pass would take longer than the pass. So a variable
only notes its place in a stack, and gets an array of its own when something computes with it.
What callbacks do in each epoch, which is to copy weights to NumPy and to set a rate, stays on the
host, where all lanes share one transfer of a stack.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_magic.fitting.on_jax.state import Placement, with_types
from tpu_magic.upstream.keras_monitors import comparing_on_host
from tpu_magic.upstream.keras_variables import (
    defer_value,
    deferring_values,
    held_value,
    set_values,
)


class StackForm(NamedTuple):
    """The form of a stack: its devices, and its lanes on all of them together."""

    placement: Placement
    width: int


@dataclass(slots=True)
class _Place:
    variable: Any  # Held, so that its id stays its own.
    stack: jax.Array
    form: StackForm
    lane: int
    fetched: jax.Array | None = None
    assigned: np.ndarray | None = None  # It stands in for what the lane holds.

    def on_host(self) -> np.ndarray:
        # JAX keeps the host's copy of a stack, so all of its lanes share one transfer.
        return np.asarray(self.stack)[self.lane] if self.assigned is None else self.assigned


class Stacks:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._places: dict[int, _Place] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            deferring_values(self._fetch, self._on_host, self._put_off),
            comparing_on_host(jax.dtypes.canonicalize_dtype(float).type),
        ):
            try:
                yield
            finally:
                self.release([place.variable for place in self._places.values()])

    def stack(self, arrays: Mapping[int, Any], form: StackForm) -> jax.Array:
        """The arrays of some lanes as one. The other lanes repeat the first, and count for nothing.

        It goes through the host, because each way of stacking on the devices is one more program.
        """
        first = next(iter(arrays.values()))
        whole = np.stack([np.asarray(arrays.get(lane, first)) for lane in range(form.width)])
        return jax.device_put(with_types(whole), form.placement.divided)

    def read(self, variables: Mapping[int, Any], form: StackForm) -> jax.Array:
        """The stack of one variable of each lane: the last one, unless something has changed."""
        places = {lane: self._place(variable) for lane, variable in variables.items()}
        first = next(iter(places.values()))
        if first is not None and first.form == form:
            stack = first.stack
            if all(
                p and p.stack is stack and p.lane == lane and p.assigned is None
                for lane, p in places.items()
            ):
                return stack
        arrays = {
            lane: place.on_host() if place else held_value(variables[lane])
            for lane, place in places.items()
        }
        return self.stack(arrays, form)

    def write(self, variables: Mapping[int, Any], stack: jax.Array, form: StackForm) -> None:
        for lane, variable in variables.items():
            self._places[id(variable)] = _Place(variable, stack, form, lane)
            defer_value(variable)

    def release(self, variables: Sequence[Any]) -> None:
        """Give these their own arrays for good."""
        for variable in variables:
            if id(variable) in self._places and held_value(variable) is None:
                set_values([variable], [self._fetch(variable)])
            self._places.pop(id(variable), None)

    def _place(self, variable: Any) -> _Place | None:
        """None if the variable was never stacked, or has been assigned to since."""
        place, held = self._places.get(id(variable)), held_value(variable)
        return place if place and (held is None or held is place.fetched) else None

    def _on_host(self, variable: Any) -> np.ndarray:
        if id(variable) not in self._places:
            raise AttributeError("The variable has no value yet.")
        return np.array(self._places[id(variable)].on_host())

    def _fetch(self, variable: Any) -> jax.Array:
        place = self._places.get(id(variable))
        if place and place.fetched is not None:
            return place.fetched
        with jax.ensure_compile_time_eval():  # It may be read while a step is traced.
            array = jax.device_put(with_types(self._on_host(variable)), self._placement.replicated)
        self._places[id(variable)].fetched = array
        return array

    def _put_off(self, variable: Any, number: float) -> np.ndarray | None:
        place = self._places.get(id(variable))
        if place is None or place.stack.ndim > 1 or place.stack.dtype != np.float32:
            return None
        place.assigned, place.fetched = np.array(number, np.float32), None
        defer_value(variable)
        return place.assigned.copy()
