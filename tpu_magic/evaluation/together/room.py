"""Whether starting one more evaluation can help, and is safe."""

import time
from collections import Counter

import psutil

from tpu_magic.evaluation.together.scheduler import GROUPS_AT_ONCE
from tpu_magic.evaluation.together.task import Task
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.widths import device_budget

_MOST_IN_FLIGHT = 256
_MOST_PROGRAMS = 16
_MOST_WAITING_FOR_TURN = 8
# Nothing trains or is saved while evaluations start, so a kill would lose all of this time.
_STARTING_SECONDS = 20
# Each function may make its own copy of the data, and a container's limit is not to be seen.
_HOST_BYTES = 2 << 30


class Room:
    def __init__(self, placement: Placement, asked: int | None) -> None:
        self._asked = asked
        self._device_bytes = device_budget(placement)
        self._process = psutil.Process()
        self._most_resident = 0
        self._deadline: float | None = None

    def training_went_on(self) -> None:
        self._deadline = None

    def admits(self, tasks: list[Task]) -> bool:
        """`tasks` are in flight and unfinished."""
        if self._asked and len(tasks) >= self._asked:
            return False
        self._deadline = self._deadline or time.monotonic() + _STARTING_SECONDS
        if time.monotonic() > self._deadline:
            return False
        return bool(self._asked) or (_could_gain(tasks) and self._has_memory(tasks))

    def _has_memory(self, tasks: list[Task]) -> bool:
        resident = self._process.memory_info().rss
        if len(tasks) == 1:
            spare = min(_HOST_BYTES, psutil.virtual_memory().available // 4)
            self._most_resident = resident + spare
        calls = [t.request.calls[0] for t in tasks if t.request and type(t.request.calls) is list]
        _, *further_tables = {id(call.data): call.data for call in calls}.values() or [None]
        on_device = sum(call.program.weight_bytes for call in calls) + bytes_of(further_tables)
        return resident < self._most_resident and on_device < self._device_bytes


def _could_gain(tasks: list[Task]) -> bool:
    programs = Counter(task.expected for task in tasks if task.expected)
    return (
        len(tasks) < _MOST_IN_FLIGHT
        and len(programs) <= _MOST_PROGRAMS
        and sum(task.waits_for_turn for task in tasks) < _MOST_WAITING_FOR_TURN
        and all(count < GROUPS_AT_ONCE * widths.most for widths, count in programs.items())
    )
