"""Which of the waiting passes run next, on which devices, and with which others.

Evaluations that have begun to train in lanes all keep going, so that none sits on unsaved work.
The others join where a lane is free. Or else they wait, and the oldest whose programs are ready
goes next.
"""

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.errors import first_cause
from tpu_magic.evaluation.together.assigning import Assigner
from tpu_magic.evaluation.together.task import AwaitsPass, Task
from tpu_magic.fitting.device_memory import is_out_of_memory
from tpu_magic.fitting.on_jax import on_cpu
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.group import GroupPass, Groups
from tpu_magic.fitting.on_jax.requests import Work
from tpu_magic.fitting.on_jax.stacks import Stacks
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.widths import TooWide, Widths

# While the host goes through one group's callbacks, the devices work on the other.
GROUPS_AT_ONCE = 2
# With this many programs and few evaluations of each, waiting for more of each would gain nothing.
_MANY_PROGRAMS = 6


@dataclass
class _Slot:
    """An evaluation's place on the devices, for the program that it last trained with."""

    on_all: Widths  # Stands for that program.
    widths: Widths | None = None  # None until it has been given devices.
    lane: int | None = None  # None until it has run in one.
    variables: dict[int, Variables] = field(default_factory=dict)  # They may be in a stack.


@dataclass(eq=False)
class _Group:
    members: dict[Task, AwaitsPass]
    widths: Widths
    width: int
    compiling: list[Future[Any]]

    @property
    def has_lanes(self) -> bool:
        return self.width > self.widths.placement.count


class Scheduler:
    def __init__(self, placement: Placement, stacks: Stacks, asked: int | None) -> None:
        self.most_together = 1
        self.reason = ""  # Why the last group that failed could not run.
        self._placement, self._assigner = placement, Assigner(placement, asked)
        self._stacks, self._groups = stacks, Groups(stacks, placement)
        self._slots: dict[Task, _Slot] = {}
        self._waiting: dict[Task, AwaitsPass] = {}
        self._launched: dict[_Group, tuple[GroupPass, Future[None]]] = {}  # Oldest first.
        # A CPU runs the calls of different threads side by side.
        is_one_cpu = placement.count == 1 and on_cpu.is_cpu(placement.device)
        self._singles_at_once = compiler().threads if is_one_cpu else 1
        threads = max(GROUPS_AT_ONCE * placement.count, self._singles_at_once)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="tpu_magic-pass")

    def close(self) -> None:
        for run, _ in self._launched.values():
            run.is_wanted = False
        self._threads.shutdown(wait=False)

    def widths_for(self, task: Task, work: Work) -> Widths:
        """Validation takes the widths of training, so that the weights stay in their stacks."""
        if (work.request.phase == "test" or not work.is_first) and task in self._slots:
            return self._slots[task].on_all
        return self._assigner.on_all(work.program)

    def add(self, task: Task, state: AwaitsPass) -> None:
        self._waiting[task] = state
        slot = self._slots.get(task) or self._slots.setdefault(task, _Slot(state.widths))
        if slot.on_all is not state.widths:
            slot.on_all, slot.widths, slot.lane = state.widths, None, None

    def look_ahead(self) -> None:
        """While evaluations are still starting, begin to compile if they hardly share programs."""
        programs = len({slot.on_all for slot in self._slots.values()})
        if programs >= max(_MANY_PROGRAMS, self._placement.count, len(self._slots) / 2):
            self._compile_ahead()

    def release(self, task: Task) -> None:
        """Forget a task that has ended, or will not go on."""
        self._waiting.pop(task, None)
        for group in self._launched:
            group.members.pop(task, None)
        if slot := self._slots.pop(task, None):
            for variables in slot.variables.values():
                self._stacks.release(list(variables))
            if slot.widths and all(
                other.widths is not slot.widths for other in self._slots.values()
            ):
                slot.widths.forget_programs()

    def step(self) -> list[Task]:
        """Wait for some progress, and give the tasks that can go on.

        Their passes have run in lanes and have logs, or the one task is to run its pass itself.
        """
        self._compile_ahead()
        taken: set[Any] = set()  # Devices that are kept for a group that comes before.
        unready: list[_Group] = []
        for tasks in self._matches():
            while tasks and (group := self._group(tasks, taken)):
                if group.compiling:
                    unready.append(group)
                    break
                if not self._may_start(group):
                    taken |= group.widths.placement.devices
                    break
                if group.widths.is_alone(group.width):
                    del self._waiting[tasks[0]]
                    return list(group.members)
                self._launch(group)
                tasks = [task for task in tasks if task not in group.members]
        compiling = [future for group in unready for future in group.compiling]
        if self._launched:
            return self._finish_one(compiling)
        with doing(Activity.COMPILING), _timed(_members(unready), Activity.COMPILING):
            wait(compiling, return_when=FIRST_COMPLETED)
        return []

    def _compile_ahead(self) -> None:
        """Give newcomers their devices, and have their programs compiled, oldest first."""
        newcomers: dict[Widths, list[Task]] = {}
        for task, state in self._waiting.items():
            if self._slots[task].widths is None:
                newcomers.setdefault(state.widths, []).append(task)
        for on_all, tasks in newcomers.items():
            assigned = Counter(slot.widths for slot in self._slots.values() if slot.widths)
            steps = self._waiting[tasks[0]].work.steps
            widths = self._assigner.assign(on_all, steps, len(tasks), len(self._slots), assigned)
            for task in tasks:
                self._slots[task].widths = widths
        for tasks in self._matches(holds_back=False) if newcomers else ():
            if any(tasks[0] in new for new in newcomers.values()):
                self._group(tasks, set())

    def _matches(self, *, holds_back: bool = True) -> Iterable[list[Task]]:
        """The waiting tasks that could share their calls, the most urgent first."""

        def urgency(task: Task) -> tuple[bool, bool, int]:
            # Validation first, which brings evaluations that have drifted apart back into step.
            is_begun = self._slots[task].lane is not None
            is_test = self._waiting[task].work.request.phase == "test"
            return not is_begun, not (is_begun and is_test), task.number

        # Those on one stream go on in step, so that no chunk is held for long.
        oldest: dict[int, int] = {}
        for state in self._waiting.values():
            if holds_back and (at := state.position):
                oldest[at.stream] = min(at.chunk, oldest.get(at.stream, at.chunk))
        matches: dict[Hashable, list[Task]] = {}
        for task in sorted(self._waiting, key=urgency):
            work, at = self._waiting[task].work, self._waiting[task].position
            if at is None or at.chunk == oldest.get(at.stream, at.chunk):
                match = work.program.key, work.is_first, work.request.shared
                matches.setdefault((*match, self._slots[task].widths), []).append(task)
        return matches.values()

    def _group(self, tasks: list[Task], taken: set[Any]) -> _Group | None:
        """The most that one call can take with the first: on its table, or each on its own."""
        widths, first = self._slots[tasks[0]].widths, self._waiting[tasks[0]].work
        assert widths is not None
        if not taken.isdisjoint(widths.placement.devices):
            return None
        apart = widths.most_with_own_tables(first.program)
        on_its_table = [task for task in tasks if self._waiting[task].work.table == first.table]
        if apart == 1 < widths.most and len(on_its_table) < len(tasks):
            self.reason = "each has rows of its own, too many to hold side by side on the devices"
        if len(on_its_table) >= min(len(tasks), apart, widths.most):
            chosen, width = on_its_table, widths.choose(min(len(on_its_table), widths.most))
        else:
            chosen, width = tasks, widths.choose(min(len(tasks), apart, widths.most), apart)
            widths.give_own_tables(width)
        members = {task: self._waiting[task] for task in chosen[: min(width, widths.most)]}
        calls = [call for state in members.values() for call in state.work.calls]
        programs = [first.program, *first.request.programs, *(call.program for call in calls)]
        try:
            with _timed(members, Activity.COMPILING):
                futures = [widths.request(p, width) for p in {p.key: p for p in programs}.values()]
        except Exception as error:
            if not widths.is_alone(width):
                self._give_up(widths, error)
                return self._group(tasks, taken)
            futures = []  # The evaluation meets the error again.
        return _Group(members, widths, width, [future for future in futures if not future.done()])

    def _may_start(self, group: _Group) -> bool:
        widths = group.widths
        devices = widths.placement.devices
        others = [o for o in self._launched if not devices.isdisjoint(o.widths.placement.devices)]
        if not others:
            return True
        if widths.is_alone(group.width):  # One device runs it between the others' calls.
            return self._placement.count == 1 and all(other.widths.is_part for other in others)
        if group.has_lanes and any(
            other.widths is widths and len(other.members) + len(group.members) <= other.width
            for other in others
        ):
            return False  # They will merge.
        # With no more than one lane a device, a second group only delays the first results.
        if group.has_lanes and all(other.has_lanes for other in others):
            return len(others) < GROUPS_AT_ONCE
        is_begun = self._slots[next(iter(group.members))].lane is not None
        return len(others) < max(self._singles_at_once, GROUPS_AT_ONCE if is_begun else 1)

    def _launch(self, group: _Group) -> None:
        lanes = self._lanes(list(group.members), group.width)
        for task, state in group.members.items():
            del self._waiting[task]
            slot = self._slots[task]
            slot.lane, slot.variables[id(state.work.variables)] = lanes[task], state.work.variables
        works = {lanes[task]: state.work for task, state in group.members.items()}
        with self._putting_back(group), _timed(group.members, Activity.TRAINING):
            run = GroupPass(self._groups, works, group.widths, group.width)
            self._launched[group] = run, self._threads.submit(run.run)

    def _lanes(self, tasks: list[Task], width: int) -> dict[Task, int]:
        """Each keeps its lane where it can, since moving one means stacking all of them again."""
        last = {lane: task for task in tasks if (lane := self._slots[task].lane) is not None}
        kept = {task: lane for lane, task in last.items() if lane < width}
        free = (lane for lane in range(width) if lane not in last)
        return {task: kept[task] if task in kept else next(free) for task in tasks}

    def _finish_one(self, compiling: list[Future[Any]]) -> list[Task]:
        """On all devices, groups end in their order. On parts, none waits for another."""
        on_parts = [group for group in self._launched if group.widths.is_part]
        awaited = list(self._launched) if on_parts else [next(iter(self._launched))]
        futures = [self._launched[group][1] for group in awaited]
        with _timed(_members(awaited), Activity.TRAINING):
            wait(futures + (compiling if on_parts else []), return_when=FIRST_COMPLETED)
        for group in awaited:
            run, future = self._launched[group]
            if not future.done():
                continue
            del self._launched[group]
            with self._putting_back(group), _timed(group.members, Activity.TRAINING):
                future.result()
                logs = run.finish()
                group.widths.record(len(logs), group.width, run.steps)
                self.most_together = max(self.most_together, len(logs), len(_members(on_parts)))
                for task, state in group.members.items():
                    state.logs = logs[self._slots[task].lane or 0]
                return sorted(group.members, key=lambda task: task.number)
        return []

    @contextmanager
    def _putting_back(self, group: _Group) -> Iterator[None]:
        """After an error no variable has changed, so the passes can run in narrower groups."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                group.widths.ran_out_of_memory(group.width)
            elif not isinstance(error, TooWide):
                self._give_up(group.widths, error)
            self.reason = group.widths.reason
            self._waiting |= group.members

    def _give_up(self, widths: Widths, error: Exception) -> None:
        # If the fault is an evaluation's own, it meets it again alone.
        cause = first_cause(error).splitlines()[0][:120] if str(error) else type(error).__name__
        self.reason = f"JAX cannot run their step in lanes ({cause})"
        widths.give_up(self.reason)


def _members(groups: Iterable[_Group]) -> list[Task]:
    return [task for group in groups for task in group.members]


@contextmanager
def _timed(tasks: Iterable[Task], activity: Activity) -> Iterator[None]:
    """Share the block's time out among the tasks."""
    sharing, started = list(tasks), time.perf_counter()
    yield
    seconds = time.perf_counter() - started
    for task in sharing:
        task.clock.shares[activity] += seconds / len(sharing)
