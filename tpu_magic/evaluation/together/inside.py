"""What happens inside an evaluation's greenlet: the places where it may pause."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import keras

from tpu_magic.common.notices import muted
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.runner import Event, Listener, Outcome, Setup
from tpu_magic.evaluation.together.file_guard import FileGuard
from tpu_magic.evaluation.together.flight import Flight
from tpu_magic.evaluation.together.scheduler import Scheduler
from tpu_magic.evaluation.together.task import Task
from tpu_magic.fitting.callbacks import runs_users_code
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.requests import Request, gatherer
from tpu_magic.fitting.on_jax.widths import obstacle


class Inside:
    def __init__(
        self,
        setup: Setup,
        listener: Listener,
        flight: Flight,
        scheduler: Scheduler,
        files: FileGuard | None,
    ) -> None:
        self.obstacle = ""  # Why the first that had to train alone did.
        self.streams = sys.stdout, sys.stderr  # Those of the scan itself.
        self._evaluator = Evaluator(setup)
        self._listener, self._flight, self._scheduler = listener, flight, scheduler
        self._files = files

    def run(self, task: Task) -> Outcome:
        if not self._flight.shared:
            gatherer.set(partial(self._gather, task))
        # A younger one may start again. Its output is then dropped, but would count as said.
        with nullcontext() if self._flight.is_oldest(task) else muted():
            return self._evaluator.run(
                task.evaluation, partial(self._tell, task), partial(self._fit_begins, task)
            )

    def _fit_begins(self, task: Task, model: Any, callbacks: Sequence[Any]) -> list[Any]:
        task.is_in_fit, task.is_quiet = True, False
        task.has_own_callbacks = any(map(runs_users_code, callbacks))
        if self._files:
            self._files.claim(task, callbacks)
        return [_Follower(task, self._flight)]

    def _gather(self, task: Task, request: Request) -> Logs | None:
        """Pause until the pass has run with others, or return None if it is to run alone."""
        flight, is_training = self._flight, request.phase == "train"
        task.asked_in_epoch |= is_training
        if is_training and task.waited_for:
            flight.separate(f"they may share {task.waited_for}")
        if flight.shared and flight.tasks == [task] and not task.ending:
            task.is_quiet = False
            return None
        if reason := self._obstacle(task, request):
            self.obstacle = self.obstacle or reason
            flight.wait_for_turn(task)
            task.is_quiet = False
            return None
        task.request = request
        if not task.ending:
            self._scheduler.add(task, request)
        logs = task.pause()
        task.is_quiet = task.is_in_fit and request.is_stock and not task.has_own_callbacks
        if logs is not None and request.progress:
            request.progress(
                sum(len(c.rows) for c in request.calls if c.rows is not None) - 1, logs
            )
        return logs

    def _obstacle(self, task: Task, request: Request) -> str | None:
        if request.progress and request.phase == "train" and self._files:
            return "`fit` shows a progress bar (`verbose=0` or `verbose=2` does not)"
        if reason := obstacle(request):
            return reason
        widths = task.expected = self._scheduler.widths_for(task, request)
        return widths.reason if widths.most == 1 else None

    def _tell(self, task: Task, key: int, event: Event) -> bool:
        if task.ending:
            raise task.ending
        # What the listener shows and writes is the scan's, and not the evaluation's.
        stdout, stderr = self.streams
        with self._flight.running(None), redirect_stdout(stdout), redirect_stderr(stderr):
            return self._listener(key, event)


class _Follower(keras.callbacks.Callback):
    def __init__(self, task: Task, flight: Flight) -> None:
        super().__init__()
        self._task, self._flight = task, flight

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._task.asked_in_epoch:  # The ordinary path would keep the older ones waiting.
            self._flight.wait_for_turn(self._task)
        self._task.asked_in_epoch = False

    def on_train_end(self, logs: Any = None) -> None:
        self._task.is_in_fit = self._task.is_quiet = False
