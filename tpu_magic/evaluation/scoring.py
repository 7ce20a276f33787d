"""From what a model function returned to the metrics and the history of its row."""

import math
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import keras

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import Curve, History, Logs, as_numbers, digests_of, history_of
from tpu_magic.search.table import OWN_COLUMNS
from tpu_magic.search.talos_adapter import unpack_return

_USE_CV = "Pass `cv=5` and fit one model in the function, or return the mean of the folds."
# The entries of a returned dict that Talos takes for something other than a metric.
_HISTORY_KEYS = ("history", "_history")
_PREDICTION_KEYS = ("predictions", "_preds")


def read_return(returned: Any, metric: str) -> tuple[Logs, History, Any]:
    """The metrics, the history and the model."""
    if _is_number(returned):
        returned = returned, None
    if isinstance(returned, tuple) and len(returned) == 2:
        first, model = returned
        if _is_number(first):
            _explain_a_bare_number(metric)
            returned = {"metrics": {metric: float(first)}, "model": model}
        else:
            returned = _with_single_numbers(first), model
    elif isinstance(returned, dict):
        returned = _without_arrays(returned)
    metrics, history, model = unpack_return(returned)
    if clashes := sorted(metrics.keys() & OWN_COLUMNS):
        raise TpuMagicError(f"The table has its own column {clashes[0]!r}. Rename that metric.")
    return metrics, history, model


def continued(metrics: Logs, history: History, curve: Curve) -> tuple[Logs, History]:
    """Where `history` is that of one `fit`, the metrics and history of all fits of its model."""
    of_fits = [history_of(fit.epochs) for fit in curve.fits]
    # Of an earlier fit only the whole counts: a single score may be the function's own choice.
    returned = [one for one in of_fits[:-1] if one and one.items() <= history.items()]
    returned += of_fits[-1:]
    whole = {
        name: series
        for name, series in curve.history().items()
        if any(name in one and one[name] == history.get(name) for one in returned)
    }
    last = {name: whole[name][-1] for name in whole if metrics.get(name) == history[name][-1]}
    return metrics | last, history | whole


def describing(model: Any, metrics: Logs, curve: Curve) -> Logs:
    """`metrics`, with those of the last epoch replaced by those of the weights in `model`."""
    last = {name: series[-1] for name, series in curve.history().items()}
    # A value that `fit` did not log is the function's own, such as a test score or a mean.
    logged = [name for name, value in metrics.items() if last.get(name) == value]
    kept = _scores_of(model, curve) if logged and isinstance(model, keras.Model) else curve.kept
    if not logged or kept is curve.epochs[-1]:
        return metrics
    return metrics | {name: kept.get(name, math.nan) for name in logged}


def check_rows(context: EvaluationContext, fold: Arguments, metrics: Logs) -> None:
    """Give notice if the score that ranks a fold is from other rows than those it holds out."""
    setup, curve = context.setup, context.last_curve
    has_folds = bool(setup.splits.folds) and setup.splits.data.val_split is None
    if not has_folds or not curve or not curve.validation or not setup.metric.startswith("val_"):
        return
    # Other rows may serve early stopping, if the function then scores the fold's itself.
    is_logged = metrics.get(setup.metric) in curve.history().get(setup.metric, ())
    if is_logged and curve.validation.is_other_than(fold):
        source = "`validation_split`" if curve.validation.is_split else "its `validation_data`"
        notify(
            f"The model function's {setup.metric!r} comes from {source}, and not from the rows "
            "that `cv` holds out for it. Pass `validation_data=(x_val, y_val)` to `fit`, with "
            "the function's own arguments."
        )


def check_ranking(
    context: EvaluationContext, curve: Curve | None, metrics: Logs, history: History
) -> None:
    """Give notice where the metric that ranks the trials is not what it seems."""
    metric = context.setup.metric
    if metric not in metrics:
        return
    logged, series = curve.history().get(metric, []) if curve else [], history.get(metric, [])
    if context.setup.keep == "best" and not logged:
        notify(
            f"`fit` does not log {metric!r} in its epochs, so the trials keep their last "
            "epoch in spite of `keep='best'`. Compute it in a Keras metric or a callback."
        )
    if curve is None:
        return
    alike = Counter(str(one.shapes) for one in context.curves if metric in one.history())
    if alike[str(curve.shapes)] > 1 and metrics[metric] in logged:
        notify(
            f"The model function fits several models alike, as for folds, and its {metric!r} is "
            f"that of one alone. {_USE_CV}"
        )
    elif len(series) > 1 and not logged and not _follows_epochs(len(series), context):
        notify(
            f"The history has {len(series)} values of {metric!r}, which are not one for each "
            f"epoch, and only the last ranks the trial. Are they folds? {_USE_CV}"
        )


def _scores_of(model: keras.Model, curve: Curve) -> Logs:
    if scores := curve.scores_of(digests_of(model)):
        return scores
    if [tuple(weight.shape) for weight in model.weights] != curve.shapes:
        return curve.kept  # It is not the model that was fitted, and has no scores of its own.
    if validated := curve.validation and as_numbers(curve.validation.scores(model)):
        return curve.completed(validated)
    notify(
        "The model function changes the weights after `fit`, and they cannot be validated, so its "
        "row has the scores from before. Score the model in the function, and return that."
    )
    return curve.kept


def _follows_epochs(count: int, context: EvaluationContext) -> bool:
    """Whether a series of that length has a value for each epoch, or for each `fit` of a model."""
    curves = context.curves
    if len(curves) == count:
        return False
    lengths = [len(fit.epochs) for curve in curves for fit in curve.fits]
    return count in (*lengths, *(c.epoch_count for c in curves), *(len(c.fits) for c in curves))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()


def _explain_a_bare_number(metric: str) -> None:
    if metric == "val_loss":
        notify(
            "The model function returns one number, which is stored as 'val_loss': the lowest "
            "wins. If it is something else, name it, as in `metric='auc', direction='max'`."
        )


def _with_single_numbers(holder: Any) -> Any:
    """A history in which a metric with a value for each class has become several."""
    history = getattr(holder, "history", holder)
    if not isinstance(history, dict) or not any(map(_has_arrays, history.values())):
        return holder
    flat: dict[str, Any] = {}
    for name, series in history.items():
        if _has_arrays(series):
            flat |= history_of([as_numbers({name: value}) for value in series])
        else:
            flat[name] = series
    return flat


def _without_arrays(returned: Mapping[Any, Any]) -> dict[Any, Any]:
    flat = {}
    for name, value in returned.items():
        if name in _HISTORY_KEYS:
            flat[name] = _with_single_numbers(value)
        elif name == "metrics" and isinstance(value, dict):
            flat[name] = _without_arrays(value)
        elif _is_array(value) and name not in _PREDICTION_KEYS and not str(name).startswith("_"):
            flat |= as_numbers({name: value})
        else:
            flat[name] = value
    return flat


def _has_arrays(series: Any) -> bool:
    return isinstance(series, list) and any(map(_is_array, series))


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0
