"""Compiling programs ahead of their turn, on all the host's cores, and keeping them."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.process import cache, process_state
from tpu_magic.fitting.device_memory import drop_tables
from tpu_magic.fitting.on_jax.on_cpu import compiler_options
from tpu_magic.fitting.on_jax.programs import Lanes, Program
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.upstream.jax_internals import compile_with, not_written_to_disk

_BYTES_FOR_A_THREAD = 512 << 20  # Of the host's free memory.
# The rest is for what no program's figures show: other models, code, and gaps between arrays.
_USABLE_MEMORY = 0.9
MAX_BYTES, MAX_FILES = 512 << 20, 4096  # On disk.
# JAX's default of one second would leave most programs of a small model off the disk.
_MIN_COMPILE_SECONDS = 0.05


class Compiler:
    """Makes each program once in a process, for each set of devices and number of lanes.

    Lowering is Python, and runs in the caller. XLA releases the GIL, so the rest runs on threads.
    Ask for all that will be needed, and only then wait for one:

        for program in programs:
            compiler().request(program, placement)
        run = compiler().compiled(programs[0], placement)
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="tpu_magic-compile")

    def request(
        self, program: Program, placement: Placement, lanes: Lanes | None = None
    ) -> Future[jax.stages.Compiled]:
        """Start on it, unless it is known. Without `lanes`, each batch is split among devices."""
        # The options are weighed for a program that many calls of `fit` use. Few groups use lanes.
        steps = program.steps * max(lanes.on_a_device / 4 if lanes else 1, 1)
        options = compiler_options(program.computation, steps, placement.device)
        programs = cache("JAX programs")
        key = (program.key, placement.mesh, lanes, *options.items())
        known = programs.get(key)
        if known is None or (known.done() and (known.cancelled() or known.exception())):
            with doing(Activity.COMPILING):
                lowered = program.lower(placement, lanes)
            on_disk = is_safe_on_disk(placement)
            known = programs[key] = self._pool.submit(_compile, lowered, options, on_disk)
        return known

    def compiled(self, program: Program, placement: Placement) -> jax.stages.Compiled:
        """Wait for it, and see that the devices have the memory to run it."""
        future = self.request(program, placement)
        with nullcontext() if future.done() else doing(Activity.COMPILING):
            compiled = future.result()
        leave_room_for(compiled, program.layout.nbytes, placement)
        return compiled


def compiler() -> Compiler:
    state = process_state()
    if "compiler" not in state:
        fitting = psutil.virtual_memory().available // _BYTES_FOR_A_THREAD
        state["compiler"] = Compiler(max(1, min(_cores(), fitting)))
    return state["compiler"]


def leave_room_for(compiled: jax.stages.Compiled, own_table: int, placement: Placement) -> None:
    """Drop as many tables as the compiler's figures say that this program needs gone."""
    if (limit := placement.memory_limit) and (memory := compiled.memory_analysis()):
        arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes
        needed = arrays - memory.alias_size_in_bytes + memory.temp_size_in_bytes
        drop_tables(down_to=int(limit * _USABLE_MEMORY) - needed + own_table)


def _cores() -> int:
    """Only Linux says which of the host's cores this process may use."""
    return len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1


def _compile(
    lowered: jax.stages.Lowered, options: dict[str, Any], on_disk: bool
) -> jax.stages.Compiled:
    with nullcontext() if on_disk else not_written_to_disk():
        return compile_with(lowered, options)


def keep_programs_on_disk() -> None:
    """For the next kernel. Once in a process, unless the user has set JAX's cache up or off."""
    state = process_state()
    if state.get("disk cache chosen"):
        return
    state["disk cache chosen"] = True
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(home, "tpu_magic", "jax").absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that will be run.
    except (OSError, RuntimeError):
        return  # Without a home or a disk, programs are only compiled again.
    if not os.access(folder, os.W_OK):
        return
    trim(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)
    compilation_cache.reset_cache()  # JAX may already have decided that there is none.


def is_safe_on_disk(placement: Placement) -> bool:
    """A TPU is reported to crash on a stored program that leaves out its first chip (jax#38004)."""
    return placement.device.platform != "tpu" or placement.device.id == 0


def trim(folder: Path) -> None:
    """Keep the programs that were used last. JAX's own limit reads every entry at each write."""
    entries = []
    for path in folder.glob("*-cache"):
        with suppress(OSError):  # Another kernel may be trimming too.
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), start=1):
        total += size
        if total > MAX_BYTES or count > MAX_FILES or not size:
            with suppress(OSError):
                path.unlink()
