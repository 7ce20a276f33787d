"""The checks of `scan`'s options that must wait for a result."""

from collections.abc import Collection

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.scanning.options import Options
from tpu_magic.search.objective import require_metric
from tpu_magic.search.table import numeric_columns
from tpu_magic.storage import Result


def check_names(options: Options, reported: Collection[str], *, has_folds: bool) -> None:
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


def check_bare_number(options: Options, result: Result) -> None:
    """It is stored as 'val_loss', which in the epochs of `fit` is a real loss."""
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
