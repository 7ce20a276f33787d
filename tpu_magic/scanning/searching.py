"""The search: ask for a point, run its evaluations, store their sum, and tell the searcher."""

import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.evaluation.runner import EpochEnded, Event
from tpu_magic.scanning.loop import Assignment, Loop
from tpu_magic.scanning.options import Options
from tpu_magic.scanning.stopping import EarlyFailures
from tpu_magic.scanning.trial import OpenTrial
from tpu_magic.scanning.view import row_of
from tpu_magic.search.copies import SAME_RESULT
from tpu_magic.search.grid_search import Searcher
from tpu_magic.search.objective import require_metric
from tpu_magic.search.plan import Pending, Place, ResumePlan
from tpu_magic.search.table import metric_names, numeric_columns
from tpu_magic.storage import EvaluationRecord, Result, Started, TrialRecord

# By then a trial may have saved its progress, which the next scan must find whatever it draws.
_LONG_TRIAL_SECONDS = 10


class Search:
    def __init__(self, options: Options, plan: ResumePlan, searcher: Searcher, loop: Loop) -> None:
        self._options, self._plan, self._searcher, self._loop = options, plan, searcher, loop
        self._writer, self._status = loop.writer, loop.status
        self._has_folds = len(plan.places) > 1  # Or repeats.
        self._pruning = options.pruning(has_folds=self._has_folds)
        self.objective = options.objective
        self._rows = plan.rows(searcher.remaining)
        self.trials = {self._rows[trial.number]: trial for trial in plan.known}
        self._pending = deque(plan.pending)
        self._numbers = plan.free_numbers()
        self._open: dict[int, OpenTrial] = {}
        self._started = len(plan.reused)
        # So many of a trial's evaluations are judged before the others start.
        self._probes = 1 if self._pruning else 0
        self._waits: Counter[str | None] = Counter()  # Why each trial had to start alone.
        self._failures = EarlyFailures(options.space, any_worked=bool(plan.reused))
        self._are_metrics_checked = False
        self._is_target_met = False
        self._take_in_stored()

    @property
    def unrun(self) -> int:
        return len(self._pending) + self._searcher.remaining

    @property
    def note(self) -> str:
        """Why most trials could not train together, where the search itself is the reason."""
        ((reason, count),) = self._waits.most_common(1) or [(None, 0)]
        if reason is None or count < 2 or self._has_folds:
            return ""
        which = "Trials" if count == self._waits.total() else "Most trials"
        return f"{which} ran one at a time, because {reason}."

    def run(self) -> None:
        self._loop.run(self)
        self._failures.give_up()
        for pending in self._pending:  # Their turn did not come, so their old rows stand.
            if (row := self._rows[pending.number]) in self.trials:
                self._show_finished(row)
        self._update_plan()
        if self.unrun and not self._options.is_open_ended:
            self._status.remark(
                f"{self._reason_to_stop()}, with {counted(self.unrun, 'trial')} not run."
            )
        if failed := sum(trial.status == "failed" for trial in self.trials.values()):
            notify(
                f"{failed:,} of {counted(len(self.trials), 'trial')} failed: see the `error` "
                "column of the result's `data`, or type `failed` in the explorer's filter. Pass "
                "`retry=True` to run those again."
            )

    def finalists(self) -> dict[int, TrialRecord]:
        """By their rows."""
        best = self.objective.ranking.contenders(self.trials.values())[: self._options.confirm]
        return {self.row_of(trial): trial for trial in best}

    def row_of(self, trial: TrialRecord) -> int:
        return self._rows[trial.number]

    def next_assignment(self) -> Assignment | None:
        while True:
            for trial in self._open.values():
                if place := trial.next_place(self._probes):
                    return self._assignment(trial, place)
            if not self._may_start_another() or not self._start_another():
                return None

    def hear(self, assignment: Assignment, event: Event) -> bool:
        trial = self._open[assignment.number]
        if time.monotonic() - trial.opened > _LONG_TRIAL_SECONDS:
            self._note_start(trial)
        if self._pruning is None or not self._pruning.watches(*assignment.place):
            return False
        if isinstance(event, EpochEnded):
            return self._pruning.after_epoch(
                trial.number, event.curve, event.epoch, event.logs, event.left
            )
        return self._pruning.after_report(trial.number, event.step, event.value)

    def settle(self, assignment: Assignment, result: Result) -> Result | None:
        if self._pruning and self._pruning.watches(*assignment.place):
            return self._pruning.settle(assignment.number, result)
        return result

    def take(
        self, assignment: Assignment, record: EvaluationRecord, error: BaseException | None
    ) -> None:
        trial = self._open[assignment.number]
        trial.in_flight.remove(assignment.place)
        trial.results[assignment.place] = record
        trial.exception = trial.exception or error
        self._advance(trial)
        self._check_metrics(record.metrics)

    def _take_in_stored(self) -> None:
        reused = self._plan.reused
        self._check_metrics(metric_names(reused))
        for trial in reused:
            self._learn_from(trial)
            if self._pruning:
                self._pruning.remember(trial, self._writer.run.evaluations_of(trial))
        self._update_plan()
        self._loop.keeper.add(reused, self.objective.ranking)

    def _may_start_another(self) -> bool:
        if self._reason_to_stop() or (self._open and self._reason_to_wait()):
            return False
        # On workers, trials in flight do not slow each other down.
        return self._options.has_workers or self._loop.budget.has_room(
            len(self._plan.places), searching=True
        )

    def _reason_to_wait(self) -> str | None:
        return self._options.reason_to_wait(self._searcher.needs_results)

    def _start_another(self) -> bool:
        waited = self._reason_to_wait()
        if self._pending:
            pending = self._pending.popleft()
        elif point := self._searcher.ask():
            pending = Pending(next(self._numbers), point)
        else:
            return False
        row = self._rows.setdefault(pending.number, len(self._rows))
        trial = self._open[pending.number] = OpenTrial(pending, row, self._plan.places)
        self._started += 1
        self._waits[waited] += 1
        if self._pruning:
            self._pruning.start(trial.number, trial.results.get((0, 0)))
        self._status.explorer.trial_started(row, trial.point.params)
        if self._has_folds:
            self._note_start(trial)
            stored = self._writer.run.evaluations
            for place, record in trial.results.items():  # It was the trial's only one until now.
                if stored.get((trial.number, False, *place)) is not record:
                    self._writer.add(record)
        self._advance(trial)
        return True

    def _assignment(self, trial: OpenTrial, place: Place) -> Assignment:
        shows_params = self._options.print_params and not trial.has_run
        trial.in_flight.add(place)
        trial.has_run = True
        return Assignment(
            number=trial.number,
            row=trial.row,
            point=trial.point,
            place=place,
            split=place[0],
            is_whole_trial=not self._has_folds,
            save_model=self._options.save_models,
            heading=str(trial.point.params) if shows_params else "",
        )

    def _advance(self, trial: OpenTrial) -> None:
        trial.count(partial(self._is_hopeless, trial))
        if not trial.is_decided or trial.in_flight:
            return
        record = replace(trial.record(), ended=datetime.now(UTC).isoformat(timespec="seconds"))
        if self._pruning:
            record = replace(record, pruner_notes=self._pruning.finish(record))
        self._writer.add(record)
        self.trials[trial.row] = record
        del self._open[trial.number]
        self._show_finished(trial.row)
        if trial.has_copies:
            notify(f"{SAME_RESULT} Such a trial's remaining `repeats` are left out.")
            self._probes = self._probes or len(record.evaluations)
        self._failures.note(trial.row, record, trial.exception)
        self._check_metrics(record.metrics)
        self._learn_from(record)
        self._update_plan()
        self._loop.keeper.add([record], self.objective.ranking)
        left = len(self._open) + (1 if self._options.is_open_ended else self.unrun)
        self._loop.keeper.check_room(left, len(self._plan.places))

    def _is_hopeless(self, trial: OpenTrial, evaluations: Sequence[Result]) -> bool:
        if self._pruning is None:
            return False
        is_hopeless = self._pruning.after_fold(trial.number, evaluations)
        earlier = self.trials.get(trial.row)  # More repeats never take a finished score away.
        return is_hopeless and not (earlier and earlier.status == "completed")

    def _note_start(self, trial: OpenTrial) -> None:
        run = self._writer.run
        if trial.number not in run.started and trial.number not in run.trials:
            self._writer.add(Started(trial.number, trial.point.params, trial.point.keys))

    def _show_finished(self, row: int) -> None:
        self._status.explorer.trial_finished(row_of(row, self.trials[row], self._writer.run))

    def _learn_from(self, trial: TrialRecord) -> None:
        self._searcher.tell(trial)
        if trial.status == "completed" and not self.objective.ranking.broken(trial):
            self._loop.budget.add_candidate()
            self._is_target_met |= self._options.limits.is_target_met(trial.metrics)

    def _check_metrics(self, reported: Collection[str]) -> None:
        """Find a wrong name at the first evaluation that has metrics, and not hours later."""
        if self._are_metrics_checked or not reported:
            return
        self._are_metrics_checked = True
        self.objective = self.objective.checked(reported)
        reduction, target = self._options.reduction, self._options.limits.target
        if reduction.reads_metric:
            require_metric("reduction_metric", reduction.reduction_metric, reported)
        if target:
            require_metric("performance_target", target[0], reported)
        numbers = self._options.space.names_with_numbers()
        columns = numeric_columns(reported, numbers, has_spreads=self._has_folds)
        for constraint in self.objective.constraints:
            require_metric("constraints", constraint.column, columns)
        self._status.update(metric=self.objective.metric)

    def _update_plan(self) -> None:
        if not self._options.is_open_ended:
            self._status.update(planned=self._started + self.unrun)
        elif self._reason_to_stop():
            self._status.update(planned=self._started + len(self._pending))
        else:
            self._status.update()

    def _reason_to_stop(self) -> str | None:
        budget = self._loop.budget
        if self._is_target_met:
            return "The `performance_target` is met"
        if not budget.is_over(searching=True):
            return None
        if budget.has_passed():
            return "The `time_limit` has passed"
        return f"The time left is for `{'confirm' if self._options.confirm else 'refit'}`"
