"""The trial loop: ask for a point, run its evaluations, store their sum, tell the searcher."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from tpu_magic.common.notices import notify, say_again
from tpu_magic.common.words import counted
from tpu_magic.evaluation.runner import EpochEnded, Event, Outcome
from tpu_magic.scanning.dispatch import Dispatcher, Job
from tpu_magic.scanning.keeping import ModelKeeper
from tpu_magic.scanning.rules import Rules
from tpu_magic.scanning.searching import Search
from tpu_magic.scanning.status import Status
from tpu_magic.scanning.stopping import EarlyFailures, TimeBudget
from tpu_magic.scanning.trial import Trial
from tpu_magic.scanning.view import row_of
from tpu_magic.search.objective import require_metric
from tpu_magic.search.plan import Pending, Place
from tpu_magic.search.table import metric_names
from tpu_magic.storage import EvaluationRecord, Result, RunWriter, Started, TrialRecord

# By then a trial may have saved its progress, which the next scan must find whatever it draws.
_LONG_TRIAL_SECONDS = 10


class TrialLoop:
    def __init__(
        self,
        writer: RunWriter,
        status: Status,
        keeper: ModelKeeper,
        budget: TimeBudget,
        dispatcher: Dispatcher,
        search: Search,
        rules: Rules,
    ) -> None:
        self._writer, self._status, self._keeper = writer, status, keeper
        self._budget, self._dispatcher = budget, dispatcher
        self._search, self._rules = search, rules
        self.objective = rules.objective
        self._rows = search.rows()
        self.trials = {self._rows[trial.number]: trial for trial in search.plan.known}
        self._pending = deque(search.plan.pending)
        self._numbers = search.plan.free_numbers()
        self._active: dict[int, Trial] = {}
        self._with_epochs: set[tuple[int, Place]] = set()
        self._started = len(search.plan.reused)
        self._failures = EarlyFailures(search.space, any_worked=bool(search.plan.reused))
        self._are_metrics_checked = False
        self._is_target_met = False

    @property
    def unrun(self) -> int:
        return len(self._pending) + self._search.searcher.remaining

    def in_order(self) -> list[TrialRecord]:
        return [self.trials[row] for row in sorted(self.trials)]

    def best(self, count: int) -> dict[int, TrialRecord]:
        """Up to so many trials that can win, by their rows."""
        rows = [
            row for row in sorted(self.trials) if self.objective.score(self.trials[row]) is not None
        ]
        rows.sort(key=lambda row: self.objective.badness(self.trials[row]))
        return {row: self.trials[row] for row in rows[:count]}

    def take_in_stored(self) -> None:
        reused, pruning = self._search.plan.reused, self._search.pruning
        self._check_metrics(metric_names(reused))
        for trial in reused:
            self._learn_from(trial)
            if pruning:
                pruning.remember(trial, self._writer.run.evaluations_of(trial))
        self._update_plan()
        self._keeper.add(reused, self.objective)

    def run(self) -> None:
        self._dispatcher.run(self._next_job, self._status.explorer.batch)
        self._failures.give_up()
        for pending in self._pending:  # Their turn did not come, so their old rows stand.
            if (row := self._rows[pending.number]) in self.trials:
                self._show_finished(row)
        self._update_plan()
        if self.unrun and not self._search.is_open_ended:
            self._status.remark(
                f"{self._reason_to_stop()}, with {counted(self.unrun, 'trial')} not run."
            )
        if failed := sum(trial.status == "failed" for trial in self.trials.values()):
            notify(
                f"{failed:,} of {counted(len(self.trials), 'trial')} failed: see the `error` "
                "column. Pass `retry=True` to run those again."
            )

    def _next_job(self) -> Job | None:
        while True:
            for trial in self._active.values():
                if place := trial.next_place(first_alone=self._search.pruning is not None):
                    return self._job(trial, place)
            if not self._may_start_another() or not self._start_another():
                return None

    def _may_start_another(self) -> bool:
        search = self._search
        if self._reason_to_stop() or (self._active and search.one_at_a_time):
            return False
        return not search.shares_the_device or self._budget.has_room(
            self._dispatcher, len(search.places), searching=True
        )

    def _start_another(self) -> bool:
        if self._pending:
            pending = self._pending.popleft()
        elif point := self._search.searcher.ask():
            pending = Pending(next(self._numbers), point)
        else:
            return False
        row = self._rows.setdefault(pending.number, len(self._rows))
        trial = self._active[pending.number] = Trial(pending, row, self._search.places)
        self._started += 1
        if self._search.pruning:
            self._search.pruning.start(trial.number)
        self._status.explorer.trial_started(row, trial.point.params)
        if len(self._search.places) > 1:
            self._note_start(trial)
            stored = self._writer.run.evaluations
            for place, record in trial.results.items():  # It was the trial's only one until now.
                if stored.get((trial.number, False, *place)) is not record:
                    self._writer.add(record)
        self._advance(trial)
        return True

    def _job(self, trial: Trial, place: Place) -> Job:
        is_first = not trial.has_run
        trial.in_flight.add(place)
        trial.has_run = True
        return Job(
            number=trial.number,
            row=trial.row,
            point=trial.point,
            place=place,
            split=place[0],
            save_model=self._rules.save_models,
            heading=str(trial.point.params) if self._rules.print_params and is_first else "",
            on_event=partial(self._hear, trial, place, time.monotonic()),
            on_outcome=partial(self._take_outcome, trial, place),
        )

    def _hear(self, trial: Trial, place: Place, since: float, event: Event) -> bool:
        """Whether to prune the evaluation."""
        if time.monotonic() - since > _LONG_TRIAL_SECONDS:
            self._note_start(trial)
        pruning = self._search.pruning if len(self._search.places) == 1 else None
        if not isinstance(event, EpochEnded):
            return bool(pruning and pruning.after_report(trial.number, event.step, event.value))
        explorer = self._status.explorer
        # It fits another model, or its worker died and it starts again.
        if event.epoch == 0 and (trial.number, place) in self._with_epochs:
            explorer.evaluation_restarted(trial.row, place)
        self._with_epochs.add((trial.number, place))
        explorer.epoch_ended(trial.row, event.logs, evaluation=place)
        return bool(
            pruning and pruning.after_epoch(trial.number, event.curve, event.epoch, event.logs)
        )

    def _take_outcome(self, trial: Trial, place: Place, outcome: Outcome) -> None:
        fields = outcome.result.result_fields()
        record = EvaluationRecord(number=trial.number, fold=place[0], repeat=place[1], **fields)
        if outcome.model is not None:
            file = self._writer.write_model(outcome.model)
            self._keeper.wrote(trial.number, file, len(outcome.model), outcome.custom_objects)
            record = replace(record, model=file)
        if len(self._search.places) > 1:
            self._writer.add(record)
        for notice in record.notices:  # It may have run where nobody heard them.
            say_again(notice)
        trial.in_flight.remove(place)
        trial.results[place] = record
        trial.exception = trial.exception or outcome.exception
        self._with_epochs.discard((trial.number, place))
        self._status.explorer.evaluation_ended(trial.row, place)
        self._advance(trial)
        self._check_metrics(record.metrics)

    def _advance(self, trial: Trial) -> None:
        trial.count(partial(self._is_hopeless, trial))
        if not trial.is_decided or trial.in_flight:
            return
        record = replace(trial.record(), ended=datetime.now(UTC).isoformat(timespec="seconds"))
        if self._search.pruning:
            record = replace(record, pruner_notes=self._search.pruning.finish(record))
        self._writer.add(record)
        self.trials[trial.row] = record
        del self._active[trial.number]
        self._show_finished(trial.row)
        self._failures.note(trial.row, record, trial.exception)
        self._check_metrics(record.metrics)
        self._learn_from(record)
        self._update_plan()
        self._keeper.add([record], self.objective)
        left = len(self._active) + (1 if self._search.is_open_ended else self.unrun)
        self._keeper.check_room(left, len(self._search.places))

    def _is_hopeless(self, trial: Trial, evaluations: Sequence[Result]) -> bool:
        pruning = self._search.pruning
        if pruning is None or len(self._search.places) == 1:
            return False
        is_hopeless = pruning.after_fold(trial.number, evaluations)
        earlier = self.trials.get(trial.row)  # More repeats never take a finished score away.
        return is_hopeless and not (earlier and earlier.status == "completed")

    def _note_start(self, trial: Trial) -> None:
        run = self._writer.run
        if trial.number not in run.started and trial.number not in run.trials:
            self._writer.add(Started(trial.number, trial.point.params, trial.point.keys))

    def _show_finished(self, row: int) -> None:
        self._status.explorer.trial_finished(row_of(row, self.trials[row], self._writer.run))

    def _learn_from(self, trial: TrialRecord) -> None:
        self._search.searcher.tell(trial)
        if trial.status == "completed":
            self._budget.add_candidate()
            self._is_target_met |= self._rules.limits.is_target_met(trial.metrics)

    def _check_metrics(self, reported: Collection[str]) -> None:
        """Find a wrong name at the first evaluation that has metrics, and not hours later."""
        if self._are_metrics_checked or not reported:
            return
        self._are_metrics_checked = True
        self.objective = self.objective.checked(reported)
        if self._rules.reduction.reads_metric:
            require_metric("reduction_metric", self._rules.reduction.reduction_metric, reported)
        if self._rules.limits.target:
            require_metric("performance_target", self._rules.limits.target[0], reported)
        self._status.update(metric=self.objective.metric)

    def _update_plan(self) -> None:
        if not self._search.is_open_ended:
            self._status.update(planned=self._started + self.unrun)
        elif self._reason_to_stop():
            self._status.update(planned=self._started + len(self._pending))
        else:
            self._status.update()

    def _reason_to_stop(self) -> str | None:
        if self._is_target_met:
            return "The `performance_target` is met"
        if not self._budget.ends_search(self._dispatcher):
            return None
        has_passed = self._budget.has_passed()
        return "The `time_limit` has passed" if has_passed else "The time left is for `confirm`"
