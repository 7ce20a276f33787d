"""The search: ask for a point, run its evaluations, store their sum, and tell the searcher."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from tpu_magic.common.notices import inform, notify
from tpu_magic.common.words import counted, listed
from tpu_magic.evaluation.runner import EpochEnded, Event
from tpu_magic.scanning.first_result import check_bare_number, check_names
from tpu_magic.scanning.loop import Assignment, Loop
from tpu_magic.scanning.options import Options
from tpu_magic.scanning.stopping import EarlyFailures
from tpu_magic.scanning.trial import OpenTrial
from tpu_magic.scanning.view import row_of
from tpu_magic.search.confirmation import ranking_of
from tpu_magic.search.copies import SAME_RESULT
from tpu_magic.search.grid_search import Searcher
from tpu_magic.search.objective import why_unranked
from tpu_magic.search.plan import Pending, Place, ResumePlan
from tpu_magic.search.table import metric_names
from tpu_magic.storage import EvaluationRecord, Result, Started, TrialRecord
from tpu_magic.storage.unread import never_read

# By then a trial may have saved its progress, which the next scan must find whatever it draws.
_LONG_TRIAL_SECONDS = 10
_FEW_VALUES = 10  # A function hardly branches on a parameter that has more.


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
        self._restoring: deque[Pending] = deque()
        # The pruner has no say in these: it never takes a finished score away.
        self._unjudged = {trial.number for trial in plan.known if trial.status == "completed"}
        self._numbers = plan.free_numbers()
        self._open: dict[int, OpenTrial] = {}
        self._started = len(plan.reused)
        # So many of a trial's evaluations are judged before the others start.
        self._probes = 1 if self._pruning else 0
        self._waits: Counter[str | None] = Counter()  # Why each trial had to start alone.
        self._failures = EarlyFailures(options.space, any_worked=bool(plan.reused))
        self._are_metrics_checked = self._are_unread_named = False
        self._is_target_met = self._has_ended = False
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
        while self._review_verdicts():
            self._loop.run(self)
        self._has_ended = True
        self._name_unread()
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

    def restore_models(self) -> None:
        """Train the best trials again if their models are gone, as after another ranking."""
        run, options, restored = self._writer.run, self._options, set[int]()
        count = options.keep_models or max(1, options.confirm)
        while not self._loop.budget.has_passed():  # On other devices, the scores may move.
            lacking = [
                trial
                for trial in ranking_of(run).contenders(self.trials.values())[:count]
                if trial.number not in restored
                and any(map(run.misses_model, run.evaluations_of(trial)))
            ]
            if not lacking:
                return
            inform(f"Training {len(lacking):,} of the best trials again, for their models.")
            restored |= {trial.number for trial in lacking}
            self._unjudged |= restored
            self._restoring += map(self._plan.again, lacking)
            self._loop.run(self)
            for row in map(self.row_of, lacking):
                if error := self.trials[row].error:
                    notify(f"Trial {row} did not complete this time, and cannot win: {error}")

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
            if self._restoring:
                self._open_trial(self._restoring.popleft())
            elif not self._may_start_another() or not self._start_another():
                return None

    def hear(self, assignment: Assignment, event: Event) -> bool:
        trial = self._open[assignment.number]
        if time.monotonic() - trial.opened > _LONG_TRIAL_SECONDS:
            self._note_start(trial)
        if self._pruning is None or not self._is_watched(assignment):
            return False
        if isinstance(event, EpochEnded):
            return self._pruning.after_epoch(
                trial.number, event.curve, event.epoch, event.logs, event.left
            )
        return self._pruning.after_report(trial.number, event.step, event.value)

    def settle(self, assignment: Assignment, result: Result) -> Result | None:
        if self._pruning and self._is_watched(assignment):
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
        self._check([record])

    def _take_in_stored(self) -> None:
        reused = self._plan.reused
        self._check(self._plan.known)
        for trial in reused:
            self._learn_from(trial)
        remembered = self._unjudged | {trial.number for trial in reused}
        for trial in self._plan.known:
            if self._pruning and trial.number in remembered:
                self._pruning.remember(trial, self._writer.run.evaluations_of(trial))
        if self._options.limits.deadline is not None:
            self._review_verdicts()
        self._update_plan()
        self._loop.keeper.add(reused, self.objective.ranking)

    def _is_watched(self, assignment: Assignment) -> bool:
        is_judged = assignment.number not in self._unjudged
        return is_judged and self._pruning is not None and self._pruning.watches(*assignment.place)

    def _review_verdicts(self) -> bool:
        """Have the trials finish that should not have been pruned. Whether there are any."""
        if self._pruning is None or self._is_target_met:
            return False
        settled = {*self._unjudged, *self._open, *(pending.number for pending in self._pending)}
        overturned = self._pruning.overturned(self.trials.values(), self._writer.run)
        again = [trial for trial in overturned if trial.number not in settled]
        self._unjudged |= {trial.number for trial in again}
        self._pending += map(self._plan.again, again)
        self._started -= len(again)
        if again:
            inform("Some pruned trials run again, as too few of the trials that beat them can win.")
        return bool(again)

    def _may_start_another(self) -> bool:
        if self._has_ended or self._reason_to_stop() or (self._open and self._reason_to_wait()):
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
        self._started += 1
        self._waits[waited] += 1
        self._open_trial(pending)
        return True

    def _open_trial(self, pending: Pending) -> None:
        row = self._rows.setdefault(pending.number, len(self._rows))
        trial = self._open[pending.number] = OpenTrial(pending, row, self._plan.places)
        if self._pruning and trial.number not in self._unjudged:
            self._pruning.start(trial.number, trial.results.get((0, 0)))
        self._status.explorer.trial_started(row, trial.point.params)
        if self._has_folds:
            self._note_start(trial)
            stored = self._writer.run.evaluations
            for place, record in trial.results.items():  # It was the trial's only one until now.
                if stored.get((trial.number, False, *place)) is not record:
                    self._writer.add(record)
        self._advance(trial)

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
        if trial.number in self._unjudged:
            record = replace(record, pruner_notes=self.trials[trial.row].pruner_notes)
        elif self._pruning:
            record = replace(record, pruner_notes=self._pruning.finish(record))
        self._writer.add(record)
        self.trials[trial.row] = record
        del self._open[trial.number]
        self._show_finished(trial.row)
        if trial.has_copies:
            notify(f"{SAME_RESULT} Such a trial's remaining `repeats` are left out.")
            self._probes = self._probes or len(record.evaluations)
        self._failures.note(trial.row, record, trial.exception)
        self._check([record])
        self._learn_from(record)
        if len(self.trials).bit_count() == 1:  # Ever more seldom, as it reads all trials.
            self._name_unread()
        # At the end of the search, the clock might leave no time for it.
        is_out = record.status != "pruned" and not self.objective.ranking.can_win(record)
        if is_out and self._options.limits.deadline is not None and not self._has_ended:
            self._review_verdicts()
        self._update_plan()
        self._loop.keeper.add([record], self.objective.ranking)
        left = len(self._open) + (1 if self._options.is_open_ended else self.unrun)
        self._loop.keeper.check_room(left, len(self._plan.places))

    def _is_hopeless(self, trial: OpenTrial, evaluations: Sequence[Result]) -> bool:
        if self._pruning is None or trial.number in self._unjudged:
            return False
        return self._pruning.after_fold(trial.number, evaluations)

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

    def _check(self, results: Sequence[Result]) -> None:
        """Refuse at the first evaluation that shows a fault, and not hours later."""
        completed = [result for result in results if result.status == "completed"]
        objective = self.objective.given(completed)
        if not completed or (self._are_metrics_checked and objective == self.objective):
            return
        if objective != self.objective:
            self._status.update(direction=objective.direction)
        self._are_metrics_checked, self.objective = True, objective
        check_names(self._options, metric_names(completed), has_folds=self._has_folds)
        self._options.check_directions(objective)
        check_bare_number(self._options, completed[0])
        if cause := why_unranked(completed, objective.ranking):
            notify(cause)

    def _name_unread(self) -> None:
        """Once the others' values have been tried, as a parameter may be read with only one."""
        trials, space = self.trials.values(), self._options.space
        unread = sorted(filter(space.varies, never_read(trials)))
        if self._are_unread_named or not unread:
            return
        tried = {pair for trial in trials for pair in trial.keys.items()}
        if self._has_ended or all(
            (name, key) in tried
            for branch in space.branches
            for name, each in branch.dimensions.items()
            if name not in unread and len(each.keys) <= _FEW_VALUES
            for key in each.keys
        ):
            self._are_unread_named = True
            notify(
                f"No trial has read {listed([f'`{name}`' for name in unread])} from its `params`, "
                "so the values make no difference. Use them in the model function, or remove them."
            )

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
