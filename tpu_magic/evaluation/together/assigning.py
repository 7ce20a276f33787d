"""Which devices a program's evaluations get, so that different programs train at once."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache

from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Key
from tpu_magic.fitting.on_jax.widths import Widths

# The elements of a pass of some milliseconds. On one device, it is then worth running in a lane of
# its own, in the background, while the host goes on with another evaluation.
_WORTH_A_THREAD = 30_000_000


class Assigner:
    """Gives each program its share of the devices, where the least work is waiting.

    Of eight devices, one program gets all, two get four each, and eight get one each. A program is
    compiled for its devices, so later evaluations prefer those that it has had.
    """

    def __init__(self, devices: Placement, asked: int | None) -> None:
        self._devices, self._asked = devices, asked
        self._parts = cache(devices.parts)
        self._known: dict[Key, dict[Placement, Widths]] = {}

    def on_all(self, program: Program) -> Widths:
        if program.key not in self._known:
            self._known[program.key] = {self._devices: Widths(program, self._devices, self._asked)}
        return self._known[program.key][self._devices]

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
        whole.is_only_program = len(self._known) == 1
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
        known = self._known[program.key]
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
