"""Which of the waiting passes run next, with which others, and whether more would help.

Evaluations that have begun to train all keep going, so that none sits on unsaved work. The others
join where a lane is free, or else wait, oldest first, while their programs compile.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import jax
import psutil

from tpu_magic.common.errors import first_cause
from tpu_magic.evaluation.together.task import AwaitsPass, AwaitsTurn, Task, TaskState
from tpu_magic.fitting.device_memory import is_out_of_memory
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.group import GroupPass, Groups, TooWide
from tpu_magic.fitting.on_jax.programs import bytes_of
from tpu_magic.fitting.on_jax.requests import Request
from tpu_magic.fitting.on_jax.stacks import Stacks
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.tracing import Key
from tpu_magic.fitting.on_jax.widths import Widths, device_budget

# While the host goes through one group's callbacks, the devices work on the other.
_GROUPS_AT_ONCE = 2
_MOST_IN_FLIGHT = 256
_MOST_PROGRAMS = 16
_MOST_WAITING_FOR_TURN = 8
# Nothing trains or is saved while evaluations start, so a kill would lose all of this time.
_STARTING_SECONDS = 20
# Each function may make its own copy of the data, and a container's limit is not to be seen.
_HOST_BYTES = 2 << 30


@dataclass(frozen=True)
class _Waiting:
    request: Request
    widths: Widths
    match: tuple[Any, ...]  # Equal for passes that can share their calls, if their tables fit.


@dataclass
class _Slot:
    """The place on the devices of an evaluation that has begun to train."""

    widths: Widths  # For the program that it last trained with.
    lane: int = 0
    variables: dict[int, Variables] = field(default_factory=dict)  # They may be in a stack.


@dataclass
class _Launched:
    members: dict[Task, _Waiting]
    widths: Widths
    width: int
    run: GroupPass | None = None  # None for a single pass, which its own evaluation runs.
    seconds: float = 0.0


class Scheduler:
    def __init__(self, placement: Placement, stacks: Stacks, asked: int | None) -> None:
        self.most_together = 1
        self.reason = ""  # Why the last group that failed could not run.
        self._placement, self._asked = placement, asked
        self._stacks, self._groups = stacks, Groups(stacks, placement)
        self._slots: dict[Task, _Slot] = {}
        self._widths: dict[Key, Widths] = {}
        self._waiting: dict[Task, _Waiting] = {}  # In the order in which they paused.
        self._launched: deque[_Launched] = deque()
        self._has_newcomers = False

    def has_trained(self, task: Task) -> bool:
        return task in self._slots

    def widths_for(self, task: Task, request: Request) -> Widths:
        """Validation takes the widths of training, so that the weights stay in their stacks."""
        if request.phase == "test" and task in self._slots:
            return self._slots[task].widths
        program = request.programs[0]
        if program.key not in self._widths:
            self._widths[program.key] = Widths(program, self._placement, self._asked)
        return self._widths[program.key]

    def add(self, task: Task, state: AwaitsPass) -> None:
        request, widths = state.request, state.widths
        assert isinstance(request.calls, list)
        match = (request.programs[0].key, request.shared, id(widths))
        self._waiting[task] = _Waiting(request, widths, match)
        self._has_newcomers |= task not in self._slots

    def release(self, task: Task) -> None:
        """Forget a task that has ended, or will not go on."""
        self._waiting.pop(task, None)
        for group in self._launched:
            group.members.pop(task, None)
        if slot := self._slots.pop(task, None):
            for variables in slot.variables.values():
                self._stacks.release(list(variables))

    def step(self) -> list[tuple[Task, Logs | None]]:
        """Wait for one pass. None in place of logs tells an evaluation to run its pass itself."""
        while len(self._launched) < _GROUPS_AT_ONCE and (members := self._next_group()):
            self._launch(members)
        if self._has_newcomers:
            self._has_newcomers = False
            self._compile_ahead()
        if not self._launched:
            return []
        group = self._launched.popleft()
        if group.run is None or not group.members:
            return [(task, None) for task in group.members]
        started = time.perf_counter()
        try:
            logs = group.run.finish()
        except Exception as error:
            self._put_back(group, error)
            return []
        seconds = group.seconds + time.perf_counter() - started - group.run.compile_seconds
        _share(list(group.members), seconds, group.run.compile_seconds)
        group.widths.record(len(logs), group.width, group.run.steps)
        self.most_together = max(self.most_together, len(logs))
        in_order = sorted(group.members, key=lambda task: task.number)
        return [(task, logs[self._slots[task].lane]) for task in in_order]

    def _next_group(self) -> list[Task]:
        begun = [task for task in self._waiting if task in self._slots]
        # Validation first, which brings evaluations that have drifted apart back into step.
        begun.sort(key=lambda task: self._waiting[task].request.phase == "train")
        candidates = [*begun, *(task for task in self._waiting if task not in self._slots)]
        if not candidates:
            return []
        first = self._waiting[candidates[0]]
        members = self._that_fit([t for t in candidates if self._waiting[t].match == first.match])
        for other in self._launched:
            could_merge = len(other.members) + len(members) <= first.widths.most
            if other.widths is first.widths and could_merge:
                return []
            # With no more than one lane a device, a second group only delays the first results.
            if not begun and min(other.widths.most, first.widths.most) <= self._placement.count:
                return []
            if not begun and (other.width == 1 or len(members) == 1):
                return []
        return members

    def _that_fit(self, tasks: list[Task]) -> list[Task]:
        """The most that one call can take with the first: on its table, or each on its own."""
        first = self._waiting[tasks[0]]
        most = first.widths.most
        apart = first.widths.most_with_own_tables(first.request.programs[0])
        on_its_table = [t for t in tasks if self._waiting[t].request.table == first.request.table]
        if apart == 1 and len(on_its_table) < len(tasks):
            self.reason = "each has rows of its own, too many to hold side by side on the devices"
        return max(tasks[: min(most, apart)], on_its_table[:most], key=len)

    def _width(self, tasks: list[Task]) -> int:
        first = self._waiting[tasks[0]]
        widths, program = first.widths, first.request.programs[0]
        if all(self._waiting[task].request.table == first.request.table for task in tasks):
            return widths.width(len(tasks))
        width = widths.width(len(tasks), widths.most_with_own_tables(program))
        widths.give_own_tables(width)
        return width

    def _launch(self, tasks: list[Task]) -> None:
        width = self._width(tasks)
        members = {task: self._waiting.pop(task) for task in tasks}
        first = members[tasks[0]]
        group = _Launched(members, first.widths, width)
        lanes = self._lanes(tasks, group.width)
        if group.width == 1:
            self._waiting = {task: members.pop(task) for task in tasks[1:]} | self._waiting
        else:
            try:
                slots = map(self._slots.get, tasks)
                if not all(slot and slot.widths is first.widths for slot in slots):
                    self._announce(tasks, first, group.width)
                started = time.perf_counter()
                requests = {lanes[task]: waiting.request for task, waiting in members.items()}
                group.run = self._groups.start(requests, first.widths, group.width)
                group.seconds = time.perf_counter() - started
            except Exception as error:
                self._put_back(group, error)
                return
        for task, waiting in members.items():
            slot = self._slots.get(task) or self._slots.setdefault(task, _Slot(first.widths))
            slot.widths, slot.lane = first.widths, lanes.get(task, slot.lane)
            slot.variables[id(waiting.request.variables)] = waiting.request.variables
        self._launched.append(group)

    def _lanes(self, tasks: list[Task], width: int) -> dict[Task, int]:
        """Each keeps its lane where it can, since moving one means stacking all of them again."""
        if width == 1:
            return {}
        last = {self._slots[task].lane: task for task in tasks if task in self._slots}
        kept = {task: lane for lane, task in last.items() if lane < width}
        free = (lane for lane in range(width) if lane not in last)
        return {task: kept[task] if task in kept else next(free) for task in tasks}

    def _compile_ahead(self) -> None:
        groups: dict[tuple[Any, ...], list[Task]] = {}
        for task, waiting in self._waiting.items():
            if task not in self._slots:
                groups.setdefault(waiting.match, []).append(task)
        for tasks in groups.values():
            first = self._waiting[tasks[0]]
            try:
                self._announce(tasks, first, self._width(self._that_fit(tasks)))
            except Exception as error:
                self._give_up(first.widths, error)

    def _announce(self, tasks: list[Task], first: _Waiting, width: int) -> None:
        started = time.perf_counter()
        first.widths.announce(first.request.programs, width)
        _share(tasks, 0, time.perf_counter() - started)

    def _put_back(self, group: _Launched, error: Exception) -> None:
        """No variable has changed, so the passes can run again in narrower groups."""
        if is_out_of_memory(error):
            group.widths.ran_out_of_memory(group.width)
        elif not isinstance(error, TooWide):
            self._give_up(group.widths, error)
        self.reason = group.widths.reason
        self._waiting = group.members | self._waiting

    def _give_up(self, widths: Widths, error: Exception) -> None:
        # If the fault is an evaluation's own, it meets it again alone.
        cause = first_cause(error).splitlines()[0][:120] if str(error) else type(error).__name__
        self.reason = f"JAX cannot run their step in lanes ({cause})"
        widths.give_up(self.reason)


class Room:
    """Whether starting one more evaluation can help, and is safe."""

    def __init__(self, placement: Placement, asked: int | None) -> None:
        self._asked = asked
        self._device_bytes = device_budget(placement)
        self._process = psutil.Process()
        self._most_resident = 0
        self._deadline: float | None = None

    def training_went_on(self) -> None:
        self._deadline = None

    def admits(self, states: list[TaskState]) -> bool:
        """`states` are those of the paused evaluations."""
        if self._asked and len(states) >= self._asked:
            return False
        self._deadline = self._deadline or time.monotonic() + _STARTING_SECONDS
        if time.monotonic() > self._deadline:
            return False
        return bool(self._asked) or (_could_gain(states) and self._has_memory(states))

    def _has_memory(self, states: list[TaskState]) -> bool:
        resident = self._process.memory_info().rss
        if len(states) == 1:
            spare = min(_HOST_BYTES, psutil.virtual_memory().available // 4)
            self._most_resident = resident + spare
        requests = [state.request for state in states if isinstance(state, AwaitsPass)]
        calls = [request.calls[0] for request in requests if isinstance(request.calls, list)]
        # Tables and frozen weights are held once, and the first one's are there in any case.
        held = [jax.tree.leaves((call.data, call.frozen)) for call in calls]
        first = set(map(id, held[0])) if held else set()
        further = {id(array): array for each in held for array in each if id(array) not in first}
        on_device = sum(call.program.weight_bytes for call in calls) + bytes_of(further)
        return resident < self._most_resident and on_device < self._device_bytes


def _could_gain(states: list[TaskState]) -> bool:
    programs = Counter(s.widths for s in states if isinstance(s, AwaitsPass | AwaitsTurn))
    return (
        len(states) < _MOST_IN_FLIGHT
        and len(programs) <= _MOST_PROGRAMS
        and sum(isinstance(state, AwaitsTurn) for state in states) < _MOST_WAITING_FOR_TURN
        and all(n < _GROUPS_AT_ONCE * widths.most for widths, n in programs.items() if widths)
    )


def _share(tasks: list[Task], training: float, compiling: float) -> None:
    for task in tasks:
        task.clock.training += training / len(tasks)
        task.clock.compiling += compiling / len(tasks)
