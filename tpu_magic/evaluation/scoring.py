"""From what a model function returned or raised to its evaluation's result."""

import errno
import math
import os
import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import keras
from talos.backends import normalise_result

from tpu_magic.common.errors import TpuMagicError, UnsoundScan
from tpu_magic.common.notices import notify
from tpu_magic.common.spellings import hint_for
from tpu_magic.evaluation.context import EvaluationContext, TrialStopped
from tpu_magic.evaluation.curves import (
    Curve,
    History,
    as_numbers,
    digests_of,
    has_diverged,
    validated,
)
from tpu_magic.evaluation.fits import Fits
from tpu_magic.evaluation.runner import Outcome
from tpu_magic.search.result_tables import OWN_COLUMNS
from tpu_magic.storage import Result
from tpu_magic.storage.records import Logs, history_of

# The entries of a returned dict that Talos takes for something other than a metric.
_HISTORY_KEYS = ("history", "_history")
_PREDICTION_KEYS = ("predictions", "_preds")
_LONGEST_CHAIN = 20  # Of exceptions that caused each other.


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
        try:
            result = normalise_result(returned)
        except TypeError as error:
            cause = "" if "SFD" in str(error) else f" ({error})"  # A term that users do not know.
            raise TpuMagicError(
                f"The model function returned a {type(returned).__name__} that Talos cannot "
                f"read{cause}. End it with `return history, model`."
            ) from None
        metrics = {name: float(value) for name, value in result["metrics"].items()}
        history = {name: list(map(float, values)) for name, values in result["history"].items()}
        if not metrics:
            raise TpuMagicError("The model function returned no metrics. Train at least one epoch.")
        if clashes := sorted(metrics.keys() & OWN_COLUMNS):
            raise TpuMagicError(f"The table has its own column {clashes[0]!r}. Rename that metric.")
        return cls(metrics, history, result["model"], own)

    def continue_history(self, curve: Curve) -> list[str]:
        """Give each series that `fit` logged the epochs of all fits of its model.

        Returns the names of the metrics that are Keras's. All others are the function's own.
        """
        of_fits = [history_of(list(map(as_numbers, fit.epochs))) for fit in curve.fits]
        whole = curve.history()
        # Of an earlier fit only the whole counts: a single score may be the function's own choice.
        known = [one for one in of_fits[:-1] if one and one.items() <= self.history.items()]
        known += [*of_fits[-1:], whole]
        names = [n for n, own in self.history.items() if any(one.get(n) == own for one in known)]
        self.history |= {name: whole[name] for name in names}
        logged = [name for name in names if name not in self.own]
        self.metrics |= {name: whole[name][-1] for name in logged}
        return logged


def result_of(returned: Returned, context: EvaluationContext, fits: Fits, held_out: int) -> Result:
    """Makes Keras's scores those of the returned model, on the `held_out` rows of the scan."""
    model, metric = returned.model, context.setup.metric
    curve = fits.curve_of(model) or context.last_curve
    logged = returned.continue_history(curve) if curve else []
    if context.has_diverged or has_diverged(returned.metrics):
        return _diverged(returned.history)
    if curve and curve.epochs:
        kept = _scores_of_weights(model, curve, context, is_fitted=bool(fits.curve_of(model)))
        curve.mark_kept(kept)
        if not context.evaluation.refit:  # Its scores are not kept.
            _check_ranking(context, curve, returned, held_out)
            _describe(returned, logged, kept, metric)
            if curve is context.last_curve:
                returned.metrics = fits.held_out.honest(returned.metrics, logged, metric, model)
    return Result(
        status="pruned" if context.is_pruned else "completed",
        pruned_by="pruner" if context.is_pruned else None,
        metrics=returned.metrics,
        history=returned.history,
        is_unnamed=returned.is_unnamed,
    )


def outcome_of_error(error: Exception, context: EvaluationContext) -> Outcome:
    curve = context.last_curve
    history, metrics = (curve.history(), dict(curve.kept)) if curve else ({}, {})
    if context.has_diverged:  # Code after `fit` often chokes on NaN predictions.
        return Outcome(_diverged(history))
    if context.reported:
        metrics.setdefault(context.setup.metric, context.reported[-1][1])
    pruned = Result(status="pruned", pruned_by="pruner", metrics=metrics, history=history)
    if isinstance(error, TrialStopped):
        return Outcome(pruned)
    if (optuna := sys.modules.get("optuna")) and isinstance(error, optuna.TrialPruned):
        reason = f"The model function pruned it. {error}".strip()
        return Outcome(replace(pruned, pruned_by="function", error=reason))
    summary = "\n".join(filter(None, [f"{type(error).__name__}: {error}", hint_for(error)]))
    result = Result(status="failed", history=history, error=summary, traceback=_traceback(error))
    return Outcome(result, exception=_released(error))


def _diverged(history: History) -> Result:
    # No metrics: a finite accuracy beside a NaN loss could win in Talos's own commands.
    return Result(status="diverged", history=history, error="The loss became NaN or infinite.")


def _traceback(error: Exception) -> str:
    """From the model function on."""
    frames, ours = error.__traceback__, Path(__file__).parent
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).parent == ours:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _released(error: Exception) -> Exception:
    """The error without its frames' variables, or a full disk's error if that was its cause."""
    found = error
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is None:
            break
        # The frames hold the model, and after an out-of-memory error the next trial needs its room.
        traceback.clear_frames(link.__traceback__)
        # HDF5 fails again as it closes the file, with a RuntimeError that only quotes the number.
        quoted = re.search(r"\berrno = (\d+)", str(link))
        number = int(quoted[1]) if quoted else getattr(link, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT):
            found = OSError(number, os.strerror(number))
            found.__cause__ = error
        link = link.__cause__ or link.__context__
    return found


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
    if not isinstance(history, dict):
        return holder
    flat: dict[str, Any] = {}
    for name, series in history.items():
        if isinstance(series, list) and any(map(_is_array, series)):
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


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0
