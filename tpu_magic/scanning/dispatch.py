"""Handing evaluations to a runner, and their events and outcomes back to whoever asked."""

import errno
import itertools
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_magic.evaluation.runner import Evaluation, Event, Listener, Outcome, Runner
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search.plan import Place
from tpu_magic.search.space import Point
from tpu_magic.storage import StoredRun, disk_error

OpenRunner = Callable[[Listener], AbstractContextManager[Runner]]


@dataclass(frozen=True, kw_only=True)
class Job:
    """An evaluation to run, and who hears of it."""

    number: int
    row: int
    point: Point
    place: Place
    split: int
    confirms: bool = False
    save_model: bool = False
    heading: str = ""
    on_event: Callable[[Event], bool]
    on_outcome: Callable[[Outcome], None]


class Dispatcher:
    """It opens the runner at the first job, so that a scan with nothing left to do starts none."""

    def __init__(self, run: StoredRun, open_runner: OpenRunner, stack: ExitStack) -> None:
        self.runner: Runner | None = None
        self._run, self._open_runner, self._stack = run, open_runner, stack
        self._in_flight: dict[int, tuple[Job, Path]] = {}
        self._keys = itertools.count()
        self._first_submit = self._first_outcome = self._last_outcome = 0.0
        self._outcomes = 0

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def seconds_each(self) -> float | None:
        """The clock's time for an evaluation, however many run at once. None before the first."""
        if self._outcomes > 1:  # Without the first, which paid for compiling.
            return (self._last_outcome - self._first_outcome) / (self._outcomes - 1)
        return self._first_outcome - self._first_submit if self._outcomes else None

    def run(
        self, next_job: Callable[[], Job | None], batch: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Until there is no job, and none in flight that could lead to another.

        `batch` is entered for all that happens between two waits.
        """
        ended = None
        while True:
            with batch():
                if ended:
                    self._finish(*ended)
                while (self.runner is None or self.runner.has_room) and (job := next_job()):
                    self._submit(job)
            if self.runner is None or not self._in_flight:
                return
            ended = self.runner.wait()

    def forget_progress(self) -> None:
        """With nothing left to run, what remains belongs to trials that are no longer wanted."""
        shutil.rmtree(self._run.path / "progress", ignore_errors=True)

    def _submit(self, job: Job) -> None:
        if self.runner is None:
            self.runner = self._stack.enter_context(self._open_runner(self._hear))
            self._first_submit = time.monotonic()
        fold, repeat = job.place
        # With the point's digest, as a number whose trial was never stored is given out again.
        name = f"{job.number}-{'confirm-' if job.confirms else ''}{fold}-{repeat}"
        name += f"-{digest_of(job.point.key)[:6]}"
        evaluation = Evaluation(
            key=next(self._keys),
            trial=job.row,
            fold=fold,
            repeat=repeat,
            split=job.split,
            params=job.point.params,
            seed=seed_of(self._run, job.point, job.place, confirms=job.confirms),
            save_model=job.save_model,
            heading=job.heading,
            folder=self._run.path / "trials" / name,
            progress_folder=self._run.path / "progress" / name,
        )
        self._in_flight[evaluation.key] = job, evaluation.progress_folder
        self.runner.submit(evaluation)

    def _hear(self, key: int, event: Event) -> bool:
        return self._in_flight[key][0].on_event(event)

    def _finish(self, key: int, outcome: Outcome) -> None:
        error = outcome.exception
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_error(self._run.path, error) from error  # Not the trial's fault.
        job, progress = self._in_flight.pop(key)
        self._outcomes += 1
        self._last_outcome = time.monotonic()
        if self._outcomes == 1:
            self._first_outcome = self._last_outcome
        job.on_outcome(outcome)
        shutil.rmtree(progress, ignore_errors=True)


@contextmanager
def dispatching(run: StoredRun, open_runner: OpenRunner) -> Iterator[Dispatcher]:
    try:
        with ExitStack() as stack:
            yield Dispatcher(run, open_runner, stack)
    finally:
        with suppress(OSError):  # Only if it is empty.
            (run.path / "progress").rmdir()


def seed_of(run: StoredRun, point: Point, place: Place, *, confirms: bool = False) -> int:
    """From the point and not from its turn, so that order and interruptions change no score."""
    parts: tuple[Any, ...] = (point.key,) if place == (0, 0) else (point.key, place)
    if confirms:
        parts = ("confirm", place)  # The same for all finalists, as their scores are paired.
    return int(digest_of((run.header.seed, *parts))[:8], 16) >> 1
