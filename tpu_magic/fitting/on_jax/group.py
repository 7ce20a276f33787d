"""A chunk of each of several evaluations, in calls that they share.

Their variables stay stacked on the devices between passes, since cutting each model's arrays out
would take longer than the pass. A variable only notes its place in a stack, and gets an array of
its own when something computes with it. Callbacks that copy weights to NumPy in each epoch stay on
the host, where all lanes share one transfer of a stack.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from cachetools import LRUCache

from tpu_magic.fitting.engine import StepLogs
from tpu_magic.fitting.on_jax.compiler import leave_room_for
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.requests import Work
from tpu_magic.fitting.on_jax.state import Placement, with_types
from tpu_magic.fitting.on_jax.tracing import Key
from tpu_magic.fitting.on_jax.widths import Widths, device_budget
from tpu_magic.upstream.keras_monitors import comparing_on_host
from tpu_magic.upstream.keras_variables import defer_value, deferring_values, held_value, set_values

_MOST_KEPT = 32  # For each device.


class _Form(NamedTuple):
    """The form of a stack: its devices, and its lanes on all of them together."""

    placement: Placement
    width: int


@dataclass(slots=True)
class _Place:
    variable: Any  # Held, so that its id stays its own.
    stack: jax.Array
    form: _Form
    lane: int
    fetched: jax.Array | None = None

    def on_host(self) -> np.ndarray:
        # JAX keeps the host's copy of a stack, so all of its lanes share one transfer.
        return np.asarray(self.stack)[self.lane]


class Stacks:
    """What stays stacked from one pass of a group to the next. Its arguments are by lane."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._places: dict[int, _Place] = {}
        budget, most = device_budget(placement) * placement.count, _MOST_KEPT * placement.count
        self._tables: LRUCache[Any, Any] = LRUCache(
            budget, lambda tables: min(max(bytes_of(tables), budget // most), budget)
        )
        self._unchanging: LRUCache[Any, Any] = LRUCache(most)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            deferring_values(self._fetch, self._on_host),
            comparing_on_host(jax.dtypes.canonicalize_dtype(float).type),
        ):
            try:
                yield
            finally:
                self.release([place.variable for place in self._places.values()])

    def unchanging(self, nests: Mapping[int, Any], form: _Form) -> Any:
        """Constants or blank metrics as one, made once for as long as they last."""
        key = (form, *nests, *map(id, nests.values()))
        if key not in self._unchanging:
            # They are held, so that their ids stay their own.
            self._unchanging[key] = _stack(nests, form), nests
        return self._unchanging[key][0]

    def tables(self, works: Mapping[int, Work], form: _Form) -> Any:
        """Their tables as one. Resident ones still serve when some of the lanes have ended."""
        tables = {lane: work.calls[0].data for lane, work in works.items()}
        if any(work.request.table is None for work in works.values()):
            return _stack(tables, form)
        shape = form, next(iter(works.values())).program.layout
        wanted = frozenset((lane, work.table) for lane, work in works.items())
        known = (key for key in self._tables if key[0] == shape and wanted <= key[1])
        key = next(known, (shape, wanted))
        if key not in self._tables:
            self._tables[key] = _stack(tables, form)
        return self._tables[key]

    def read(self, variables: Mapping[int, Any], form: _Form) -> jax.Array:
        """The stack of one variable of each lane: the last one, unless something has changed."""
        places = {lane: self._place(variable) for lane, variable in variables.items()}
        first = next(iter(places.values()))
        if first and first.form == form:
            stack = first.stack
            if all(p and p.stack is stack and p.lane == lane for lane, p in places.items()):
                return stack
        arrays = {n: p.on_host() if p else held_value(variables[n]) for n, p in places.items()}
        return _stack(arrays, form)

    def write(self, variables: Mapping[int, Any], stack: jax.Array, form: _Form) -> None:
        for lane, variable in variables.items():
            self._places[id(variable)] = _Place(variable, stack, form, lane)
            defer_value(variable)

    def release(self, variables: Iterable[Any]) -> None:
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
        with jax.ensure_compile_time_eval():  # It may be read while a step is traced.
            array = jax.device_put(with_types(self._on_host(variable)), self._placement.replicated)
        self._places[id(variable)].fetched = array
        return array


def _stack(nests: Mapping[int, Any], form: _Form) -> Any:
    """The arrays of some lanes as one. The other lanes repeat the first, and count for nothing.

    It goes through the host, because each way of stacking on the devices is one more program.
    """
    first = next(iter(nests.values()))
    lanes = (nests.get(lane, first) for lane in range(form.width))
    stacked = jax.tree.map(lambda *arrays: np.stack(list(map(np.asarray, arrays))), *lanes)
    return jax.device_put(with_types(stacked), form.placement.divided)


class _SharedCall(NamedTuple):
    compiled: jax.stages.Compiled
    constants: Any
    inputs: tuple[Any, ...]  # Those after the state.
    steps: int
    lanes: list[int]


class GroupPass:
    """It is prepared at once, and then `run` in the background. Only `finish` sets variables.

    `works` are by lane. They are equal in their frozen weights, and in the shapes of their states.
    """

    def __init__(
        self, stacks: Stacks, works: Mapping[int, Work], widths: Widths, width: int
    ) -> None:
        self._stacks, self._works, self._widths = stacks, works, widths
        self._form = form = _Form(widths.placement, width)
        # For each weight and each metric: that variable of each lane.
        weights, metrics = (
            [dict(zip(works, each, strict=True)) for each in zip(*kind, strict=True)]
            for kind in zip(*(work.variables.groups for work in works.values()), strict=True)
        )
        self._variables = weights + metrics
        self._weights = [stacks.read(each, form) for each in weights]
        if next(iter(works.values())).is_first:
            blank = {lane: work.request.blank_metrics for lane, work in works.items()}
            self._metrics = stacks.unchanging(blank, form)
        else:
            self._metrics = [stacks.read(each, form) for each in metrics]
        # For each lane, those of the last call that it was in.
        self._logs: dict[int, StepLogs] = {}
        self._calls = list(self._plan())
        self.steps = sum(call.steps for call in self._calls)
        self.is_wanted = True

    def run(self) -> None:
        """Make the calls and wait for them. It touches nothing shared, so any thread may."""
        logs: StepLogs = {}
        for call in self._calls:
            if not self.is_wanted:
                return
            earlier = logs
            logs, self._weights, self._metrics = call.compiled(
                call.constants, self._weights, self._metrics, *call.inputs
            )
            self._logs |= dict.fromkeys(call.lanes, logs)
            # Stay one call ahead of the device: enough to keep it fed, and to stop on request.
            jax.block_until_ready(earlier)
        jax.block_until_ready((self._weights, self._metrics))

    def finish(self) -> dict[int, StepLogs]:
        """After `run`, update the variables and return each lane's logs."""
        on_host = jax.device_get({id(logs): logs for logs in self._logs.values()})
        for each, stack in zip(self._variables, self._weights + self._metrics, strict=True):
            self._stacks.write(each, stack, self._form)
        lanes = self._logs.items()
        return {lane: jax.tree.map(itemgetter(lane), on_host[id(logs)]) for lane, logs in lanes}

    def _plan(self) -> Iterator[_SharedCall]:
        """Lanes may differ in their steps and last batches, as folds do, and then take turns."""
        (placement, width), table = self._form, self._table()
        ready: dict[Key, tuple[jax.stages.Compiled, Any]] = {}
        waiting = {lane: deque(work.calls) for lane, work in self._works.items()}
        while heads := {lane: calls[0] for lane, calls in waiting.items() if calls}:
            # The longest first, so that the others' short last batches can go in one call.
            first = max(heads.values(), key=lambda call: call.program.batch_size)
            program = first.program
            due = {lane: call for lane, call in heads.items() if call.program.key == program.key}
            count = min(program.stride, *(len(call.rows) for call in due.values()))
            rows = np.zeros((width, program.stride, program.batch_size), np.int32)
            active = np.zeros(width, np.bool_)
            for lane, call in due.items():
                rows[lane, :count], active[lane] = call.rows[:count], True
                if len(call.rows) > count:
                    waiting[lane][0] = replace(call, rows=call.rows[count:])
                else:
                    waiting[lane].popleft()
            if program.key not in ready:
                compiled = self._widths.request(program, width).result()
                leave_room_for(compiled, program.layout.nbytes, placement)
                ready[program.key] = compiled, placement.put_everywhere(first.frozen)
            compiled, frozen = ready[program.key]
            constants = {lane: call.plan.constants for lane, call in due.items()}
            inputs = (table, frozen), rows, np.int32(count), active
            stacked = self._stacks.unchanging(constants, self._form)
            yield _SharedCall(compiled, stacked, inputs, count, list(due))

    def _table(self) -> Any:
        first = next(iter(self._works.values()))
        if self._widths.has_own_tables(first.program, self._form.width):
            return self._stacks.tables(self._works, self._form)
        assert len({work.table for work in self._works.values()}) == 1
        return self._form.placement.put_everywhere(first.calls[0].data)
