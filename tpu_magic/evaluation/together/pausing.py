"""Where an evaluation pauses for the others, and where it must not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from keras.callbacks import Callback

from tpu_magic.evaluation.progress.resumer import Resumer
from tpu_magic.evaluation.progress.saving import Progress
from tpu_magic.evaluation.together.code_checks import open_block
from tpu_magic.evaluation.together.effects import EffectGuard
from tpu_magic.evaluation.together.process_state import StateSwitcher
from tpu_magic.evaluation.together.scheduler import Scheduler
from tpu_magic.evaluation.together.task import AwaitsPass, AwaitsTurn, Task
from tpu_magic.evaluation.together.task_queue import TaskQueue
from tpu_magic.fitting.callbacks import runs_users_code
from tpu_magic.fitting.context import FitObserver, RunningFit
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.requests import Request
from tpu_magic.fitting.on_jax.widths import obstacle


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

    @contextmanager
    def running(self, fit: RunningFit) -> Iterator[list[Callback]]:
        self.queue.in_lanes.setdefault(self.task.evaluation.key, False)
        if self.effects:
            self.effects.fit_begins(fit.callbacks)
        (progress,) = (one.progress for one in fit.callbacks if isinstance(one, Resumer))
        self._is_in_fit, self._has_own_callbacks = True, any(map(runs_users_code, fit.callbacks))
        try:
            yield [*fit.callbacks, _AfterEpoch(lambda: self._end_epoch(progress))]
        finally:
            self._is_in_fit = self._is_quiet = False

    def gather(self, request: Request) -> Logs | None:
        """Pause until the pass has run with others, or return None if it is to run alone."""
        task, queue = self.task, self.queue
        self._asked_in_epoch |= request.phase == "train"
        if reason := queue.reason or obstacle(request):
            queue.obstacle = queue.obstacle or reason
            return self._wait(AwaitsTurn())
        widths = self.scheduler.widths_for(task, request)
        if widths.most == 1:
            queue.obstacle = queue.obstacle or widths.reason
            return self._wait(AwaitsTurn(widths))
        logs = self._wait(AwaitsPass(request, widths, self._is_quiet))
        if request.phase == "train":
            queue.programs.add(widths)
            key = task.evaluation.key
            queue.in_lanes[key] = queue.in_lanes.get(key, False) or logs is not None
        if logs is not None and request.progress:
            steps = sum(len(call.rows) for call in request.calls if call.rows is not None)
            request.progress(steps - 1, logs)
        self._is_quiet = self._is_in_fit and request.is_stock and not self._has_own_callbacks
        return logs

    def _end_epoch(self, progress: Progress) -> None:
        if self.effects and (reason := progress.obstacle):
            self.queue.go_one_at_a_time(f"an interrupt would lose all their epochs: {reason}")
        if not self._asked_in_epoch:  # The ordinary path would keep the older ones waiting.
            self._wait(AwaitsTurn())
        self._asked_in_epoch = False

    def _wait(self, state: AwaitsPass | AwaitsTurn) -> Logs | None:
        """The only place where an evaluation pauses."""
        task, queue = self.task, self.queue
        task.stop_if_unwinding()
        was_quiet, self._is_quiet = self._is_quiet, False
        if isinstance(state, AwaitsTurn) and next(queue.live()) is task:
            return None
        if not was_quiet and (reason := self._reason_not_to_pause(state)):
            queue.abandon_younger(reason)
            return None
        return task.pause(state, is_in_fit=self._is_in_fit)

    def _reason_not_to_pause(self, state: AwaitsPass | AwaitsTurn) -> str | None:
        """What the others would meet, and could not be kept from."""
        if reason := self.switcher.changed_option():
            return reason
        trained = state.request.changing() if isinstance(state, AwaitsPass) else ()
        if name := self.switcher.models.changed_by(trained):
            return f"they change `{name}`"
        # It may hold a lock, or a setting that the blocks would put back in the wrong order.
        if self.effects and (block := open_block()):
            return f"they train inside `with {block}`"
        return None


class _AfterEpoch(Callback):
    """Unlike a `LambdaCallback`, it does not pass for the user's code."""

    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self._function = function

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._function()
