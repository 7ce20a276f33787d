"""A chunk of each of several evaluations, in calls that they share."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from cachetools import LRUCache

from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.requests import Call, Work
from tpu_magic.fitting.on_jax.stacks import StackForm, Stacks
from tpu_magic.fitting.on_jax.state import Placement, with_types
from tpu_magic.fitting.on_jax.tracing import Key
from tpu_magic.fitting.on_jax.widths import Widths, device_budget

_MOST_KEPT = 32  # For each device.


class Groups:
    """What stays the same from one pass of a group to the next, stacked once."""

    def __init__(self, stacks: Stacks, placement: Placement) -> None:
        self.stacks = stacks
        budget, most = device_budget(placement) * placement.count, _MOST_KEPT * placement.count
        self._tables: LRUCache[Any, Any] = LRUCache(
            budget, lambda tables: min(max(bytes_of(tables), budget // most), budget)
        )
        self._unchanging: LRUCache[Any, Any] = LRUCache(most)

    def stacked(self, nests: Mapping[int, Any], form: StackForm) -> Any:
        """Each lane's constants or blank metrics as one, made once for as long as they last."""
        key = (form, *nests, *map(id, nests.values()))
        if key not in self._unchanging:
            # They are held, so that their ids stay their own.
            self._unchanging[key] = self._stack(nests, form), nests
        return self._unchanging[key][0]

    def tables(self, works: Mapping[int, Work], form: StackForm) -> Any:
        """Each lane's table as one. Resident ones still serve when some of the lanes have ended."""
        tables = {lane: work.calls[0].data for lane, work in works.items()}
        if any(work.request.table is None for work in works.values()):
            return self._stack(tables, form)
        shape = form, next(iter(works.values())).program.layout
        wanted = frozenset((lane, work.table) for lane, work in works.items())
        known = (key for key in self._tables if key[0] == shape and wanted <= key[1])
        key = next(known, (shape, wanted))
        if key not in self._tables:
            self._tables[key] = self._stack(tables, form)
        return self._tables[key]

    def _stack(self, nests: Mapping[int, Any], form: StackForm) -> Any:
        return jax.tree.map(
            lambda *arrays: self.stacks.stack(dict(zip(nests, arrays, strict=True)), form),
            *nests.values(),
        )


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
        self, groups: Groups, works: Mapping[int, Work], widths: Widths, width: int
    ) -> None:
        self._groups, self._works, self._widths = groups, works, widths
        self._form = form = StackForm(widths.placement, width)
        # For each weight and each metric: that variable of each lane.
        weights, metrics = (
            [dict(zip(works, each, strict=True)) for each in zip(*kind, strict=True)]
            for kind in zip(*(work.variables.groups for work in works.values()), strict=True)
        )
        self._variables = weights + metrics
        self._weights = [groups.stacks.read(each, form) for each in weights]
        if next(iter(works.values())).is_first:
            blank = {lane: work.request.blank_metrics for lane, work in works.items()}
            self._metrics = groups.stacked(blank, form)
        else:
            self._metrics = [groups.stacks.read(each, form) for each in metrics]
        self._logs: dict[int, Logs] = {}  # For each lane, those of the last call that it was in.
        self._frozen_by_program: dict[Key, Any] = {}
        self._calls = list(self._plan())
        self.steps = sum(call.steps for call in self._calls)
        self.is_wanted = True

    def run(self) -> None:
        """Make the calls and wait for them. It touches nothing shared, so any thread may."""
        logs: Logs = {}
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

    def finish(self) -> dict[int, Logs]:
        """After `run`, update the variables and return each lane's logs."""
        on_host = jax.device_get({id(logs): logs for logs in self._logs.values()})
        for each, stack in zip(self._variables, self._weights + self._metrics, strict=True):
            self._groups.stacks.write(each, stack, self._form)
        return {lane: _of_lane(on_host[id(logs)], lane) for lane, logs in self._logs.items()}

    def _plan(self) -> Iterator[_SharedCall]:
        """Lanes may differ in their steps and last batches, as folds do, and then take turns."""
        width = self._form.width
        waiting = {lane: deque(work.calls) for lane, work in self._works.items()}
        while heads := {lane: calls[0] for lane, calls in waiting.items() if calls}:
            # The longest first, so that the others' short last batches can go in one call.
            first = max(heads.values(), key=lambda call: call.program.batch_size)
            program = first.program
            due = {lane: call for lane, call in heads.items() if call.program.key == program.key}
            lines = {lane: call.rows for lane, call in due.items()}
            count = min(program.stride, *map(len, lines.values()))
            rows = np.zeros((width, program.stride, program.batch_size), np.int32)
            active = np.zeros(width, np.bool_)
            for lane, block in lines.items():
                rows[lane, :count], active[lane] = block[:count], True
                if len(block) > count:
                    waiting[lane][0] = replace(due[lane], rows=block[count:])
                else:
                    waiting[lane].popleft()
            constants = {lane: call.plan.constants for lane, call in due.items()}
            yield _SharedCall(
                self._widths.compiled(program, width),
                self._groups.stacked(constants, self._form),
                ((self._table, self._frozen(first)), rows, np.int32(count), active),
                count,
                list(due),
            )

    def _frozen(self, call: Call) -> Any:
        if call.program.key not in self._frozen_by_program:
            self._frozen_by_program[call.program.key] = self._on_its_devices(call.frozen)
        return self._frozen_by_program[call.program.key]

    @cached_property
    def _table(self) -> Any:
        first = next(iter(self._works.values()))
        if self._widths.has_own_tables(first.program, self._form.width):
            return self._groups.tables(self._works, self._form)
        assert len({work.table for work in self._works.values()}) == 1
        if first.request.table is None:
            table = with_types(first.calls[0].data)
            return jax.device_put(table, self._form.placement.replicated)
        return self._on_its_devices(first.calls[0].data)

    def _on_its_devices(self, arrays: Any) -> Any:
        return self._form.placement.view(arrays) if self._widths.is_part else arrays


def _of_lane(logs: Logs, lane: int) -> Logs:
    return {
        name: _of_lane(value, lane) if isinstance(value, dict) else value[lane]
        for name, value in logs.items()
    }
