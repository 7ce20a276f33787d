"""How many evaluations are under way, and which devices each program's evaluations get."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from functools import cache

import jax
import psutil

from tpu_magic.evaluation.progress.saving import SECONDS_BETWEEN_SAVES
from tpu_magic.evaluation.together.tasks import Task
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.programs import Program, bytes_of
from tpu_magic.fitting.on_jax.requests import Work
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Key
from tpu_magic.fitting.on_jax.widths import Widths, device_budget

# While the host goes through one group's callbacks, the devices work on the other.
GROUPS_AT_ONCE = 2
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
# The elements of a pass of some milliseconds. On one device, it is then worth running in a lane of
# its own, in the background, while the host goes on with another evaluation.
_WORTH_A_THREAD = 30_000_000


class Room:
    """Whether starting one more evaluation can help, and is safe."""

    def __init__(self, placement: Placement, asked: int | None) -> None:
        self._asked, self._devices = asked, placement.count
        self._device_bytes = device_budget(placement)
        self._process = psutil.Process()
        self._most_resident = 0
        self._deadline: float | None = None

    def training_went_on(self) -> None:
        self._deadline = None

    def admits(self, tasks: list[Task], passes: Mapping[Work, Widths]) -> bool:
        """Beside `tasks`, of which some wait for `passes`."""
        if len(tasks) >= (self._asked or _MOST_IN_FLIGHT):
            return False
        if self._deadline is None or len(tasks) == 1:
            self._deadline = time.monotonic() + _STARTING_SECONDS
        if time.monotonic() > self._deadline:
            return False
        if self._asked:
            return True
        return _risks_little(tasks) and self._could_gain(passes) and self._has_memory(tasks, passes)

    def _could_gain(self, passes: Mapping[Work, Widths]) -> bool:
        threads = compiler().threads
        programs = Counter(passes.values())
        spare = {widths: n - GROUPS_AT_ONCE * widths.most for widths, n in programs.items()}
        full = [widths for widths in spare if spare[widths] >= 0]
        return (
            len(programs) <= min(max(threads, _FEWEST_PROGRAMS), _MOST_PROGRAMS)
            # Without lanes a program soon has enough, and the next one may be a few trials on.
            and all(widths.most <= self._devices for widths in full)
            and sum(spare[widths] for widths in full) < threads
        )

    def _has_memory(self, tasks: list[Task], passes: Mapping[Work, Widths]) -> bool:
        resident = self._process.memory_info().rss
        if len(tasks) == 1:
            spare = min(_HOST_BYTES, psutil.virtual_memory().available // 4)
            self._most_resident = resident + spare
        # Tables and frozen weights are held once, and the first one's are there in any case.
        first, *others = (jax.tree.leaves((w.calls[0].data, w.calls[0].frozen)) for w in passes)
        held = set(map(id, first))
        further = {id(array): array for each in others for array in each if id(array) not in held}
        on_device = sum(work.program.weight_bytes for work in passes) + bytes_of(further)
        if all(widths.most == 1 for widths in passes.values()):
            on_device *= _COST_OF_WAITING_ALONE
        return resident < self._most_resident and on_device < self._device_bytes


def _risks_little(tasks: list[Task]) -> bool:
    """A long evaluation has saved its progress. One that failed waits for all others to end."""
    durations = (task.outcome.result.duration for task in tasks if task.outcome)
    return (
        sum(min(duration, SECONDS_BETWEEN_SAVES) for duration in durations) < _UNSTORED_SECONDS
        and sum(task.is_live and not task.awaits_pass for task in tasks) < _MOST_WAITING_FOR_TURN
        and all(task.has_attempt for task in tasks)
    )


class Assigner:
    """Gives each program its share of the devices, where the least work is waiting.

    Of eight devices, one program gets all, two get four each, and eight get one each. A program is
    compiled for its devices, so later evaluations prefer those that it has had.
    """

    def __init__(self, devices: Placement, asked: int | None) -> None:
        self._devices, self._asked = devices, asked
        self._parts = cache(devices.parts)
        self.known: dict[Key, dict[Placement, Widths]] = {}

    def on_all(self, program: Program) -> Widths:
        if program.key not in self.known:
            self.known[program.key] = {self._devices: Widths(program, self._devices, self._asked)}
        return self.known[program.key][self._devices]

    def assign(
        self,
        whole: Widths,
        steps: int,
        members: int,
        in_flight: int,
        assigned: Mapping[Widths, int],
    ) -> Widths:
        """For `members` of the evaluations in flight, whose passes have that many `steps`.

        `assigned` counts the evaluations that have their devices.
        """
        program, count = whole.program, self._devices.count
        whole.is_only_program = len(self.known) == 1
        if count == 1:
            is_long = program.computation.elements * steps >= _WORTH_A_THREAD
            gains = is_long and not (whole.is_heavy or program.donates) and in_flight > 1
            needs_all = not gains or whole.best(members) > 1
        else:
            is_only = members + assigned.get(whole, 0) == in_flight
            needs_all = is_only or whole.most == 1 or (whole.is_heavy and 2 * in_flight <= count)
        if needs_all:
            return whole
        share = max(1, min(members, count * members // in_flight))
        size = max(size for size in range(1, share + 1) if count % size == 0)
        known = self.known[program.key]
        busy: Counter[object] = Counter()  # The calls that each device has to go through.
        for widths, number in assigned.items():
            busy.update(dict.fromkeys(widths.placement.devices, _calls(widths, number)))

        def wait_on(part: Placement) -> tuple[int, bool]:
            queued = max(busy[device] for device in part.devices)
            widths = known.get(part) or Widths(program, self._devices, self._asked, part)
            number = assigned.get(widths, 0)
            calls = queued + _calls(widths, number + members) - _calls(widths, number)
            return calls, part not in known

        had = [part for part in known if part is not self._devices or assigned.get(whole)]
        part = min([*had, *self._parts(size)], key=wait_on)
        if part not in known:
            known[part] = Widths(program, self._devices, self._asked, part)
        return known[part]


def _calls(widths: Widths, members: int) -> int:
    return math.ceil(members / widths.best(members)) if members else 0
