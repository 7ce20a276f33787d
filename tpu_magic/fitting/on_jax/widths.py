"""Whether a program's evaluations train together, and how many in one call."""

import math
from concurrent.futures import Future

import jax

from tpu_magic.fitting.on_jax import on_cpu
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.programs import Lanes, Program
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Key

LANES_ON_A_DEVICE = (1, 2, 4, 8, 16, 32)  # Each is a program to compile.
_LARGE_MODEL_BYTES = 64 << 20
_LARGE_BATCH_ROWS = 128  # On each device. It fills the matrix unit of a TPU.
# A step of this size (see `Computation.size`) keeps a device busy without any neighbours.
_FULL_STEP = 300_000_000
# Idle lanes are put up with until they have wasted about the time of compiling a narrower call.
_WORK_OF_COMPILING = 500_000_000_000
# Lanes make a program some 40% slower to compile. Starting this many steps takes as long.
_STEPS_FOR_LANES = 10_000
_STEPS_FOR_A_PROGRAM = 35_000
# On a CPU, fewer lanes are slower than one evaluation after the other. A short fit does not notice.
_FEWEST_ON_A_CPU, _SHORT_FIT_STEPS = 4, 500
# Two groups are at work, each with tables for training and for validation.
_STACKS_OF_TABLES = 4
_BYTES_AN_ELEMENT = 4  # Of a step's size, as if it kept all that it computes.


def obstacle(program: Program) -> str | None:
    """Why it cannot run in a lane, whatever the width."""
    computation = program.computation
    if computation.jaxpr.effects or computation.uses("pure_callback"):
        return "their step calls back into Python"
    if computation.generators - {"key<fry>"}:  # Under `vmap`, the others use only the first key.
        return "their random numbers need JAX's default generator to stay their own"
    return None


def device_budget(placement: Placement) -> int:
    """The bytes of each device that one group, or the models that wait, may take."""
    return placement.memory_limit // 8 or on_cpu.GROUP_BYTES


class Widths:
    """The choice for one training program in one scan, on all `devices` or on a `part` of them.

    A width is the number of lanes on those devices together. On all devices, a width of 1 means
    alone, with each batch split among them. The choice reads no clock and no earlier scan, because
    the width may change the last bit.
    """

    def __init__(
        self, program: Program, devices: Placement, asked: int | None, part: Placement | None = None
    ) -> None:
        self.program = program
        self._devices, self.placement = devices, part or devices
        self._size, self._steps = max(program.computation.size, 1), program.steps
        self._asked = asked
        self._is_cpu = on_cpu.is_cpu(devices.device)
        self._full_step = on_cpu.FULL_STEP if self._is_cpu else _FULL_STEP
        self._patience = on_cpu.WORK_OF_COMPILING if self._is_cpu else _WORK_OF_COMPILING
        self._used: set[int] = set()
        self._wasted = 0
        self._table_bytes = device_budget(devices) // _STACKS_OF_TABLES
        self._with_own_tables: set[int] = set()  # Widths.
        # Held here, because a scan may need more programs than the compiler keeps.
        self._requested: dict[tuple[Key, Lanes | None], Future[jax.stages.Compiled]] = {}
        self.is_heavy = self._size > self._full_step and not asked
        self.is_only_program = False  # Then its lanes are compiled once for the whole scan.
        self.reason = "they do not fit in a device's memory together"  # Why `most` is 1.
        fitting = max(device_budget(devices) // (_BYTES_AN_ELEMENT * self._size), 1)
        self.most = min(asked or self._most_that_gain(program), fitting * self.placement.count)

    @property
    def is_part(self) -> bool:
        return self.placement is not self._devices

    def is_alone(self, width: int) -> bool:
        return width == 1 and not self.is_part

    def best(self, members: int, limit: float = math.inf) -> int:
        """The width for that many evaluations, which may then need several calls."""
        least = self._least(members)
        used = [width for width in self._used if width <= limit]
        if enough := [width for width in used if width >= members]:
            return least if self._wasted > self._patience else min(enough)
        known = max([*used, min(least, self.placement.count)])
        return least if self._repays_compiling(members, known, least) else known

    def choose(self, members: int, limit: float = math.inf) -> int:
        """The best width, which later choices then count as compiled."""
        width = self.best(members, limit)
        if width not in self._used:
            self._used.add(width)
            self._wasted = 0
        return width

    def most_with_own_tables(self, program: Program) -> int:
        """The widest call for which a table in each lane fits on the devices."""
        return self._widest(self._table_bytes / program.layout.nbytes)

    def give_own_tables(self, width: int) -> None:
        """From now on, even to lanes with equal tables: that saves compiling a second program."""
        self._with_own_tables.add(width)

    def has_own_tables(self, program: Program, width: int) -> bool:
        is_wanted = width > 1 and width in self._with_own_tables
        return is_wanted and width <= self.most_with_own_tables(program)

    def record(self, members: int, width: int, steps: int) -> None:
        idle = (width - max(members, self._least(members))) // self.placement.count
        self._wasted += max(idle, 0) * steps * self._size

    def request(self, program: Program, width: int) -> Future[jax.stages.Compiled]:
        own_tables = self.has_own_tables(program, width)
        lanes = None if self.is_alone(width) else Lanes(width // self.placement.count, own_tables)
        if (program.key, lanes) not in self._requested:
            self._requested[program.key, lanes] = compiler().request(program, self.placement, lanes)
        return self._requested[program.key, lanes]

    def ran_out_of_memory(self, width: int) -> None:
        self._limit(width / self.placement.count / 2, "they ran out of memory together")

    def give_up(self, reason: str) -> None:
        self._limit(0, reason)

    def forget_programs(self) -> None:
        """With no evaluation left, the compiler's cache decides how long they stay in memory."""
        self._requested.clear()

    def _limit(self, lanes: float, reason: str) -> None:
        widest = self._widest(lanes)
        self.most, self.reason = min(self.most, widest), reason
        self._used = {width for width in self._used if width <= widest}
        if lanes < 1:
            self.placement = self._devices

    def _widest(self, lanes: float) -> int:
        fitting = [count for count in LANES_ON_A_DEVICE if count <= lanes]
        return max(fitting) * self.placement.count if fitting else 1

    def _least(self, members: int) -> int:
        """The narrowest width that holds that many, or as many of them as gain from it."""
        devices = self.placement.count
        is_few = members == 1 or (self.is_heavy and 2 * members <= devices)
        if self.most == 1 or (is_few and not self.is_part):
            return devices if self.is_part else 1
        most = math.ceil(self.most / devices)
        lanes = min(math.ceil(members / devices), most)
        if self._is_cpu and not self._asked:  # An idle lane costs a CPU as much as a busy one.
            is_slower = lanes < _FEWEST_ON_A_CPU and self._steps > _SHORT_FIT_STEPS
            return devices if is_slower else lanes * devices
        return min(next((n for n in LANES_ON_A_DEVICE if n >= lanes), most), most) * devices

    def _repays_compiling(self, members: int, known: int, wider: int) -> bool:
        has_lanes = known > self.placement.count
        if self._asked or (self.is_only_program and not has_lanes):
            return True
        calls = math.ceil(members / known) - math.ceil(members / wider)
        cost = _STEPS_FOR_A_PROGRAM if self._used else _STEPS_FOR_LANES
        return calls > 0 and calls * self._steps >= cost

    def _most_that_gain(self, program: Program) -> int:
        lanes = self._full_step / self._size
        if program.weight_bytes > _LARGE_MODEL_BYTES:
            self.reason = "the model is large enough to use the devices by itself"
            return 1
        if lanes < 1 and program.batch_size >= _LARGE_BATCH_ROWS * self._devices.count:
            self.reason = "the batch is large enough to use the devices by itself"
            return 1
        if program.computation.uses("conv_general_dilated"):
            self.reason = "convolutions gain nothing from sharing a device"
            return self.placement.count
        self.reason = "one of them keeps the device busy"
        return self._widest(max(lanes, 1))
