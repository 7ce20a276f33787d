"""Whether a program's evaluations train together, and how many in one call."""

import math
from concurrent.futures import Future

import jax

from tpu_magic.fitting.on_jax import on_cpu
from tpu_magic.fitting.on_jax.batched import Lanes, lane_bytes
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.requests import Request
from tpu_magic.fitting.on_jax.resident import leave_room_for
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.tracing import Key

LANES_ON_A_DEVICE = (1, 2, 4, 8, 16, 32)  # Each is a program to compile.
_LARGE_MODEL_BYTES = 64 << 20
_LARGE_BATCH_ROWS = 128  # On each device. It fills the matrix unit of a TPU.
# A step of this size (see `Computation.size`) keeps a device busy without any neighbours.
_FULL_STEP = 300_000_000
# Idle lanes are put up with until they have wasted about the time of compiling a narrower call.
_WORK_OF_COMPILING = 500_000_000_000
# Two groups are at work, each with tables for training and for validation.
_STACKS_OF_TABLES = 4


def obstacle(request: Request) -> str | None:
    """Why this pass cannot run in a lane, whatever the width."""
    if not isinstance(request.calls, list):
        return "their data is a stream, or too large to stay on the devices"
    computation = request.programs[0].computation
    if computation.jaxpr.effects or computation.uses("pure_callback"):
        return "their step calls back into Python"
    if computation.generators - {"key<fry>"}:  # Under `vmap`, the others use only the first key.
        return "their random numbers need JAX's default generator to stay their own"
    return None


def device_budget(placement: Placement) -> int:
    """The bytes of each device that one group, or the models that wait, may take."""
    memory = placement.device.memory_stats() or {}
    return int(memory.get("bytes_limit", 0)) // 8 or on_cpu.GROUP_BYTES


class Widths:
    """The choice for one training program in one scan. A width of 1 means alone.

    It depends on no clock and on no earlier scan, because the width may change the last bit.
    """

    def __init__(self, program: Program, placement: Placement, asked: int | None) -> None:
        self._placement = placement
        self._size = program.computation.size
        self._asked = asked
        is_cpu = on_cpu.is_cpu(placement.device)
        self._full_step = on_cpu.FULL_STEP if is_cpu else _FULL_STEP
        self._patience = on_cpu.WORK_OF_COMPILING if is_cpu else _WORK_OF_COMPILING
        self._used: set[int] = set()
        self._wasted = 0
        self._table_bytes = device_budget(placement) // _STACKS_OF_TABLES
        self._with_own_tables: set[int] = set()  # Widths.
        self._compiling: dict[tuple[Key, int, bool], Future[jax.stages.Compiled]] = {}
        self._fitting: dict[tuple[Key, int, bool], jax.stages.Compiled] = {}
        self.reason = ""  # Why `most` is 1.
        self.most = asked or self._most_that_gain(program)

    def width(self, members: int, limit: float = math.inf) -> int:
        """For that many evaluations: the least that holds them, or a wider one that is compiled."""
        best = self._least(members)
        wider = min((width for width in self._used if members <= width <= limit), default=best)
        if self._wasted > self._patience and best not in self._used:
            self._wasted, wider = 0, best
        self._used.add(wider)
        return wider

    def most_with_own_tables(self, program: Program) -> int:
        """The widest call for which a table in each lane fits on the devices."""
        assert program.layout is not None
        return self._widest(self._table_bytes / program.layout.nbytes)

    def give_own_tables(self, width: int) -> None:
        """From now on, even to lanes with equal tables: that saves compiling a second program."""
        self._with_own_tables.add(width)

    def has_own_tables(self, program: Program, width: int) -> bool:
        return width in self._with_own_tables and width <= self.most_with_own_tables(program)

    def record(self, members: int, width: int, steps: int) -> None:
        idle = (width - self._least(members)) // self._placement.count
        self._wasted += idle * steps * self._size

    def announce(self, programs: list[Program], width: int) -> None:
        """Start compiling these, side by side."""
        for program in programs:
            if width == 1:
                compiler().request(program, self._placement)
            elif (key := self._key(program, width)) not in self._compiling:
                lanes = Lanes(width // self._placement.count, key[2])
                self._compiling[key] = compiler().request(program, self._placement, lanes)

    def compiled(self, program: Program, width: int) -> jax.stages.Compiled | None:
        """None if it needs too much memory, and then the widths are narrower from now on."""
        if (key := self._key(program, width)) not in self._fitting:
            self.announce([program], width)
            compiled = self._compiling[key].result()
            lanes = width // self._placement.count
            room = device_budget(self._placement) / lane_bytes(compiled, program, lanes)
            if room < lanes:
                self._limit(room, "they do not fit in a device's memory together")
                return None
            leave_room_for(compiled, program.layout, self._placement.device)
            self._fitting[key] = compiled
        return self._fitting[key]

    def ran_out_of_memory(self, width: int) -> None:
        self._limit(width / self._placement.count / 2, "they ran out of memory together")

    def give_up(self, reason: str) -> None:
        self._limit(0, reason)

    def _key(self, program: Program, width: int) -> tuple[Key, int, bool]:
        return program.key, width, self.has_own_tables(program, width)

    def _limit(self, lanes: float, reason: str) -> None:
        widest = self._widest(lanes)
        self.most, self.reason = min(self.most, widest), reason
        self._used = {width for width in self._used if width <= widest}

    def _widest(self, lanes: float) -> int:
        fitting = [count for count in LANES_ON_A_DEVICE if count <= lanes]
        return max(fitting) * self._placement.count if fitting else 1

    def _least(self, members: int) -> int:
        devices = self._placement.count
        is_heavy = self._size > self._full_step and not self._asked
        if members == 1 or (is_heavy and 2 * members <= devices):
            return 1
        most = -(-self.most // devices)
        lanes = next((count for count in LANES_ON_A_DEVICE if count * devices >= members), most)
        return min(lanes, most) * devices

    def _most_that_gain(self, program: Program) -> int:
        devices = self._placement.count
        lanes = self._full_step / max(self._size, 1)
        if program.weight_bytes > _LARGE_MODEL_BYTES:
            self.reason = "the model is large enough to use the devices by itself"
            return 1
        if lanes < 1 and program.batch_size >= _LARGE_BATCH_ROWS * devices:
            self.reason = "the batch is large enough to use the devices by itself"
            return 1
        if program.computation.uses("conv_general_dilated"):
            self.reason = "convolutions gain nothing from sharing a device"
            return devices
        self.reason = "one of them keeps the device busy"
        return self._widest(max(lanes, 1))
