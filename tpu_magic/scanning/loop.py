"""The one loop. A phase says which evaluations to run, and the loop runs and stores them."""

import errno
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.common.notices import say_again
from tpu_magic.evaluation.runner import (
    EpochEnded,
    Evaluation,
    Event,
    Listener,
    Outcome,
    Runner,
)
from tpu_magic.evaluation.script import Script
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.scanning.keeping import ModelKeeper
from tpu_magic.scanning.stopping import TimeBudget
from tpu_magic.scanning.view import Status
from tpu_magic.search.plan import Place
from tpu_magic.search.space import Point
from tpu_magic.storage import (
    EvaluationRecord,
    RefitRecord,
    Result,
    RunWriter,
    StoredRun,
    disk_error,
)
from tpu_magic.storage.drive import remove


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """An evaluation that a phase asks for."""

    number: int
    row: int
    point: Point
    place: Place
    split: int
    confirms: bool = False
    refit: Script | None = None
    is_whole_trial: bool = False  # The trial's own record then stands for it in the journal.
    save_model: bool = False
    heading: str = ""

    @property
    def folder_name(self) -> str:
        """With the point's digest, as a number whose trial was never stored is given out again."""
        fold, repeat = self.place
        phase = "confirm-" if self.confirms else "" if self.refit is None else "refit-"
        return f"{self.number}-{phase}{fold}-{repeat}-{digest_of(self.point.key)[:6]}"

    def record(self, result: Result) -> EvaluationRecord:
        fields: dict[str, Any] = result.result_fields() | {"split": self.split}
        if self.confirms or self.refit:  # No refit follows these.
            fields["calls"] = []
        if self.refit is None:
            fields |= {"fold": self.place[0], "repeat": self.place[1], "confirms": self.confirms}
            return EvaluationRecord(number=self.number, **fields)
        fields |= {"metrics": {}, "history": {}, "curves": [], "reported": []}  # No honest score.
        return RefitRecord(number=self.number, **fields)


class Phase(Protocol):
    """The search, the confirmation or the refit."""

    def next_assignment(self) -> Assignment | None:
        """None if there is no more, or none until one in flight has ended."""

    def hear(self, assignment: Assignment, event: Event) -> bool:
        """Whether to prune the evaluation."""

    def settle(self, assignment: Assignment, result: Result) -> Result | None:
        """The result as it counts. None to be asked again, once others have got further."""

    def take(
        self, assignment: Assignment, record: EvaluationRecord, error: BaseException | None
    ) -> None:
        """The evaluation has ended, and is stored."""


class Loop(ExitStack):
    """It opens the runner only when needed, so that a scan with nothing to do starts none."""

    def __init__(
        self,
        writer: RunWriter,
        status: Status,
        keeper: ModelKeeper,
        budget: TimeBudget,
        open_runner: Callable[[Listener], AbstractContextManager[Runner]],
    ) -> None:
        super().__init__()
        self.writer, self.status, self.keeper, self.budget = writer, status, keeper, budget
        self.runner: Runner | None = None
        self._open_runner = open_runner
        self._progress = writer.run.path / "progress"
        self._in_flight: dict[int, tuple[Phase, Assignment]] = {}
        self._ended: dict[int, Outcome] = {}  # Of those in flight, until they are settled.
        self._with_epochs: set[int] = set()
        self._keys = itertools.count()
        self.callback(_remove_if_empty, self._progress)

    def run(self, phase: Phase) -> None:
        """Until the phase has no assignment, and none in flight could lead to another."""
        while True:
            with self.status.explorer.batch():
                self._settle()
                while (self.runner is None or self.runner.has_room) and (
                    assignment := phase.next_assignment()
                ):
                    self._submit(phase, assignment)
            if self.runner is None or not self._in_flight:
                return
            key, outcome = self.runner.wait()
            self._ended[key] = outcome
            self.budget.note_end(key)

    def forget_progress(self) -> None:
        """With nothing left to run, what remains belongs to trials that are no longer wanted."""
        remove(self._progress)

    def _submit(self, phase: Phase, assignment: Assignment) -> None:
        if self.runner is None:
            self.runner = self.enter_context(self._open_runner(self._hear))
        run, key, name = self.writer.run, next(self._keys), assignment.folder_name
        self._in_flight[key] = phase, assignment
        self.budget.note_start(key)
        self.runner.submit(
            Evaluation(
                key=key,
                trial=assignment.row,
                fold=assignment.place[0],
                repeat=assignment.place[1],
                split=assignment.split,
                params=assignment.point.params,
                seed=seed_of(run, assignment.point, assignment.place, confirms=assignment.confirms),
                refit=assignment.refit,
                save_model=assignment.save_model,
                heading=assignment.heading,
                folder=run.path / "trials" / name,
                progress_folder=self._progress / name,
            )
        )

    def _hear(self, key: int, event: Event) -> bool:
        phase, assignment = self._in_flight[key]
        if isinstance(event, EpochEnded):
            explorer = self.status.explorer
            if event.epoch == 0 and key in self._with_epochs:  # Another model, or another attempt.
                explorer.evaluation_restarted(assignment.row, assignment.place)
            self._with_epochs.add(key)
            explorer.epoch_ended(assignment.row, event.logs, evaluation=assignment.place)
        return phase.hear(assignment, event)

    def _settle(self) -> None:
        for key, outcome in sorted(self._ended.items()):
            error = outcome.exception
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_error(self.writer.run.path, error) from error  # Not the trial's fault.
            if isinstance(error, UnsoundScan):
                raise error
            phase, assignment = self._in_flight[key]
            if result := phase.settle(assignment, outcome.result):
                del self._ended[key]
                self._finish(key, outcome if result is outcome.result else Outcome(result))

    def _finish(self, key: int, outcome: Outcome) -> None:
        phase, assignment = self._in_flight.pop(key)
        self._with_epochs.discard(key)
        record = self.keeper.store(assignment.record(outcome.result), outcome)
        if not assignment.is_whole_trial:
            self.writer.add(record)
        for notice in record.notices:  # It may have run where nobody heard them.
            say_again(notice)
        self.status.explorer.evaluation_ended(assignment.row, assignment.place)
        phase.take(assignment, record, outcome.exception)
        remove(self._progress / assignment.folder_name)


def seed_of(run: StoredRun, point: Point, place: Place, *, confirms: bool = False) -> int:
    """From the point and not from its turn, so that order and interruptions change no score."""
    parts: tuple[Any, ...] = (point.key,) if place == (0, 0) else (point.key, place)
    if confirms:
        parts = ("confirm", place)  # The same for all finalists, as their scores are paired.
    return int(digest_of((run.header.seed, *parts))[:8], 16) >> 1


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
