"""The checks of `scan`'s options that must wait for results."""

from collections.abc import Collection, Sequence

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import listed
from tpu_magic.scanning.options import Options
from tpu_magic.scanning.view import SessionView
from tpu_magic.search.objective import require_metric, why_unranked
from tpu_magic.search.result_tables import metric_names, numeric_columns
from tpu_magic.storage import Result, TrialRecord
from tpu_magic.storage.unread import never_read

_FEW_VALUES = 10  # A function hardly branches on a parameter that has more.


class ResultChecks:
    def __init__(self, options: Options, view: SessionView, *, has_folds: bool) -> None:
        self.objective = options.objective  # It loses its direction if a bare number comes.
        self._options, self._view, self._has_folds = options, view, has_folds
        self._are_metrics_checked = self._are_unread_named = False

    def check(self, results: Sequence[Result]) -> None:
        """Refuse at the first evaluation that shows a fault, and not hours later."""
        completed = [result for result in results if result.status == "completed"]
        objective = self.objective.given(completed)
        if not completed or (self._are_metrics_checked and objective == self.objective):
            return
        if objective != self.objective:
            self._view.update(direction=objective.direction)
        self._are_metrics_checked, self.objective = True, objective
        _check_names(self._options, metric_names(completed), has_folds=self._has_folds)
        self._options.check_directions(objective)
        _check_bare_number(self._options, completed[0])
        if cause := why_unranked(completed, objective.ranking):
            notify(cause)

    def name_unread(self, trials: Collection[TrialRecord], *, is_final: bool) -> None:
        """Once the others' values have been tried, as a parameter may be read with only one."""
        is_due = is_final or len(trials).bit_count() == 1  # Ever more seldom, as it reads them all.
        if self._are_unread_named or not is_due:
            return
        space = self._options.space
        if not (unread := sorted(filter(space.varies, never_read(trials)))):
            return
        tried = {pair for trial in trials for pair in trial.keys.items()}
        if is_final or all(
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


def _check_names(options: Options, reported: Collection[str], *, has_folds: bool) -> None:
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
