"""One pass of several evaluations, in calls that they share."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from cachetools import LRUCache

from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.requests import Call, Request
from tpu_magic.fitting.on_jax.resident import Layout
from tpu_magic.fitting.on_jax.stacks import Stacks
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.widths import Widths, device_budget

_MOST_KEPT = 32


class TooWide(Exception):
    """The group needs too much memory. Its `Widths` now gives narrower ones."""


class Groups:
    """Starts the passes of a scan's groups."""

    def __init__(self, stacks: Stacks, placement: Placement) -> None:
        self.stacks = stacks
        budget = device_budget(placement) * placement.count
        self._tables: LRUCache[Any, Any] = LRUCache(
            budget, lambda tables: min(max(bytes_of(tables), budget // _MOST_KEPT), budget)
        )
        self._unchanging: LRUCache[Any, Any] = LRUCache(_MOST_KEPT)

    def start(self, requests: Mapping[int, Request], widths: Widths, width: int) -> "GroupPass":
        """`requests` are by lane. They are equal in `shared`, and in the shapes of their states."""
        return GroupPass(self, requests, widths, width)

    def stacked(self, nests: Mapping[int, Any], width: int) -> Any:
        """Each lane's constants or blank metrics as one, made once for as long as they last."""
        key = (width, *nests, *map(id, nests.values()))
        if key not in self._unchanging:
            # They are held, so that their ids stay their own.
            self._unchanging[key] = self._stack(nests, width), nests
        return self._unchanging[key][0]

    def tables(self, requests: Mapping[int, Request], layout: Layout | None, width: int) -> Any:
        """Each lane's table as one. It still serves when some of the lanes have ended."""
        wanted = frozenset((lane, request.table) for lane, request in requests.items())
        known = (key for key in self._tables if key[:2] == (width, layout) and wanted <= key[2])
        key = next(known, (width, layout, wanted))
        if key not in self._tables:
            tables = {lane: next(iter(request.calls)).data for lane, request in requests.items()}
            self._tables[key] = self._stack(tables, width)
        return self._tables[key]

    def _stack(self, nests: Mapping[int, Any], width: int) -> Any:
        return jax.tree.map(
            lambda *arrays: self.stacks.stack(dict(zip(nests, arrays, strict=True)), width),
            *nests.values(),
        )


class GroupPass:
    """It starts at once and runs in the background. No variable changes before `finish`."""

    def __init__(
        self, groups: Groups, requests: Mapping[int, Request], widths: Widths, width: int
    ) -> None:
        self.steps = 0
        self.compile_seconds = 0.0
        self._groups, self._requests, self._widths, self._width = groups, requests, widths, width
        # For each kind of variable, and each variable of that kind: that variable of each lane.
        self._variables = [
            [dict(zip(requests, each, strict=True)) for each in zip(*kind, strict=True)]
            for kind in zip(*(r.variables.groups for r in requests.values()), strict=True)
        ]
        self._weights = tuple(
            [groups.stacks.read(each, width) for each in kind] for kind in self._variables[:-1]
        )
        blank = {lane: request.blank_metrics for lane, request in requests.items()}
        self._metrics = groups.stacked(blank, width)
        self._logs: dict[int, Logs] = {}  # For each lane, those of the last call that it was in.
        self._calls = self._dispatch()
        self._running = deque(itertools.islice(self._calls, 2))

    def finish(self) -> dict[int, Logs]:
        """Wait for the pass, update the variables, and return each lane's logs."""
        # Stay one call ahead of the device: enough to keep it fed, and to stop on request.
        while self._running:
            jax.block_until_ready(self._running.popleft())
            self._running.extend(itertools.islice(self._calls, 1))
        state = jax.block_until_ready((*self._weights, self._metrics))
        distinct = {id(logs): logs for logs in self._logs.values()}
        on_host = jax.device_get(distinct)
        for kind, stacks in zip(self._variables, state, strict=True):
            for each, stack in zip(kind, stacks, strict=True):
                self._groups.stacks.write(each, stack)
        return {lane: _of_lane(on_host[id(logs)], lane) for lane, logs in self._logs.items()}

    def _dispatch(self) -> Iterator[Logs]:
        """Lanes may differ in their steps and last batches, as folds do, and then take turns."""
        waiting = {lane: deque(request.calls) for lane, request in self._requests.items()}
        while heads := {lane: calls[0] for lane, calls in waiting.items() if calls}:
            # The longest first, so that the others' short last batches can go in one call.
            first = max(heads.values(), key=lambda call: call.program.batch_size)
            key = first.program.key
            due = {lane: call for lane, call in heads.items() if call.program.key == key}
            lines = {lane: call.rows for lane, call in due.items() if call.rows is not None}
            count = min(first.program.stride, *map(len, lines.values()))
            rows = np.zeros((self._width, first.program.stride, first.program.batch_size), np.int32)
            active = np.zeros(self._width, np.bool_)
            for lane, block in lines.items():
                rows[lane, :count], active[lane] = block[:count], True
                if len(block) > count:
                    waiting[lane][0] = replace(due[lane], rows=block[count:])
                else:
                    waiting[lane].popleft()
            constants = {lane: call.constants for lane, call in due.items()}
            logs, self._weights, self._metrics = self._compiled(first)(
                self._groups.stacked(constants, self._width),
                self._weights,
                self._metrics,
                rows,
                active,
                (self._table(first), first.frozen),
                np.int32(count),
            )
            self._logs |= dict.fromkeys(due, logs)
            self.steps += count
            yield logs

    def _table(self, call: Call) -> Any:
        if self._widths.has_own_tables(call.program, self._width):
            return self._groups.tables(self._requests, call.program.layout, self._width)
        assert len({request.table for request in self._requests.values()}) == 1
        return call.data

    def _compiled(self, call: Call) -> jax.stages.Compiled:
        started = time.perf_counter()
        compiled = self._widths.compiled(call.program, self._width)
        self.compile_seconds += time.perf_counter() - started
        if compiled is None:
            raise TooWide
        return compiled


def _of_lane(logs: Logs, lane: int) -> Logs:
    return {
        name: _of_lane(value, lane) if isinstance(value, dict) else value[lane]
        for name, value in logs.items()
    }
