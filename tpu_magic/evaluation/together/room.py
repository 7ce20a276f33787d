"""Whether starting one more evaluation can help, and is safe."""

import time
from collections import Counter

import jax
import psutil

from tpu_magic.evaluation.progress.saving import SECONDS_BETWEEN_SAVES
from tpu_magic.evaluation.together.scheduler import GROUPS_AT_ONCE
from tpu_magic.evaluation.together.task import (
    AwaitsPass,
    AwaitsRetry,
    AwaitsTurn,
    Finished,
    TaskState,
)
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.widths import device_budget

_MOST_IN_FLIGHT = 256
_FEWEST_PROGRAMS, _MOST_PROGRAMS = 16, 32  # As many as the compiler has threads, within these.
_MOST_WAITING_FOR_TURN = 8
# Nothing trains or is saved while evaluations start, so a kill would lose all of this time.
_STARTING_SECONDS = 20
# The training that a kill may lose in evaluations that have ended, and wait for an older one.
_UNSTORED_SECONDS = 120
# Each function may make its own copy of the data, and a container's limit is not to be seen.
_HOST_BYTES = 2 << 30
# A model that can only train alone waits just to have its program compiled, which is worth less.
_COST_OF_WAITING_ALONE = 8


class Room:
    def __init__(self, placement: Placement, asked: int | None) -> None:
        self._asked, self._devices = asked, placement.count
        self._device_bytes = device_budget(placement)
        self._process = psutil.Process()
        self._most_resident = 0
        self._deadline: float | None = None

    def training_went_on(self) -> None:
        self._deadline = None

    def admits(self, states: list[TaskState]) -> bool:
        """`states` are those of all evaluations in flight."""
        if self._asked and len(states) >= self._asked:
            return False
        self._deadline = self._deadline or time.monotonic() + _STARTING_SECONDS
        if time.monotonic() > self._deadline:
            return False
        if self._asked:
            return True
        return self._could_gain(states) and _risks_little(states) and self._has_memory(states)

    def _could_gain(self, states: list[TaskState]) -> bool:
        threads = compiler().threads
        programs = Counter(state.widths for state in states if isinstance(state, AwaitsPass))
        spare = {widths: n - GROUPS_AT_ONCE * widths.most for widths, n in programs.items()}
        full = [widths for widths in spare if spare[widths] >= 0]
        return (
            len(states) < _MOST_IN_FLIGHT
            and len(programs) <= min(max(threads, _FEWEST_PROGRAMS), _MOST_PROGRAMS)
            and sum(isinstance(state, AwaitsTurn) for state in states) < _MOST_WAITING_FOR_TURN
            # Without lanes a program soon has enough, and the next one may be a few trials on.
            and all(widths.most <= self._devices for widths in full)
            and sum(spare[widths] for widths in full) < threads
        )

    def _has_memory(self, states: list[TaskState]) -> bool:
        resident = self._process.memory_info().rss
        if len(states) == 1:
            spare = min(_HOST_BYTES, psutil.virtual_memory().available // 4)
            self._most_resident = resident + spare
        waiting = [state for state in states if isinstance(state, AwaitsPass)]
        calls = [state.work.calls[0] for state in waiting]
        # Tables and frozen weights are held once, and the first one's are there in any case.
        held = [jax.tree.leaves((call.data, call.frozen)) for call in calls]
        first = set(map(id, held[0])) if held else set()
        further = {id(array): array for each in held for array in each if id(array) not in first}
        on_device = sum(state.work.program.weight_bytes for state in waiting) + bytes_of(further)
        if all(state.widths.most == 1 for state in waiting):
            on_device *= _COST_OF_WAITING_ALONE
        return resident < self._most_resident and on_device < self._device_bytes


def _risks_little(states: list[TaskState]) -> bool:
    """A long evaluation has saved its progress. One that failed waits for all others to end."""
    durations = (state.outcome.result.duration for state in states if isinstance(state, Finished))
    unstored = sum(min(duration, SECONDS_BETWEEN_SAVES) for duration in durations)
    return unstored < _UNSTORED_SECONDS and not any(isinstance(s, AwaitsRetry) for s in states)
