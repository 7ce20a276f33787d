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
from typing import Any, NamedTuple

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.errors import first_cause
from tpu_magic.evaluation.together.allocation import GROUPS_AT_ONCE, Assigner
from tpu_magic.evaluation.together.tasks import Task
from tpu_magic.fitting.device_memory import is_out_of_memory
from tpu_magic.fitting.engine import StepLogs
from tpu_magic.fitting.on_jax import on_cpu
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.group import GroupPass, Stacks
from tpu_magic.fitting.on_jax.requests import Work
from tpu_magic.fitting.on_jax.state import Placement, Variables
from tpu_magic.fitting.on_jax.widths import Widths

# With this many programs and few evaluations of each, waiting for more of each would gain nothing.
_MANY_PROGRAMS = 6


class Position(NamedTuple):
    """How far an evaluation is in a stream that others may read too."""

    stream: int  # The id of the one that it trains on.
    chunk: int  # In the order in which all chunks were read.


@dataclass
class _Slot:
    """An evaluation's place on the devices, for the program that it last trained with."""

    on_all: Widths  # Stands for that program.
    widths: Widths | None = None  # None until it has been given devices.
    lane: int | None = None  # None until it has run in one.
    variables: dict[int, Variables] = field(default_factory=dict)  # They may be in a stack.


@dataclass(eq=False, slots=True)
class Pass:
    """The work that a paused task waits for."""

    task: Task
    slot: _Slot
    work: Work
    position: Position | None
    logs: StepLogs | None = None  # Set if the work runs in a lane.


@dataclass(eq=False)
class _Group:
    members: list[Pass]
    widths: Widths
    width: int
    compiling: list[Future[Any]]

    @property
    def has_lanes(self) -> bool:
        return self.width > self.widths.placement.count


class Scheduler:
    def __init__(self, placement: Placement, asked: int | None) -> None:
        self.most_together = 1
        self._placement, self._assigner = placement, Assigner(placement, asked)
        self._stacks = Stacks(placement)
        self._slots: dict[Task, _Slot] = {}
        self._waiting: dict[Task, Pass] = {}
        self._launched: dict[_Group, tuple[GroupPass, Future[None]]] = {}  # Oldest first.
        self._has_met_large_rows = False
        # A CPU runs the calls of different threads side by side.
        is_one_cpu = placement.count == 1 and on_cpu.is_cpu(placement.device)
        self._singles_at_once = compiler().threads if is_one_cpu else 1
        threads = max(GROUPS_AT_ONCE * placement.count, self._singles_at_once)
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="tpu_magic-pass")

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._stacks.in_use():
            try:
                yield
            finally:
                for run, _ in self._launched.values():
                    run.is_wanted = False
                self._threads.shutdown(wait=False)

    @property
    def passes(self) -> dict[Work, Widths]:
        """Those that wait or run, each with the widths of its program on all devices."""
        passes = (*self._waiting.values(), *_members(self._launched))
        return {one.work: one.slot.on_all for one in passes}

    def why_alone(self, count: int) -> str:
        """Why that many evaluations have had no lane."""
        if self._has_met_large_rows:
            return "each has rows of its own, too many to hold side by side on the devices"
        for known in self._assigner.known.values():
            for widths in known.values():
                if widths.most == 1:
                    return widths.reason
        if 2 * len(self._assigner.known) > count:
            return (
                "their architectures, optimizers or batch sizes differ. Trials go together if "
                "only rates, regularisation factors and epochs do"
            )
        return "too few were ready at once to repay compiling a call for several"

    def widths_for(self, task: Task, work: Work) -> Widths:
        """Validation takes the widths of training, so that the weights stay in their stacks."""
        if (work.request.phase == "test" or not work.is_first) and task in self._slots:
            return self._slots[task].on_all
        return self._assigner.on_all(work.program)

    def add(self, task: Task, work: Work, position: Position | None) -> Pass:
        on_all = self.widths_for(task, work)
        slot = self._slots.get(task) or self._slots.setdefault(task, _Slot(on_all))
        if slot.on_all is not on_all:
            slot.on_all, slot.widths, slot.lane = on_all, None, None
        self._waiting[task] = Pass(task, slot, work, position)
        return self._waiting[task]

    def look_ahead(self) -> None:
        """While evaluations are still starting, begin to compile if they hardly share programs."""
        programs = len({slot.on_all for slot in self._slots.values()})
        if programs >= max(_MANY_PROGRAMS, self._placement.count, len(self._slots) / 2):
            self._compile_ahead()

    def release(self, task: Task) -> None:
        """Forget a task that has ended, or will not go on."""
        self._waiting.pop(task, None)
        for group in self._launched:
            group.members = [one for one in group.members if one.task is not task]
        if slot := self._slots.pop(task, None):
            for variables in slot.variables.values():
                self._stacks.release(variables)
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
        for passes in self._matches():
            while passes and (group := self._group(passes, taken)):
                if group.compiling:
                    unready.append(group)
                    break
                if not self._may_start(group):
                    taken |= group.widths.placement.devices
                    break
                if group.widths.is_alone(group.width):
                    return [self._waiting.pop(passes[0].task).task]
                self._launch(group)
                passes = [one for one in passes if one not in group.members]
        compiling = [future for group in unready for future in group.compiling]
        if self._launched:
            return self._finish_one(compiling)
        with doing(Activity.COMPILING), _timed(_members(unready), Activity.COMPILING):
            wait(compiling, return_when=FIRST_COMPLETED)
        return []

    def _compile_ahead(self) -> None:
        """Give newcomers their devices, and have their programs compiled, oldest first."""
        newcomers: dict[Widths, list[Pass]] = {}
        for one in self._waiting.values():
            if one.slot.widths is None:
                newcomers.setdefault(one.slot.on_all, []).append(one)
        for on_all, passes in newcomers.items():
            assigned = Counter(slot.widths for slot in self._slots.values() if slot.widths)
            steps = passes[0].work.steps
            widths = self._assigner.assign(on_all, steps, len(passes), len(self._slots), assigned)
            for one in passes:
                one.slot.widths = widths
        for passes in self._matches(holds_back=False) if newcomers else ():
            if passes[0] in newcomers.get(passes[0].slot.on_all, ()):
                self._group(passes, set())

    def _matches(self, *, holds_back: bool = True) -> Iterable[list[Pass]]:
        """The waiting passes that could share their calls, the most urgent first."""

        def urgency(one: Pass) -> tuple[bool, bool, int]:
            # Validation first, which brings evaluations that have drifted apart back into step.
            is_begun, is_test = one.slot.lane is not None, one.work.request.phase == "test"
            return not is_begun, not (is_begun and is_test), one.task.number

        # Those on one stream go on in step, so that no chunk is held for long.
        oldest: dict[int, int] = {}
        for one in self._waiting.values():
            if holds_back and (at := one.position):
                oldest[at.stream] = min(at.chunk, oldest.get(at.stream, at.chunk))
        matches: dict[Hashable, list[Pass]] = {}
        for one in sorted(self._waiting.values(), key=urgency):
            work, at = one.work, one.position
            if at is None or at.chunk == oldest.get(at.stream, at.chunk):
                match = work.program.key, work.is_first, work.shared, one.slot.widths
                matches.setdefault(match, []).append(one)
        return matches.values()

    def _group(self, passes: list[Pass], taken: set[Any]) -> _Group | None:
        """The most that one call can take with the first: on its table, or each on its own."""
        widths, first = passes[0].slot.widths, passes[0].work
        assert widths is not None
        if not taken.isdisjoint(widths.placement.devices):
            return None
        apart = widths.most_with_own_tables(first.program)
        on_its_table = [one for one in passes if one.work.table == first.table]
        self._has_met_large_rows |= apart == 1 < widths.most and len(on_its_table) < len(passes)
        if len(on_its_table) >= min(len(passes), apart, widths.most):
            chosen, width = on_its_table, widths.choose(min(len(on_its_table), widths.most))
        else:
            chosen, width = passes, widths.choose(min(len(passes), apart, widths.most), apart)
            widths.give_own_tables(width)
        members = chosen[: min(width, widths.most)]
        calls = [call for one in members for call in one.work.calls]
        programs = [first.program, *first.request.programs, *(call.program for call in calls)]
        try:
            with _timed(members, Activity.COMPILING):
                futures = [widths.request(p, width) for p in {p.key: p for p in programs}.values()]
        except Exception as error:
            if not widths.is_alone(width):
                _give_up(widths, error)
                return self._group(passes, taken)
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
        is_begun = group.members[0].slot.lane is not None
        return len(others) < max(self._singles_at_once, GROUPS_AT_ONCE if is_begun else 1)

    def _launch(self, group: _Group) -> None:
        # Each keeps its lane where it can, since moving one means stacking all of them again.
        last = {one.slot.lane: one for one in group.members}
        free = (lane for lane in range(group.width) if lane not in last)
        works = {}
        for one in group.members:
            slot, lane = one.slot, one.slot.lane
            if lane is None or lane >= group.width or last[lane] is not one:
                lane = next(free)
            slot.lane, works[lane] = lane, one.work
            slot.variables[id(one.work.variables)] = one.work.variables
            del self._waiting[one.task]
        with self._putting_back(group), _timed(group.members, Activity.TRAINING):
            run = GroupPass(self._stacks, works, group.widths, group.width)
            self._launched[group] = run, self._threads.submit(run.run)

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
                for one in group.members:
                    one.logs, one.task.has_had_a_lane = logs[one.slot.lane or 0], True
                return sorted((one.task for one in group.members), key=lambda task: task.number)
        return []

    @contextmanager
    def _putting_back(self, group: _Group) -> Iterator[None]:
        """After an error no variable has changed, so the passes can run in narrower groups."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                group.widths.ran_out_of_memory(group.width)
            else:
                _give_up(group.widths, error)
            self._waiting |= {one.task: one for one in group.members}


def _give_up(widths: Widths, error: Exception) -> None:
    # If the fault is an evaluation's own, it meets it again alone.
    cause = first_cause(error).splitlines()[0][:120] if str(error) else type(error).__name__
    widths.give_up(f"JAX cannot run their step in lanes ({cause})")


def _members(groups: Iterable[_Group]) -> list[Pass]:
    return [one for group in groups for one in group.members]


@contextmanager
def _timed(passes: list[Pass], activity: Activity) -> Iterator[None]:
    """Share the block's time out among their tasks."""
    started = time.perf_counter()
    yield
    seconds = time.perf_counter() - started
    for one in passes:
        one.task.shares[activity] += seconds / len(passes)
