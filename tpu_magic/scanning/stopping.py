"""When a scan ends before its last trial: out of time, after failures, or for an option."""

import time
from collections.abc import Sequence

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import listed
from tpu_magic.scanning.forecast import EVALUATIONS_IN_A_REFIT
from tpu_magic.scanning.options import Options
from tpu_magic.search.folds import CONFIRMING_EVALUATIONS
from tpu_magic.search.objective import require_metric, why_unranked
from tpu_magic.search.result_tables import metric_names, numeric_columns
from tpu_magic.search.space import Space
from tpu_magic.storage import Result, TrialRecord
from tpu_magic.storage.values import label

_FAILURES_BEFORE_GIVING_UP = 3
# How long failures that share a value may take, while the scan looks for a trial without it.
_PATIENCE_SECONDS, _PATIENCE_TRIALS = 20, 500
_SHARE_IN_FLIGHT = 0.5  # A share of the time left, since later trials may be slower.


class TimeBudget:
    """The search leaves time for the confirmation and the refit, but at most half of all."""

    def __init__(self, deadline: float | None, finalists: int, *, refits: bool = False) -> None:
        self._deadline, self._finalists, self._refits = deadline, finalists, refits
        self._half = 0.0 if deadline is None else max(0.0, deadline - time.time()) / 2
        self.candidates = 0  # The trials so far that could be finalists.
        self.in_flight = self._ended = 0
        self._first_start = self._last_end = 0.0

    def note_start(self) -> None:
        self._first_start = self._first_start or time.monotonic()
        self.in_flight += 1

    def note_end(self) -> None:
        self._last_end = time.monotonic()
        self.in_flight -= 1
        self._ended += 1

    def is_over(self, *, searching: bool) -> bool:
        """Whether the time is up for the search, or else for the confirmation."""
        return self._seconds_left(searching) <= 0

    def has_passed(self) -> bool:
        return self._deadline is not None and time.time() >= self._deadline

    def has_room(self, evaluations: int, *, searching: bool) -> bool:
        """Whether more evaluations may join a group without making all of it end late."""
        if self._deadline is None or not self.in_flight:
            return True
        if not self._ended:
            return False
        left = self._seconds_left(searching)
        return (self.in_flight + evaluations) * self._seconds_each() < left * _SHARE_IN_FLIGHT

    def _seconds_each(self) -> float:
        """The clock's time for an evaluation, however many run at once.

        Those that train together end together, so the time between two ends would say nothing.
        """
        return (self._last_end - self._first_start) / self._ended if self._ended else 0.0

    def _seconds_left(self, searching: bool) -> float:
        if self._deadline is None:
            return float("inf")
        confirms = searching and self.candidates > 1
        finalists = min(self._finalists, self.candidates) if confirms else 0
        evaluations = finalists * CONFIRMING_EVALUATIONS + self._refits * EVALUATIONS_IN_A_REFIT
        needed = evaluations * self._seconds_each()
        return self._deadline - min(self._half, needed) - time.time()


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


def check_against_results(options: Options, completed: Sequence[Result], has_folds: bool) -> None:
    """Refuse an option at the first evaluation that shows it to be wrong, and not hours later."""
    reported = metric_names(completed)
    objective, reduction, target = options.objective, options.reduction, options.limits.target
    if objective.is_metric_given or options.steering:
        require_metric("metric", objective.metric, reported)
    if reduction.reads_metric:
        require_metric("reduction_metric", reduction.reduction_metric, reported)
    if target:
        require_metric("performance_target", target[0], reported)
    columns = numeric_columns(reported, options.space.names_with_numbers(), has_spreads=has_folds)
    for constraint in objective.constraints:
        require_metric("constraints", constraint.column, columns)
    options.check_directions()
    _check_bare_number(options, completed[0])
    if cause := why_unranked(completed, objective.ranking):
        notify(cause)


def _check_bare_number(options: Options, result: Result) -> None:
    """A bare number is stored as 'val_loss', which in the epochs of `fit` is a real loss."""
    objective = options.objective
    is_misnamed = (
        result.is_unnamed and not objective.is_metric_given and objective.direction == "max"
    )
    reads_epochs = options.keep == "best" or (options.prune is not None and not result.reported)
    is_logged = any(objective.metric in curve for curve in (result.history, *result.curves))
    if is_misnamed and reads_epochs and is_logged:
        raise TpuMagicError(
            f"With `direction='max'`, {options.steering} would favour the epochs with the highest "
            "'val_loss'. Name the number that the model function returns as `fit` logs it, as in "
            "`metric='val_accuracy'`."
        )
