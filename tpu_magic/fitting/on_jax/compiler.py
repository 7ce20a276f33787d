"""Compiling programs ahead of their turn, on all the host's cores, and the one cache of them."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import jax
import psutil

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.process import cache, process_state
from tpu_magic.fitting.on_jax.disk_cache import is_safe_on_disk
from tpu_magic.fitting.on_jax.on_cpu import compiler_options
from tpu_magic.fitting.on_jax.programs import Lanes, Program
from tpu_magic.fitting.on_jax.resident import leave_room_for
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.upstream.jax_cache import not_written_to_disk
from tpu_magic.upstream.xla_options import compile_with

_BYTES_FOR_A_THREAD = 512 << 20  # Of the host's free memory.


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
        leave_room_for(compiled, program.layout, placement.device)
        return compiled


def compiler() -> Compiler:
    state = process_state()
    if "compiler" not in state:
        fitting = psutil.virtual_memory().available // _BYTES_FOR_A_THREAD
        state["compiler"] = Compiler(max(1, min(_cores(), fitting)))
    return state["compiler"]


def _cores() -> int:
    """Only Linux says which of the host's cores this process may use."""
    return len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1


def _compile(
    lowered: jax.stages.Lowered, options: dict[str, Any], on_disk: bool
) -> jax.stages.Compiled:
    with nullcontext() if on_disk else not_written_to_disk():
        return compile_with(lowered, options)
