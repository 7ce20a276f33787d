"""Where an evaluation pauses for the others, where it must not, and how they share a stream."""

import ast
import functools
import inspect
import itertools
import linecache
import traceback
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any
from weakref import WeakSet

import keras

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.batches import Batches, Source
from tpu_magic.evaluation.progress.resumer import Resumer
from tpu_magic.evaluation.progress.saving import SavedProgress
from tpu_magic.evaluation.together.process_state import StateSwitcher
from tpu_magic.evaluation.together.scheduler import Position, Scheduler
from tpu_magic.evaluation.together.tasks import Task, TaskQueue
from tpu_magic.fitting.callbacks import runs_users_code
from tpu_magic.fitting.context import FitObserver, RunningFit
from tpu_magic.fitting.engine import StepLogs
from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.requests import Executor, Request, Work
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.widths import Widths, obstacle
from tpu_magic.fitting.passes import why_step_by_step
from tpu_magic.identity.reach import is_users_file

# `with` blocks that hold nothing, or only what each evaluation has to itself.
_HARMLESS_BLOCKS = frozenset(
    {"TemporaryDirectory", "NamedTemporaryFile", "open", "nullcontext", "suppress"}
    | {"catch_warnings", "redirect_stdout", "redirect_stderr"}
    | {"scope", "name_scope", "custom_object_scope", "CustomObjectScope"}
)
_CUT_SHORT = "The evaluation that read this stream for the others has failed. Pass `together=1`."


@dataclass(eq=False)
class _Link:
    """A place in a pass. It lives, with its chunk, until the last reader has gone by."""

    number: int = 0  # In the order in which all chunks of the scan were read.
    chunk: Any = None  # None at the end of the pass.
    error: Exception | None = None
    following: "_Link | None" = None  # None until it has been read.


@dataclass(eq=False)
class _Reading:
    chunks: Iterator[Any] | None  # None once the first reader has left.
    readers: dict[int, Batches]  # By their tasks' numbers. The first one's stream is read.
    start: _Link | None  # None once the second chunk has been asked for: it is too late to join.


class Readings:
    """One reading of a stream for all evaluations that are about to make the same pass over it."""

    def __init__(self) -> None:
        self.readers: dict[int, WeakSet[Task]] = defaultdict(WeakSet)  # By the id of the stream.
        self._open: dict[Source, _Reading] = {}
        self._numbers = itertools.count()

    def can_join(self, task: Task, source: Source | None) -> bool:
        """A task joins only an older one's reading, because it may outlive a younger one."""
        reader, reading = task.number, self._open.get(source) if source else None
        return bool(reading and reader > min(reading.readers) and reader not in reading.readers)

    def chunks(
        self, task: Task, request: Request, source: Source
    ) -> Generator[tuple[int, Any], None, None]:
        """The pass's chunks with their numbers. Whoever needs one first reads it."""
        if not self.can_join(task, source):
            self._open[source] = _Reading(iter(request.chunks), {}, _Link())
        reading = self._open[source]
        reading.readers[task.number] = request.batches
        link = reading.start
        assert link is not None
        try:
            while (following := link.following or self._read(reading, link)) and link.chunk:
                yield link.number, link.chunk
                link = following
                self._close(source, reading)
            if link.error:
                raise link.error
        finally:
            self._close(source, reading)
            if task.number == min(reading.readers):
                reading.chunks = None

    def _read(self, reading: _Reading, link: _Link) -> _Link:
        try:
            if reading.chunks is None:
                raise TpuMagicError(_CUT_SHORT)
            link.number, link.chunk = next(self._numbers), next(reading.chunks, None)
        except Exception as error:
            link.error = error
        if link.chunk is None and link.error is None:
            leader, *followers = reading.readers.values()
            for follower in followers:
                follower.follow(leader)
        link.following = _Link()
        return link.following

    def _close(self, source: Source, reading: _Reading) -> None:
        reading.start = None
        if self._open.get(source) is reading:
            del self._open[source]


@dataclass
class PausingObserver(FitObserver):
    """The observer of one task's fits. All its methods run in that task's greenlet."""

    task: Task
    queue: TaskQueue
    scheduler: Scheduler
    switcher: StateSwitcher
    readings: Readings
    is_guarded: bool

    def __post_init__(self) -> None:
        self._progress: SavedProgress | None = None
        self._is_in_fit = self._has_own_callbacks = False
        self._alone_with: Widths | None = None  # The program that it was last told to run itself.

    @contextmanager
    def running(self, fit: RunningFit) -> Iterator[list[keras.callbacks.Callback]]:
        (self._progress,) = (one.progress for one in fit.callbacks if isinstance(one, Resumer))
        self._is_in_fit, self._has_own_callbacks = True, any(map(runs_users_code, fit.callbacks))
        try:
            for phase, batches in fit.feeds.items():
                self.claim(batches.source, joins=batches.can_start_again)
                if why_step_by_step(fit.model, phase, fit.callbacks) or not fit.model.jit_compile:
                    self.wait_turn()  # It would never pause, and keep the older ones waiting.
            yield fit.callbacks
        finally:
            self._is_in_fit = self.task.is_quiet = False

    def must_wait_turn(self, programs: Iterable[Program]) -> bool:
        """Whether a pass with these programs cannot run beside others."""
        queue = self.queue
        if self.is_guarded and self._progress and (reason := self._progress.obstacle):
            queue.go_one_at_a_time(f"an interrupt would lose all their epochs: {reason}")
        reason = queue.reason or next(filter(None, map(obstacle, programs)), "")
        queue.obstacle = queue.obstacle or reason
        return bool(reason)

    def wait_turn(self) -> None:
        """Pause until all older ones have ended."""
        self.task.is_quiet = False
        self.task.stop_if_unwinding()
        if self.queue.first_live() is not self.task and self._may_pause(()):
            self.task.pause(for_a_pass=False, is_in_fit=self._is_in_fit)

    def share(self, work: Work, position: Position | None) -> StepLogs | None:
        """Pause until the work has run in a lane. Without logs, it is the caller's to run."""
        task, request, logs = self.task, work.request, None
        task.stop_if_unwinding()
        widths, source = self.scheduler.widths_for(task, work), request.batches.source
        task.is_quiet &= not (source and source.is_python)
        # The oldest would be told the same again, and nothing can start while it runs.
        if widths is self._alone_with and position is None and self.queue.first_live() is task:
            task.is_quiet = False
            return None
        if task.is_quiet or self._may_pause(request.changing()):
            awaited = self.scheduler.add(task, work, position)
            task.pause(for_a_pass=True, is_in_fit=self._is_in_fit)
            logs = awaited.logs
        self._alone_with = widths if logs is None else None
        task.is_quiet = self._is_in_fit and request.is_stock and not self._has_own_callbacks
        return logs

    def claim(self, source: Source | None, *, joins: bool) -> None:
        """Where two readings of a stream would disturb each other, only its oldest reader reads.

        Another either `joins` that reading, or waits here until it is the oldest.
        """
        if source is None or not source.is_exclusive:
            return
        task, queue, readers = self.task, self.queue, self.readings.readers[source.stream]
        others = [other.number for other in readers if other is not task and other.is_live]
        is_new = task not in readers
        readers.add(task)
        reason = "they read one generator or loader, which changes as it is read"
        if is_new and max(others, default=-1) > task.number:
            queue.abandon_younger(reason)
        if not joins and min(others, default=task.number) < task.number:
            queue.obstacle = queue.obstacle or reason
            self.wait_turn()

    def _may_pause(self, trained: Iterable[keras.Variable]) -> bool:
        """Not if the others would meet something of this one's. The younger are then abandoned."""
        reason = self.switcher.changed_option()
        if not reason and (name := self.switcher.shared.changed_by(trained)):
            reason = f"they change `{name}`"
        # It may hold a lock, or a setting that the blocks would put back in the wrong order.
        if not reason and self.is_guarded and (block := _open_block()):
            reason = f"they train inside `with {block}`"
        if reason:
            self.queue.abandon_younger(reason)
        return not reason


class SharingExecutor(Executor):
    """Pauses at each chunk, and lets the scheduler decide whether it runs in a lane or alone."""

    may_share = True

    def __init__(self, pauses: PausingObserver, placement: Placement) -> None:
        super().__init__(placement)
        self._pauses = pauses
        self._waits_turn = False
        self._stream: int | None = None
        self._position: Position | None = None

    def expect(self, programs: Iterable[Program]) -> None:
        """It is too early to know their devices and lanes."""

    def _chunks(self, request: Request) -> Iterator[Any]:
        source, pauses = request.batches.source, self._pauses
        self._position = None
        is_alone = source is None or pauses.must_wait_turn(request.programs)
        pauses.claim(source, joins=not is_alone and pauses.readings.can_join(pauses.task, source))
        if source is None or is_alone:
            yield from request.chunks
            return
        if request.phase == "train" or self._stream is None:
            self._stream = source.stream
        with closing(pauses.readings.chunks(pauses.task, request, source)) as chunks:
            for number, chunk in chunks:
                self._position = Position(self._stream, number)
                yield chunk

    def _run_chunk(self, work: Work) -> None:
        if work.is_first:
            self._waits_turn = self._pauses.must_wait_turn([work.program])
        if self._waits_turn:
            if work.is_first:
                super().expect([work.program, *work.request.programs])
                self._pauses.wait_turn()
        elif (logs := self._pauses.share(work, self._position)) is not None:
            self._logs = logs
            self._steps += work.steps
            return
        super()._run_chunk(work)


def _open_block() -> str | None:
    """The innermost `with` block that the user's code is in, unless it is harmless."""
    frames = traceback.walk_stack(inspect.currentframe())
    blocks = (text for at, line in frames for lines, text in _blocks_of(at.f_code) if line in lines)
    return next(blocks, None)


@functools.lru_cache(1024)
def _blocks_of(code: CodeType) -> list[tuple[range, str]]:
    try:
        source = linecache.getlines(code.co_filename) if is_users_file(code.co_filename) else []
        nodes = ast.walk(ast.parse("".join(source)))
    except SyntaxError:
        return []
    blocks = []
    for node in nodes:
        if isinstance(node, ast.With) and node.lineno > code.co_firstlineno:
            lines = range(node.body[0].lineno, (node.end_lineno or 0) + 1)
            for item in node.items:
                name = ast.unparse(getattr(item.context_expr, "func", item.context_expr))
                if name.rpartition(".")[2] not in _HARMLESS_BLOCKS:
                    blocks.append((lines, name))
    return blocks
