"""The one loop: it runs the evaluations that jobs ask for, and stores each as it ends.

A job is a generator, such as a trial's `Search._run_trial`. It submits evaluations, and pauses in
`Future.wait` until one is stored. So it reads from top to bottom, while many are under way.
"""

import errno
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_magic.common.activity import Activity, reporting_to
from tpu_magic.common.errors import UnsoundScan
from tpu_magic.common.notices import say_again
from tpu_magic.connection import connect
from tpu_magic.evaluation.curves import Script
from tpu_magic.evaluation.runner import EpochEnded, Evaluation, Event, Outcome, Runner, Setup
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.identity.identity import Recorder
from tpu_magic.scanning.forecast import Forecast, TimeBudget
from tpu_magic.scanning.keeping import ModelKeeper
from tpu_magic.scanning.options import Options
from tpu_magic.scanning.view import SessionView
from tpu_magic.search.folds import CONFIRMING_EVALUATIONS
from tpu_magic.search.seams import Pruner
from tpu_magic.search.space import Point
from tpu_magic.storage import EvaluationRecord, Place, Purpose, TrialStart, disk_error
from tpu_magic.storage.disk import remove

# By then an evaluation may have saved progress, which the next scan must find whatever it draws.
_LONG_SECONDS = 10
_FOLDER_MARKS = {"search": "", "confirmation": "confirm-", "refit": "refit-"}
NO_PRUNER = Pruner()
PROGRESS = "progress"  # The run's folder for the states of unfinished evaluations.

Job = Iterator["Future"]


@dataclass(eq=False)
class Future:
    """A submitted evaluation. It is queued, then runs, has an outcome, and at last is stored."""

    trial: TrialStart
    evaluation: Evaluation
    pruner: Pruner
    started_at: float | None = None
    outcome: Outcome | None = None
    record: EvaluationRecord | None = None
    exception: BaseException | None = None
    waiter: Job | None = None

    def wait(self) -> Generator["Future", None, EvaluationRecord]:
        while self.record is None:
            yield self
        return self.record


class Loop(ExitStack):
    """Drives jobs, and feeds their evaluations to a runner, which it opens only when needed.

    The smallest job runs one evaluation:

        def job():
            record = yield from loop.submit(trial, "search", (0, 0), split=0).wait()

        loop.work_through(iter([job()]))
    """

    def __init__(
        self, options: Options, setup: Setup, recorder: Recorder, view: SessionView
    ) -> None:
        super().__init__()
        self.options, self.setup, self.view = options, setup, view
        self.writer, self.run, self._recorder = view.writer, view.writer.run, recorder
        self.keeper = ModelKeeper(self.writer, view.session)
        confirmations = options.finalists * CONFIRMING_EVALUATIONS
        self.forecast = Forecast(confirmations, refits=options.refit is True)
        self.budget = TimeBudget(options.limits.deadline, options.finalists, self.forecast)
        self.runner: Runner | None = None
        self._queue: deque[Future] = deque()
        self._in_flight: dict[int, Future] = {}  # By their keys, until they are stored.
        self._submitted, self._trials = 0, set[int]()  # How many evaluations, and for which trials.
        self.callback(_remove_if_empty, self.run.path / PROGRESS)

    def work_through(self, jobs: Iterator[Job | None]) -> None:
        """Take a job whenever the runner has room. None is for "not until one in flight ends"."""
        while True:
            with self.view.explorer.batch():
                self._store_outcomes()
                while self.runner is None or self.runner.has_room:
                    if self._queue:
                        self._start(self._queue.popleft())
                    elif job := next(jobs, None):
                        _resume(job)
                    else:
                        break
            if self.runner is None or not self._in_flight:
                return
            self._show_progress()
            with reporting_to(self._note_activity):
                ended = self.runner.wait()
            if ended is not None:
                key, outcome = ended
                self._in_flight[key].outcome = outcome
                self.forecast.note_end(key)

    def submit(
        self,
        trial: TrialStart,
        purpose: Purpose,
        place: Place,
        split: int,
        *,
        pruner: Pruner = NO_PRUNER,
        refit: Script | None = None,
        heading: str = "",
    ) -> Future:
        point, (fold, repeat) = Point(trial.params, trial.keys), place
        # With the point's digest, as a number whose trial was never stored is given out again.
        name = f"{trial.number}-{_FOLDER_MARKS[purpose]}{fold}-{repeat}-{digest_of(point.key)[:6]}"
        evaluation = Evaluation(
            key=self._submitted,
            trial=self.view.rows[trial.number],
            purpose=purpose,
            fold=fold,
            repeat=repeat,
            split=split,
            params=trial.params,
            seed=point.seed(self.run.header.seed, purpose, place),
            refit=refit,
            save_model=purpose == "refit" or (purpose == "search" and self.options.save_models),
            heading=heading,
            folder=self.run.path / "trials" / name,
            progress_folder=self.run.path / PROGRESS / name,
        )
        self._submitted += 1
        self._trials.add(trial.number)
        future = Future(trial, evaluation, pruner if pruner.watches(place) else NO_PRUNER)
        self._queue.append(future)
        return future

    def cancel(self, futures: Iterable[Future]) -> Job:
        """Drop the queued ones, and wait for any that run."""
        unwanted = list(futures)
        self._queue = deque(future for future in self._queue if future not in unwanted)
        for future in unwanted:
            if future.started_at is not None:
                yield from future.wait()

    def _open_runner(self) -> Runner:
        options = self.options
        if options.has_workers:
            from tpu_magic.evaluation.parallel import start_workers

            workers = start_workers(self.setup, self._hear, options.workers, options.cluster)
            runner = self.enter_context(workers)
            self.view.update(device=runner.device)
            return runner
        from tpu_magic.evaluation.together import open_together

        self.enter_context(connect().scope())
        return self.enter_context(open_together(self.setup, self._hear, self.view.session.device))

    def _start(self, future: Future) -> None:
        self.runner = self.runner or self._open_runner()
        key, future.started_at = future.evaluation.key, time.monotonic()
        self._in_flight[key] = future
        with self.forecast.starting(key, future.evaluation.purpose):
            self._show_progress()
            with reporting_to(self._note_activity):
                self.runner.submit(future.evaluation)

    def _note_activity(self, activity: Activity) -> None:
        self.forecast.note_activity(activity)
        self._show_progress()

    def _show_progress(self) -> None:
        explorer = self.view.explorer
        trials = explorer.trials_to_start()
        searched = trials and trials * self._submitted / len(self._trials)
        explorer.note_progress(self.forecast.progress(len(self._queue), searched))

    def _hear(self, key: int, event: Event) -> bool:
        """Whether to prune the evaluation."""
        if isinstance(event, Activity):
            self._note_activity(event)
            return False
        self._recorder.save_files()  # The epoch's progress is saved next.
        future, explorer = self._in_flight[key], self.view.explorer
        number, row, place = future.trial.number, future.evaluation.trial, future.evaluation.place
        is_long = future.started_at and time.monotonic() - future.started_at > _LONG_SECONDS
        if is_long and number not in self.run.started:
            self.writer.add(future.trial)
        if not isinstance(event, EpochEnded):
            return future.pruner.after_report(number, event.step, event.value)
        if event.epoch == 0:  # It may be another model, or another attempt.
            explorer.evaluation_restarted(row, place)
        explorer.epoch_ended(row, event.logs, evaluation=place)
        self.forecast.note_epoch(key, event.left)
        self._show_progress()
        return future.pruner.after_epoch(number, event.curve, event.epoch, event.logs, event.left)

    def _store_outcomes(self) -> None:
        for future in list(self._in_flight.values()):
            if (outcome := future.outcome) is None:
                continue
            error = outcome.exception
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_error(self.run.path, error) from error  # Not the trial's fault.
            if isinstance(error, UnsoundScan):
                raise error
            if result := future.pruner.settle(future.trial.number, outcome.result):
                self._store(future, outcome if result is outcome.result else Outcome(result))

    def _store(self, future: Future, outcome: Outcome) -> None:
        trial, evaluation, result = future.trial, future.evaluation, outcome.result
        if evaluation.purpose == "refit":  # It has no honest score.
            result = replace(result, metrics={}, history={}, curves=[], reported=[])
        record = EvaluationRecord(
            number=trial.number,
            purpose=evaluation.purpose,
            fold=evaluation.fold,
            repeat=evaluation.repeat,
            split=evaluation.split,
            **result.result_fields(),
        )
        self._recorder.save()
        record = self.keeper.store(record, outcome)
        self.writer.add(*([] if trial.number in self.run.started else [trial]), record)
        del self._in_flight[evaluation.key]
        remove(evaluation.progress_folder)
        for notice in record.notices:  # It may have run where nobody heard them.
            say_again(notice)
        self.view.explorer.evaluation_ended(evaluation.trial, evaluation.place)
        future.record, future.exception = record, outcome.exception
        future.outcome = None  # The model's bytes are on disk now.
        if future.waiter:
            _resume(future.waiter)


def _resume(job: Job) -> None:
    """Up to the next evaluation that it waits for, or to its end."""
    if future := next(job, None):
        future.waiter = job


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
