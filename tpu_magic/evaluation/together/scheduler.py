"""Which of the waiting passes run next, and with which others.

Evaluations that have begun to train all keep going, so that none sits on unsaved work. The others
join where a lane is free, or else wait, oldest first, while their programs compile.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tpu_magic.common.errors import first_cause
from tpu_magic.evaluation.together.task import Task
from tpu_magic.fitting.device_memory import is_out_of_memory
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.group import GroupPass, Groups, TooWide
from tpu_magic.fitting.on_jax.requests import Request
from tpu_magic.fitting.on_jax.stacks import Stacks
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Key
from tpu_magic.fitting.on_jax.widths import Widths

# While the host goes through one group's callbacks, the devices work on the other.
GROUPS_AT_ONCE = 2


@dataclass(frozen=True)
class _Waiting:
    request: Request
    widths: Widths
    match: tuple[Any, ...]  # Equal for passes that can share their calls.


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
        self._groups = Groups(stacks)
        self._widths: dict[Key, Widths] = {}
        self._waiting: dict[Task, _Waiting] = {}  # In the order in which they paused.
        self._launched: deque[_Launched] = deque()
        self._has_newcomers = False

    def widths_for(self, task: Task, request: Request) -> Widths:
        """Validation takes the widths of training, so that the weights stay in their stacks."""
        if request.phase == "test" and task.widths:
            return task.widths
        program = request.programs[0]
        if program.key not in self._widths:
            self._widths[program.key] = Widths(program, self._placement, self._asked)
        return self._widths[program.key]

    def add(self, task: Task, request: Request) -> None:
        assert isinstance(request.calls, list)
        widths = self.widths_for(task, request)
        match = (request.programs[0].key, request.shared, id(widths))
        self._waiting[task] = _Waiting(request, widths, match)
        self._has_newcomers |= not task.has_trained

    def drop(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._waiting.pop(task, None)
            for group in self._launched:
                group.members.pop(task, None)

    def step(self) -> list[tuple[Task, Logs | None]]:
        """Wait for one pass. None in place of logs tells an evaluation to run its pass itself."""
        while len(self._launched) < GROUPS_AT_ONCE and (members := self._next_group()):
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
        return [(task, logs[task.lane]) for task in in_order]

    def _next_group(self) -> list[Task]:
        begun = [task for task in self._waiting if task.has_trained]
        # Validation first, which brings evaluations that have drifted apart back into step.
        begun.sort(key=lambda task: self._waiting[task].request.phase == "train")
        candidates = [*begun, *(task for task in self._waiting if not task.has_trained)]
        if not candidates:
            return []
        first = self._waiting[candidates[0]]
        members = [task for task in candidates if self._waiting[task].match == first.match]
        members = members[: first.widths.most]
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

    def _launch(self, tasks: list[Task]) -> None:
        members = {task: self._waiting.pop(task) for task in tasks}
        first = members[tasks[0]]
        group = _Launched(members, first.widths, first.widths.width(len(tasks)))
        if group.width == 1:
            self._waiting = {task: members.pop(task) for task in tasks[1:]} | self._waiting
        else:
            _assign_lanes(tasks, group.width)
            try:
                if not all(task.widths is first.widths for task in tasks):
                    self._announce(tasks, first, group.width)
                started = time.perf_counter()
                requests = {task.lane: waiting.request for task, waiting in members.items()}
                group.run = self._groups.start(requests, first.widths, group.width)
                group.seconds = time.perf_counter() - started
            except Exception as error:
                self._put_back(group, error)
                return
        for task, waiting in members.items():
            task.has_trained, task.widths = True, first.widths
            task.variables[id(waiting.request.variables)] = waiting.request.variables
        self._launched.append(group)

    def _compile_ahead(self) -> None:
        groups: dict[tuple[Any, ...], list[Task]] = {}
        for task, waiting in self._waiting.items():
            if not task.has_trained:
                groups.setdefault(waiting.match, []).append(task)
        for tasks in groups.values():
            first = self._waiting[tasks[0]]
            try:
                width = first.widths.width(min(len(tasks), first.widths.most))
                self._announce(tasks, first, width)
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


def _assign_lanes(tasks: list[Task], width: int) -> None:
    """Each keeps its lane where it can, since moving one means stacking all of them again."""
    kept = {task.lane: task for task in tasks if task.has_trained and task.lane < width}
    free = (lane for lane in range(width) if lane not in kept)
    for task in tasks:
        if kept.get(task.lane) is not task:
            task.lane = next(free)


def _share(tasks: list[Task], training: float, compiling: float) -> None:
    for task in tasks:
        task.clock.training += training / len(tasks)
        task.clock.compiling += compiling / len(tasks)
