"""The fast path on JAX: data on the devices, and a pass over it as one compiled call."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from tpu_magic.fitting.array_feeds import ArrayFeed, Block
from tpu_magic.fitting.caches import CPU_DATA_BYTES, cache, resident
from tpu_magic.fitting.engine import MAX_STEPS_IN_A_CALL, Logs, Phase, Progress
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.on_jax.loop_form import LoopForm
from tpu_magic.fitting.on_jax.programs import program
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.steps import Steps, shape_of

# A compiled program, the constants of its step, and the data, rows and count to call it with.
Call = tuple[Callable[..., Any], Any, Any, Any, Any]


class JaxPasses:
    _blank: list[Any] | None  # The metrics' variables after a reset.

    def __init__(self, model: Any, placement: Placement) -> None:
        self.compile_seconds = 0.0
        self._model = model
        self._placement = placement
        self._data: dict[Phase, Any] = {}
        self._total_steps: dict[tuple[Phase, int], int] = {}

    def prepare(self, feeds: dict[Phase, Feed]) -> None:
        for phase, feed in feeds.items():
            if isinstance(feed, ArrayFeed):
                self._data[phase] = resident(feed, self._placement.mesh, self._budget(), self._put)
                for steps, size in feed.shapes:
                    self._total_steps[phase, size] = steps * feed.epochs
        self._forget_steps()
        for phase, feed in feeds.items():
            if isinstance(feed, ArrayFeed) and self._data[phase] is not None:
                for steps, size in feed.shapes:
                    self._for_rows(phase, self._steps_in_a_call(phase, steps, size), size)

    def run(self, phase: Phase, feed: Feed, progress: Progress | None) -> Logs:
        function = getattr(self._model, f"{phase}_function")
        if function is not self._functions.setdefault(phase, function):
            self._forget_steps()  # A callback asked Keras to trace the model again.
        variables = self._steps.variables[phase]
        *weights, _ = variables.read()
        metrics = self._blank_metrics(phase)
        done = 0
        logs: Logs = {}
        for compiled, constants, data, rows, count in self._calls(phase, feed):
            earlier = logs
            logs, weights, metrics = compiled(constants, tuple(weights), metrics, data, rows, count)
            variables.write((*weights, metrics))
            # Stay one call ahead of the device: enough to keep it fed, and to stop on request.
            jax.block_until_ready(earlier)
            if progress and done:
                progress(done - 1, earlier)
            done += int(count)
            self._logs = logs
        if progress:
            progress(done - 1, logs)
        return logs

    def _calls(self, phase: Phase, feed: Feed) -> Iterator[Call]:
        if isinstance(feed, ArrayFeed) and self._data[phase] is not None:
            return (call for block in feed.blocks() for call in self._on_rows(phase, block))
        return self._on_batches(phase, feed)

    def _on_batches(self, phase: Phase, feed: Feed) -> Iterator[Call]:
        for batch in map(self._placement.put, feed.batches()):
            shapes, structure = jax.tree.flatten(batch)
            key = (phase, structure, *((array.shape, array.dtype) for array in shapes))
            if key not in self._programs:
                shaped = jax.tree.map(shape_of, batch)
                self._programs[key] = self._request(phase, shaped, shaped, None)
            yield (*self._ready(*self._programs[key]), batch, None, np.int32(1))

    def _on_rows(self, phase: Phase, block: Block) -> Iterator[Call]:
        steps, size = block.shape
        stride = self._steps_in_a_call(phase, steps, size)
        compiled, constants = self._ready(*self._for_rows(phase, stride, size))
        started = time.perf_counter()
        for start in range(0, steps, stride):
            rows = block[start : start + stride]
            count = np.int32(len(rows))
            if count < stride:
                rows = np.resize(rows, (stride, size))
            yield compiled, constants, self._data[phase], rows, count
        if steps > 1 and not (form := self._form(phase, size)).settled:
            jax.block_until_ready(self._logs)
            form.record(stride > 1, steps, time.perf_counter() - started)

    def _steps_in_a_call(self, phase: Phase, steps: int, size: int) -> int:
        return min(steps, MAX_STEPS_IN_A_CALL) if self._form(phase, size).looped else 1

    def _form(self, phase: Phase, size: int) -> LoopForm:
        if (phase, size) not in self._forms:
            with self._compiling():
                computation = self._steps.step(phase, self._batch_of(phase, size)).computation
                forms = cache("JAX loop forms")
                if computation.key not in forms:
                    on_cpu = self._placement.device.platform == "cpu"
                    looped = not (on_cpu and computation.uses("conv_general_dilated"))
                    forms[computation.key] = LoopForm(looped, settled=not (on_cpu and looped))
                self._forms[phase, size] = forms[computation.key]
        return self._forms[phase, size]

    def _for_rows(self, phase: Phase, stride: int, size: int) -> tuple[Future[Any], Any]:
        key = (phase, stride, size)
        if key not in self._programs:
            data = jax.tree.map(shape_of, self._data[phase])
            rows = jax.ShapeDtypeStruct((stride, size), np.int32)
            self._programs[key] = self._request(phase, self._batch_of(phase, size), data, rows)
        return self._programs[key]

    def _batch_of(self, phase: Phase, size: int) -> Any:
        return jax.tree.map(
            lambda array: jax.ShapeDtypeStruct((size, *array.shape[1:]), array.dtype),
            self._data[phase],
        )

    def _request(self, phase: Phase, batch: Any, data: Any, rows: Any) -> tuple[Future[Any], Any]:
        with self._compiling():
            step = self._steps.step(phase, batch)
            constants = self._put(step.constants)
            *weights, metrics = self._steps.variables[phase].read()
            state = jax.tree.map(shape_of, (constants, tuple(weights), metrics))
            arguments = (*state, data, rows, jax.ShapeDtypeStruct((), np.int32))
            steps = self._total_steps.get((phase, jax.tree.leaves(batch)[0].shape[0]), math.inf)
            return program(step.computation, self._placement, arguments, steps), constants

    def _ready(self, future: Future[Any], constants: Any) -> tuple[Callable[..., Any], Any]:
        with self._compiling():
            return future.result(), constants

    def _blank_metrics(self, phase: Phase) -> list[Any]:
        # Keras's own metrics reset to the same values each time.
        if self._blank is None or not self._steps.is_stock:
            self._model.reset_metrics()
            self._blank = self._steps.variables[phase].read()[-1]
        return self._blank

    def _forget_steps(self) -> None:
        with self._compiling():
            self._steps = Steps(self._model, self._placement)
        self._functions: dict[Phase, Any] = {}
        self._programs: dict[Any, tuple[Future[Any], Any]] = {}
        self._forms: dict[tuple[Phase, int], LoopForm] = {}
        self._blank = None

    def _put(self, arrays: Any) -> Any:
        # Never an alias: the user may change the array while the cache still holds it.
        return jax.device_put(arrays, self._placement.replicated, may_alias=False)

    def _budget(self) -> int:
        memory = self._placement.device.memory_stats() or {}
        return int(memory.get("bytes_limit", 0)) // 4 or CPU_DATA_BYTES

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - started
