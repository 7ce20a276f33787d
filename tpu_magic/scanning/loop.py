"""The trial loop: ask for a point, run it, store it, tell the searcher."""

import errno
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.explorer import Explorer
from tpu_magic.scanning.identity.fingerprint import digest_of
from tpu_magic.scanning.identity.resuming import ResumePlan
from tpu_magic.scanning.options import Limits
from tpu_magic.scanning.search.grid_search import Searcher
from tpu_magic.scanning.search.objective import Objective, require_metric
from tpu_magic.scanning.search.pruning import Pruning
from tpu_magic.scanning.search.space import Point
from tpu_magic.scanning.table import metric_names
from tpu_magic.scanning.talos_adapter import Reduction
from tpu_magic.scanning.trials.runner import (
    EpochEnded,
    Evaluation,
    Event,
    Listener,
    Outcome,
    Runner,
)
from tpu_magic.scanning.view import heading_of, row_of
from tpu_magic.storage import RunWriter, Session, TrialRecord, disk_error

_FAILURES_BEFORE_GIVING_UP = 3


@dataclass(frozen=True)
class Rules:
    """What steers the loop, beside its searcher."""

    objective: Objective
    limits: Limits
    reduction: Reduction
    prune: Any
    print_params: bool
    show: bool
    save_models: bool


class TrialLoop:
    """A trial has a `number` in the journal, and a position among this scan's rows.

    They differ where stored trials are left out. The runner and the explorer see positions.
    """

    def __init__(
        self,
        writer: RunWriter,
        session: Session,
        inheritance: ResumePlan,
        searcher: Searcher,
        rules: Rules,
    ) -> None:
        self.session = session
        self.objective = rules.objective
        self.trials = dict(enumerate(inheritance.known))
        # By file name, for the models that this process has written.
        self.custom_objects: dict[str, dict[str, Any]] = {}
        self._writer, self._searcher, self._rules = writer, searcher, rules
        self._pruning = None if rules.prune is None else Pruning(rules.prune, rules.objective)
        self._again = deque(p for p in self.trials if self.trials[p].number in inheritance.again)
        self._in_flight: dict[int, tuple[int, Point]] = {}
        self._with_epochs: set[int] = set()
        self._next_position = len(self.trials)
        self._next_number = max(writer.run.trials, default=-1) + 1
        self._are_metrics_checked = False
        self._is_target_met = False
        # The failures so far. None once any trial has ended otherwise.
        self._early_failures: dict[int, Outcome] | None = None if inheritance.reused else {}

        again = set(self._again)
        rows = [row_of(p, trial) for p, trial in self.trials.items() if p not in again]
        heading = heading_of(writer.run, session)
        heading = replace(heading, reused=len(rows), deadline=rules.limits.deadline)
        self.explorer = Explorer(heading, rows)
        self._check_metrics(metric_names(inheritance.reused))
        for trial in inheritance.reused:
            self._learn_from(trial)
            if self._pruning:
                self._pruning.remember(trial)
        self._update_session(planned=self._planned())

    def run(self, open_runner: Callable[[Listener], AbstractContextManager[Runner]]) -> None:
        try:
            if self._rules.show:
                self.explorer.show()
            if (self._again or self._searcher.remaining) and not self._reason_to_stop():
                with open_runner(self._epoch_ended) as runner:
                    self._update_session(device=runner.device)
                    self._run_on(runner)
            self._give_up_if_all_failed(at_least=1)
            self._conclude()
        except KeyboardInterrupt:
            self.explorer.update_heading(note="Interrupted.")
            notify(
                f"Interrupted, with {counted(len(self.trials), 'finished trial')} kept. Run the "
                "cell again to go on, or open them with "
                f"`tpu_magic.load({str(self._writer.run.path)!r})`."
            )
            raise
        finally:
            self.explorer.finish()

    def _run_on(self, runner: Runner) -> None:
        while True:
            while runner.has_room and (trial := self._start_next()):
                runner.submit(trial)
            if not self._in_flight:
                return
            self._finish(*runner.wait())

    def _start_next(self) -> Evaluation | None:
        if self._reason_to_stop():
            return None
        if self._again:
            position = self._again.popleft()
            earlier = self.trials[position]
            number, point = earlier.number, Point(earlier.params, earlier.keys)
        elif asked := self._searcher.ask():
            position, number, point = self._next_position, self._next_number, asked
            self._next_position += 1
            self._next_number += 1
        else:
            return None
        self._in_flight[position] = number, point
        if self._rules.print_params:
            print(point.params)
        if self._pruning:
            self._pruning.start(position)
        self.explorer.trial_started(position, point.params)
        # From the point and not from its turn, so that order and interruptions change no score.
        seed = int(digest_of((self._writer.run.header.seed, point.key))[:8], 16) >> 1
        run = self._writer.run.path
        return Evaluation(
            key=position,
            trial=position,
            params=point.params,
            seed=seed,
            save_model=self._rules.save_models,
            folder=run / "trials" / str(number),
            progress_folder=run / "progress" / f"{seed:08x}",
        )

    def _epoch_ended(self, position: int, event: Event) -> bool:
        if not isinstance(event, EpochEnded):
            return False
        epoch, logs = event.epoch, event.logs
        if epoch == 0 and position in self._with_epochs:  # Its worker died, and it starts again.
            self.explorer.trial_started(position, self._in_flight[position][1].params)
        self._with_epochs.add(position)
        self.explorer.epoch_ended(position, logs)
        return self._pruning is not None and self._pruning.should_prune(position, epoch, logs)

    def _finish(self, position: int, outcome: Outcome) -> None:
        error = outcome.exception
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_error(self._writer.run.path, error) from error  # Not the trial's fault.
        number, point = self._in_flight.pop(position)
        trial = TrialRecord(
            number=number, params=point.params, keys=point.keys, **outcome.result.result_fields()
        )
        if self._pruning:
            trial = replace(trial, pruner_notes=self._pruning.finish(position, trial))
        trial = self.trials[position] = self._writer.add_result(trial, outcome.model)
        if trial.model:
            self.custom_objects[trial.model] = outcome.custom_objects
        for notice in trial.notices:
            notify(notice)
        self.explorer.trial_finished(row_of(position, trial))

        if trial.status != "failed":
            self._early_failures = None
        elif self._early_failures is not None:
            self._early_failures[position] = outcome
            self._give_up_if_all_failed(at_least=_FAILURES_BEFORE_GIVING_UP)
        self._check_metrics(trial.metrics)
        self._learn_from(trial)
        self._update_session(planned=self._planned())

    def _learn_from(self, trial: TrialRecord) -> None:
        self._searcher.tell(trial)
        if trial.status == "completed":
            self._is_target_met |= self._rules.limits.is_target_met(trial.metrics)

    def _give_up_if_all_failed(self, at_least: int) -> None:
        failures = self._early_failures
        if not failures or not all(position in failures for position in range(at_least)):
            return
        first = failures[0]
        which = f"The first {len(failures)} trials all" if len(failures) > 1 else "The only trial"
        notify(f"{which} failed, so the scan stops with the error of {self.trials[0].params}.")
        raise first.exception or TpuMagicError(
            f"{first.result.error}\n{first.result.traceback or ''}"
        )

    def _check_metrics(self, reported: Collection[str]) -> None:
        """Find a wrong name at the first trial that has metrics, and not hours later."""
        if self._are_metrics_checked or not reported:
            return
        self._are_metrics_checked = True
        self.objective = self.objective.checked(reported)
        self._rules.reduction.check_metric(reported)
        if self._rules.limits.target:
            require_metric("performance_target", self._rules.limits.target[0], reported)
        self._update_session(metric=self.objective.metric, planned=self._planned())

    def _planned(self) -> int:
        return self._next_position + self._searcher.remaining

    def _update_session(self, **changes: Any) -> None:
        if any(getattr(self.session, name) != value for name, value in changes.items()):
            self.session = replace(self.session, **changes)
            self.explorer.update_heading(**changes)
        if self.session is not self._writer.run.session:
            self._writer.add(self.session)

    def _reason_to_stop(self) -> str | None:
        deadline = self._rules.limits.deadline
        if self._is_target_met:
            return "The `performance_target` is met"
        return "The `time_limit` has passed" if deadline and time.time() >= deadline else None

    def _conclude(self) -> None:
        for position in self._again:  # Their turn did not come, so their old rows stand.
            self.explorer.trial_finished(row_of(position, self.trials[position]))
        self._update_session(planned=self._planned())
        unrun = len(self._again) + self._searcher.remaining
        if unrun and (reason := self._reason_to_stop()):
            note = f"{reason}, with {counted(unrun, 'trial')} not run."
            self.explorer.update_heading(note=note)
            notify(note)
        if failed := sum(trial.status == "failed" for trial in self.trials.values()):
            notify(
                f"{failed:,} of {counted(len(self.trials), 'trial')} failed: see the `error` "
                "column. Pass `retry=True` to run those again."
            )
