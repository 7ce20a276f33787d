"""The search: ask for a point, run its evaluations, store the trial, and tell the searcher."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, inform, listed, notify
from tpu_magic.scanning.plan import Pending, ResumePlan
from tpu_magic.scanning.trial_loop import NO_PRUNER, Future, Job, Loop
from tpu_magic.search.confirmation import SAME_RESULT, ranking_of, repeats_are_copies
from tpu_magic.search.seams import Searcher
from tpu_magic.search.space import GrowingSpace, Space
from tpu_magic.storage import EvaluationRecord, Place, Result, TrialEnd, TrialRecord, TrialStart
from tpu_magic.storage.trials import never_read
from tpu_magic.storage.values import label

_FAILURES_BEFORE_GIVING_UP = 3
# How long failures that share a value may take, while the scan looks for a trial without it.
_PATIENCE_SECONDS, _PATIENCE_TRIALS = 20, 500


class Search:
    """Runs the trials that the plan has pending, and then those that the searcher finds."""

    def __init__(self, plan: ResumePlan, searcher: Searcher, loop: Loop) -> None:
        options = loop.options
        self._options, self._plan, self._searcher, self._loop = options, plan, searcher, loop
        self._has_folds = len(plan.places) > 1  # Or repeats.
        self._pruner = options.pruner(has_folds=self._has_folds)
        self._view, self._run, self._is_checked = loop.view, loop.run, False
        is_patient = options.sampler is not None and options.sampler.expects_failures
        self._failures = EarlyFailures(options.space, any_worked=is_patient or bool(plan.reused))
        self._pending, self._running = deque(plan.pending), set[int]()
        self._numbers = plan.free_numbers()
        self._points = len(plan.points)  # How many the scan has so far.
        # So many of a trial's evaluations are judged before the others start.
        self._probes = 0 if options.prune is None else 1
        self._waits: Counter[str | None] = Counter()  # Why each trial had to start alone.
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
        self._loop.work_through(self._jobs())
        self._failures.give_up()
        while self._review_verdicts():
            self._loop.work_through(self._jobs())
        trials = self._run.shown_trials()
        if unread := sorted(filter(self._options.space.varies, never_read(trials))):
            notify(
                f"No trial has read {listed([f'`{name}`' for name in unread])} from its `params`, "
                "so the values make no difference. Use them in the model function, or remove them."
            )
        for pending in self._pending:  # Their turn did not come, so their old rows stand.
            if pending.number in self._run.trials:
                self._view.show_trial(self._run.trials[pending.number])
        self._update_plan()
        if self.unrun and not self._options.is_open_ended:
            self._say_why_it_stopped()
        if failed := sum(trial.status == "failed" for trial in trials):
            notify(
                f"{failed:,} of {counted(len(trials), 'trial')} failed: see the `error` "
                "column of the result's `data`, or type `failed` in the explorer's filter. Pass "
                "`retry=True` to run those again."
            )

    def restore_models(self) -> None:
        """Train the best trials again if their models are gone, as after another ranking."""
        run, options, restored = self._run, self._options, set[int]()
        count = options.keep_models or max(1, options.finalists)
        while not self._loop.budget.has_passed():  # On other devices, the scores may move.
            lacking = [
                self._plan.again(trial)
                for trial in ranking_of(run).contenders(run.shown_trials())[:count]
                if trial.number not in restored and any(map(run.misses_model, trial.evaluations))
            ]
            if not lacking:
                return
            inform(f"Training {len(lacking):,} of the best trials again, for their models.")
            restored |= {each.number for each in lacking}
            self._loop.work_through(map(self._run_trial, lacking))
            for each in lacking:
                if error := self._run.trials[each.number].error:
                    row = self._view.rows[each.number]
                    notify(f"Trial {row} did not complete this time, and cannot win: {error}")

    def _jobs(self) -> Iterator[Job | None]:
        while True:
            reason_to_wait = self._options.reason_to_wait(self._searcher.needs_results)
            may_start = self._has_time_for_another() and not (reason_to_wait and self._running)
            if may_start and (pending := self._ask()):
                self._waits[reason_to_wait] += 1
                yield self._run_and_review(pending)
            else:
                yield None

    def _ask(self) -> Pending | None:
        if self._pending:
            return self._pending.popleft()
        if (point := self._searcher.ask()) is None:
            return None
        self._points += 1
        return Pending(next(self._numbers), point)

    def _run_trial(self, pending: Pending) -> Job:
        """A trial's life, from the point that `_ask` gave to its stored row.

        Its evaluations may end in any order, but count in their own, so that speed changes nothing.
        """
        loop, options, places = self._loop, self._options, self._plan.places
        number, params = pending.number, pending.point.params
        row = self._view.rows.setdefault(number, len(self._view.rows))
        pruner = self._pruner if pending.may_be_pruned else NO_PRUNER
        submit = partial(loop.submit, TrialStart(number, params, pending.point.keys), "search")
        self._running.add(number)
        pruner.start(number, pending.evaluations.get((0, 0)))
        loop.view.explorer.trial_started(row, params)

        futures: dict[Place, Future] = {}
        counted: list[EvaluationRecord] = []
        is_pruned = has_copies = False
        for place in places:
            self._check(counted[-1:])
            for wanted in places[: self._probes] if len(counted) < self._probes else places:
                if wanted not in pending.evaluations and wanted not in futures:
                    heading = str(params) if options.print_params and not futures else ""
                    futures[wanted] = submit(wanted, wanted[0], pruner=pruner, heading=heading)
            counted.append(pending.evaluations.get(place) or (yield from futures[place].wait()))
            if counted[-1].status != "completed":
                break
            is_pruned = pruner.after_fold(number, counted) and place != places[-1]
            has_copies = repeats_are_copies(counted)
            if is_pruned or has_copies:
                break
        exception = futures[place].exception if place in futures else None
        yield from loop.cancel(futures.values())

        finished = TrialEnd(
            number=number,
            evaluations=[list(each.place) for each in counted],
            is_mean=self._has_folds,
            is_pruned=is_pruned,
            ended=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        loop.writer.add(finished)
        trial = self._run.trials[number]
        pruner.finish(trial)
        self._running.remove(number)

        self._view.show_trial(trial)
        if has_copies:
            notify(f"{SAME_RESULT} Such a trial's remaining `repeats` are left out.")
            self._probes = self._probes or len(counted)
        self._failures.note(row, trial, exception)
        self._check([trial])
        self._tell(trial)
        self._update_plan()
        loop.keeper.add([trial], self._options.ranking)
        left = len(self._running) + (1 if options.is_open_ended else self.unrun)
        loop.keeper.check_room(left, len(places))

    def _run_and_review(self, pending: Pending) -> Job:
        """Under a `time_limit`, a review at the end of the search might come too late."""
        yield from self._run_trial(pending)
        trial = self._run.trials[pending.number]
        is_out = trial.status != "pruned" and not self._options.ranking.can_win(trial)
        if is_out and self._options.limits.deadline is not None:
            self._review_verdicts()

    def _tell(self, trial: TrialRecord) -> None:
        self._searcher.tell(trial)
        if trial.status == "completed" and not self._options.ranking.broken(trial):
            self._loop.budget.candidates += 1
            self._is_target_met |= self._options.limits.is_target_met(trial.metrics)

    def _take_in_stored(self) -> None:
        plan = self._plan
        self._check(plan.known)
        for trial in plan.reused:
            self._tell(trial)
        judged_anew = {pending.number for pending in plan.pending if pending.may_be_pruned}
        for trial in plan.known:
            if trial.number not in judged_anew:
                self._pruner.remember(trial)
        self._update_plan()
        if self._options.limits.deadline is not None:
            self._review_verdicts()
        self._loop.keeper.add(plan.reused, self._options.ranking)

    def _review_verdicts(self) -> bool:
        """Have the trials finish that should not have been pruned. Whether there are any."""
        if self._is_target_met:
            return False
        under_way = self._running | {pending.number for pending in self._pending}
        overturned = self._pruner.overturned(self._run.shown_trials())
        again = [self._plan.again(trial) for trial in overturned if trial.number not in under_way]
        self._pending += again
        if again:
            inform("Some pruned trials run again, as too few of the trials that beat them can win.")
        return bool(again)

    def _is_over(self) -> bool:
        evaluations = len(self._plan.places)
        return self._is_target_met or self._loop.budget.is_over(evaluations, searching=True)

    def _has_time_for_another(self) -> bool:
        # On workers, trials in flight do not slow each other down.
        return not self._is_over() and (
            self._options.has_workers
            or self._loop.budget.has_room(len(self._plan.places), searching=True)
        )

    def _check(self, results: Sequence[Result]) -> None:
        """The options against the first results, and again if a bare number hides the direction."""
        options = self._options
        completed = [result for result in results if result.status == "completed"]
        options.note_bare_numbers(completed)
        if options.ranking.direction != self._view.session.direction:
            self._is_checked = False
            self._view.update(direction=options.ranking.direction)
        if completed and not self._is_checked:
            self._is_checked = True
            options.check_against(completed, has_folds=self._has_folds)

    def _update_plan(self) -> None:
        if isinstance(self._options.space, GrowingSpace):
            self._view.follow(self._options.space)
        if not self._options.is_open_ended:
            self._view.update(planned=self._points + self._searcher.remaining)
        elif self._is_over():
            self._view.update(planned=self._points)
        else:
            self._view.update()

    def _say_why_it_stopped(self) -> None:
        if self._is_target_met:
            cause = "The `performance_target` is met"
        elif self._loop.budget.has_passed():
            cause = "The `time_limit` has passed"
        else:
            cause = f"The time left is for `{'confirm' if self._options.finalists else 'refit'}`"
        self._view.remark(
            f"{cause}, with {counted(self.unrun, 'trial')} not run.",
            stopped_by="performance_target" if self._is_target_met else "time_limit",
        )


class EarlyFailures:
    """Raises the first trial's error where the fault is in the function, and not in a value."""

    def __init__(self, space: Space, *, any_worked: bool) -> None:
        self._space = space
        self._any_worked = any_worked
        self._failures: dict[int, tuple[TrialRecord, BaseException | None]] = {}  # By row.

    def note(self, row: int, trial: TrialRecord, exception: BaseException | None) -> None:
        self._any_worked |= trial.status != "failed"
        if not self._any_worked:
            self._failures[row] = trial, exception
            failed = [failure for failure, _ in self._failures.values()]
            seconds = sum(failure.duration for failure in failed)
            is_patient = seconds < _PATIENCE_SECONDS and len(failed) < _PATIENCE_TRIALS
            if not (is_patient and self._shared_values(failed)):
                self.give_up(at_least=_FAILURES_BEFORE_GIVING_UP)

    def give_up(self, at_least: int = 1) -> None:
        failures = self._failures
        if self._any_worked or not all(row in failures for row in range(at_least)):
            return
        first, exception = failures[0]
        which = f"The first {len(failures)} trials all" if len(failures) > 1 else "The only trial"
        message = f"{which} failed, so the scan stops with the error of {label(first.params)}."
        if len(failures) > 1 and (shared := self._shared_values([t for t, _ in failures.values()])):
            message += f" All have {listed(shared)}: if that is the cause, correct or remove it."
        notify(message)
        raise exception or TpuMagicError(f"{first.error}\n{first.traceback or ''}")

    def _shared_values(self, failed: Sequence[TrialRecord]) -> list[str]:
        return [
            f"{name}={label(failed[0].params[name])}"
            for name, key in failed[0].keys.items()
            if self._space.varies(name) and all(trial.keys.get(name) == key for trial in failed)
        ]
