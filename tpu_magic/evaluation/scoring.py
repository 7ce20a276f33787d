"""From what a model function returned to the metrics and the history of its row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import keras

from tpu_magic.common.errors import TpuMagicError, UnsoundScan
from tpu_magic.common.notices import notify
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.curves import (
    Curve,
    History,
    Logs,
    as_numbers,
    digests_of,
    has_diverged,
    history_of,
    validated,
)
from tpu_magic.evaluation.fits import Fits
from tpu_magic.search.result_tables import OWN_COLUMNS
from tpu_magic.search.talos_adapter import unpack_return

# The entries of a returned dict that Talos takes for something other than a metric.
_HISTORY_KEYS = ("history", "_history")
_PREDICTION_KEYS = ("predictions", "_preds")


@dataclass
class Returned:
    """What a model function returned."""

    metrics: Logs
    history: History
    model: Any
    own: set[str]  # The metrics that it gave as single numbers, and not as the end of a series.
    is_unnamed: bool = False

    @classmethod
    def read(cls, returned: Any, metric: str) -> "Returned":
        """A bare number gets the name `metric`."""
        if _is_number(returned):
            returned = returned, None
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        if is_pair and _is_number(returned[0]):
            return cls({metric: float(returned[0])}, {}, returned[1], {metric}, is_unnamed=True)
        own: set[str] = set()
        if is_pair:
            returned = _with_single_numbers(returned[0]), returned[1]
        elif isinstance(returned, dict):
            returned = _without_arrays(returned)
            own = set(returned.get("metrics") or returned)
        metrics, history, model = unpack_return(returned)
        if clashes := sorted(metrics.keys() & OWN_COLUMNS):
            raise TpuMagicError(f"The table has its own column {clashes[0]!r}. Rename that metric.")
        return cls(metrics, history, model, own)

    def continue_history(self, curve: Curve) -> list[str]:
        """Give each series that `fit` logged the epochs of all fits of its model.

        Returns the names of the metrics that are Keras's. All others are the function's own.
        """
        of_fits, whole = [history_of(fit.epochs) for fit in curve.fits], curve.history()
        # Of an earlier fit only the whole counts: a single score may be the function's own choice.
        known = [one for one in of_fits[:-1] if one and one.items() <= self.history.items()]
        known += [*of_fits[-1:], whole]
        names = [n for n, own in self.history.items() if any(one.get(n) == own for one in known)]
        self.history |= {name: whole[name] for name in names}
        logged = [name for name in names if name not in self.own]
        self.metrics |= {name: whole[name][-1] for name in logged}
        return logged


def settle(returned: Returned, context: EvaluationContext, fits: Fits, held_out: int) -> bool:
    """Make Keras's scores the returned model's, on the held-out rows. False if it diverged."""
    model, metric = returned.model, context.setup.metric
    curve = fits.curve_of(model)
    logged = returned.continue_history(curve) if curve else []
    if context.has_diverged or has_diverged(returned.metrics):
        return False
    if curve and curve.epochs:
        kept = _scores_of_weights(model, curve, context, is_fitted=fits.has_fitted(model))
        context.note_kept(kept)
        if not context.evaluation.refit:  # Its scores are not kept.
            _check_ranking(context, curve, returned, held_out)
            _describe(returned, logged, kept, metric)
            if curve is context.last_curve:
                returned.metrics = fits.held_out.honest(returned.metrics, logged, metric, model)
    return True


def _scores_of_weights(
    model: Any, curve: Curve, context: EvaluationContext, *, is_fitted: bool
) -> Logs | None:
    """The scores of the epoch that ended with the model's weights, or else of a validation.

    None where they have changed since `fit`, and cannot be validated.
    """
    if not isinstance(model, keras.Model):
        return curve.kept
    if scores := curve.scores_of(digests_of(model)):
        return scores
    arguments = context.validation if curve is context.last_curve else None
    if arguments and (scores := validated(model, arguments)):
        return curve.completed(scores)
    is_another = not is_fitted and [tuple(w.shape) for w in model.weights] != curve.shapes
    return curve.kept if is_another else None  # Such as a decoder, which has no score of its own.


def _describe(returned: Returned, logged: list[str], kept: Logs | None, metric: str) -> None:
    """Replace Keras's scores of the last epoch by `kept`, those of the weights returned."""
    if kept is not None:
        returned.metrics |= {name: kept.get(name, math.nan) for name in logged}
        return
    stale = [name for name in logged if name.startswith("val_")]
    if metric in stale:
        raise UnsoundScan(
            "The model function changes the weights after `fit`, and Keras cannot validate them, "
            f"so {metric!r} would not be their score. Score the model in the function, and return "
            f"that, as in `return {{{metric!r}: score, 'model': model}}`."
        )
    for name in stale:
        del returned.metrics[name]
        logged.remove(name)


def _check_ranking(context: EvaluationContext, curve: Curve, returned: Returned, rows: int) -> None:
    """Refuse a score that is one fold's of the function's own loop. The scan held out `rows`."""
    metric = context.setup.metric
    if metric not in returned.metrics:
        return
    is_expected = context.setup.is_keep_asked or metric not in returned.own
    if context.setup.keep == "best" and is_expected and metric not in curve.history():
        notify(
            f"`fit` does not log {metric!r} in its epochs, so the trials keep their last "
            "epoch in spite of `keep='best'`. Compute it in a Keras metric or a callback."
        )
    alike = [one for one in context.curves if one.shapes == curve.shapes]
    if len(alike) < 2:
        return
    is_one_of_folds = len({one.validation_sample for one in alike}) > 1 and any(
        one.validation_rows != rows and returned.metrics[metric] in one.history().get(metric, ())
        for one in alike
    )
    series = returned.history.get(metric, [])
    is_list_of_folds = len(series) == len(alike) and metric not in curve.history()
    if is_one_of_folds or (is_list_of_folds and metric not in returned.own):
        raise UnsoundScan(
            f"The model function fits several models alike, as for folds, and its {metric!r} is "
            "that of one alone. Pass `cv=5` and fit one model in the function, or return the mean "
            "of the folds."
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()


def _with_single_numbers(holder: Any) -> Any:
    """A history in which a metric with a value for each class has become several."""
    history = getattr(holder, "history", holder)
    if not isinstance(history, dict) or not any(map(_has_arrays, history.values())):
        return holder
    flat: dict[str, Any] = {}
    for name, series in history.items():
        if _has_arrays(series):
            flat |= history_of([as_numbers({name: value}, history) for value in series])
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
            flat |= as_numbers({name: value}, returned)
        else:
            flat[name] = value
    return flat


def _has_arrays(series: Any) -> bool:
    return isinstance(series, list) and any(map(_is_array, series))


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0
