"""Where an evaluation pauses for the others, and where it must not."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from keras.callbacks import Callback

from tpu_magic.data.batches import Batches
from tpu_magic.evaluation.progress.resumer import Resumer
from tpu_magic.evaluation.progress.saving import Progress
from tpu_magic.evaluation.together.code_checks import open_block
from tpu_magic.evaluation.together.effects import EffectGuard
from tpu_magic.evaluation.together.process_state import StateSwitcher
from tpu_magic.evaluation.together.readings import Readings
from tpu_magic.evaluation.together.scheduler import Scheduler
from tpu_magic.evaluation.together.task import AwaitsPass, AwaitsTurn, Position, Task
from tpu_magic.evaluation.together.task_queue import TaskQueue
from tpu_magic.fitting.callbacks import runs_users_code
from tpu_magic.fitting.context import FitObserver, RunningFit
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.programs import Program
from tpu_magic.fitting.on_jax.requests import Executor, Request, Work
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.widths import Widths, obstacle
from tpu_magic.fitting.passes import why_step_by_step


@dataclass
class PausingObserver(FitObserver):
    """The observer of one task's fits. All its methods run in that task's greenlet."""

    task: Task
    queue: TaskQueue
    scheduler: Scheduler
    switcher: StateSwitcher
    effects: EffectGuard | None  # None where the user has said that they share nothing.

    def __post_init__(self) -> None:
        self._is_in_fit = self._has_own_callbacks = self._asked_in_epoch = False
        self._is_quiet = False  # Whether only Keras's code and ours has run since its last pass.
        self._alone_with: Widths | None = None  # The program that it was last told to run itself.

    @contextmanager
    def running(self, fit: RunningFit) -> Iterator[list[Callback]]:
        self.queue.in_lanes.setdefault(self.task.evaluation.key, False)
        if self.effects:
            self.effects.fit_begins(fit.callbacks)
        (progress,) = (one.progress for one in fit.callbacks if isinstance(one, Resumer))
        self._is_in_fit, self._has_own_callbacks = True, any(map(runs_users_code, fit.callbacks))
        try:
            for phase, batches in fit.feeds.items():
                is_fast = not why_step_by_step(fit.model, phase, fit.callbacks)
                joins = batches.can_start_again and is_fast and fit.model.jit_compile
                self.claim(batches, joins=joins)
            yield [*fit.callbacks, _AfterEpoch(lambda: self._end_epoch(progress))]
        finally:
            self._is_in_fit = self._is_quiet = False

    def must_wait_turn(self, work: Work) -> bool:
        """Whether the pass that starts with `work` cannot run beside others."""
        self._asked_in_epoch |= work.request.phase == "train"
        if reason := self.queue.reason or obstacle(work.program):
            self.queue.obstacle = self.queue.obstacle or reason
        return bool(reason)

    def wait_turn(self) -> None:
        self._wait(AwaitsTurn())

    def share(self, work: Work, position: Position | None) -> Logs | None:
        """Pause until the work has run in a lane. Without logs, it is the caller's to run."""
        task, queue, request = self.task, self.queue, work.request
        widths = self.scheduler.widths_for(task, work)
        source = request.batches.source
        self._is_quiet &= not (source and source.is_python)
        state = AwaitsPass(work, widths, self._is_quiet, position)
        # The oldest would be told the same again, and nothing can start while it runs.
        if widths is self._alone_with and position is None and next(queue.live()) is task:
            self._is_quiet = False
            return None
        self._wait(state)
        self._alone_with = widths if state.logs is None else None
        if request.phase == "train":
            queue.programs.add(widths)
            key = task.evaluation.key
            queue.in_lanes[key] = queue.in_lanes.get(key, False) or state.logs is not None
            queue.obstacle = queue.obstacle or (widths.reason if widths.most == 1 else "")
        self._is_quiet = self._is_in_fit and request.is_stock and not self._has_own_callbacks
        return state.logs

    def claim(self, batches: Batches, *, joins: bool) -> None:
        """Where two readings of a stream would disturb each other, only its oldest reader reads.

        Another either `joins` that reading, or waits here until it is the oldest.
        """
        source, task, queue = batches.source, self.task, self.queue
        if source is None or not source.is_exclusive:
            return
        readers = queue.readers.setdefault(source.stream, WeakSet())
        others = [other.number for other in readers if other is not task and other.is_live]
        is_new = task not in readers
        readers.add(task)
        reason = "they read one generator or loader, which changes as it is read"
        if is_new and max(others, default=-1) > task.number:
            queue.abandon_younger(reason)
        if not joins and min(others, default=task.number) < task.number:
            queue.obstacle = queue.obstacle or reason
            self.wait_turn()

    def _end_epoch(self, progress: Progress) -> None:
        if self.effects and (reason := progress.obstacle):
            self.queue.go_one_at_a_time(f"an interrupt would lose all their epochs: {reason}")
        if not self._asked_in_epoch:  # The ordinary path would keep the older ones waiting.
            self._wait(AwaitsTurn())
        self._asked_in_epoch = False

    def _wait(self, state: AwaitsPass | AwaitsTurn) -> None:
        """The only place where an evaluation pauses."""
        task, queue = self.task, self.queue
        task.stop_if_unwinding()
        was_quiet, self._is_quiet = self._is_quiet, False
        if isinstance(state, AwaitsTurn) and next(queue.live()) is task:
            return
        if not was_quiet and (reason := self._reason_not_to_pause(state)):
            queue.abandon_younger(reason)
            return
        task.pause(state, is_in_fit=self._is_in_fit)

    def _reason_not_to_pause(self, state: AwaitsPass | AwaitsTurn) -> str | None:
        """What the others would meet, and could not be kept from."""
        if reason := self.switcher.changed_option():
            return reason
        trained = state.work.request.changing() if isinstance(state, AwaitsPass) else ()
        if name := self.switcher.models.changed_by(trained):
            return f"they change `{name}`"
        # It may hold a lock, or a setting that the blocks would put back in the wrong order.
        if self.effects and (block := open_block()):
            return f"they train inside `with {block}`"
        return None


class SharingExecutor(Executor):
    """Pauses at each chunk, and lets the scheduler decide whether it runs in a lane or alone."""

    may_share = True

    def __init__(self, pauses: PausingObserver, readings: Readings, placement: Placement) -> None:
        super().__init__(placement)
        self._pauses, self._readings = pauses, readings
        self._waits_turn = False
        self._stream: int | None = None
        self._position: Position | None = None

    def expect(self, programs: Iterable[Program]) -> None:
        """It is too early to know their devices and lanes."""

    def _chunks(self, request: Request) -> Iterator[Any]:
        source, pauses = request.batches.source, self._pauses
        self._position = None
        is_alone = pauses.queue.reason or any(map(obstacle, request.programs))
        joins = not is_alone and self._readings.can_join(pauses.task.number, source)
        pauses.claim(request.batches, joins=joins)
        if source is None or is_alone:
            yield from request.chunks
            return
        if request.phase == "train" or self._stream is None:
            self._stream = source.stream
        with closing(self._readings.chunks(pauses.task.number, request, source)) as chunks:
            for number, chunk in chunks:
                self._position = Position(self._stream, number)
                yield chunk

    def _run_chunk(self, work: Work) -> None:
        if work.is_first:
            self._waits_turn = self._pauses.must_wait_turn(work)
        if self._waits_turn:
            if work.is_first:
                super().expect([work.program, *work.request.programs])
                self._pauses.wait_turn()
        elif (logs := self._pauses.share(work, self._position)) is not None:
            self._logs = logs
            self._steps += work.steps
            return
        # Meanwhile, a step of Keras's own may have put new arrays in a global base.
        if any(array.is_deleted() for call in work.calls for array in call.frozen):
            work.calls = work.request.calls(work.chunk)
        super()._run_chunk(work)


class _AfterEpoch(Callback):
    """Unlike a `LambdaCallback`, it does not pass for the user's code."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._function()
