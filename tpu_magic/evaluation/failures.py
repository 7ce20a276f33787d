"""The outcome of an evaluation whose model function raised an exception."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from tpu_magic.common.hints import hint_for
from tpu_magic.evaluation.context import EvaluationContext, TrialStopped
from tpu_magic.evaluation.curves import History
from tpu_magic.evaluation.runner import Outcome
from tpu_magic.storage import Result

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)
_LONGEST_CHAIN = 20


def divergence(history: History) -> Outcome:
    # No metrics: a finite accuracy beside a NaN loss could win in Talos's own commands.
    error = "The loss became NaN or infinite."
    return Outcome(Result(status="diverged", history=history, error=error))


def outcome_of_error(error: Exception, context: EvaluationContext) -> Outcome:
    history = context.last_curve.history() if context.last_curve else {}
    if context.has_diverged:  # Code after `fit` often chokes on NaN predictions.
        return divergence(history)
    if isinstance(error, TrialStopped):
        return _pruned(context, history, "pruner")
    optuna = sys.modules.get("optuna")
    if optuna is not None and isinstance(error, optuna.TrialPruned):
        return _pruned(
            context, history, "function", f"The model function pruned it. {error}".strip()
        )
    summary = "\n".join(filter(None, [f"{type(error).__name__}: {error}", hint_for(error)]))
    result = Result(status="failed", history=history, error=summary, traceback=_traceback(error))
    # The frames hold the model, and after an out-of-memory error the next trial needs its room.
    for link in _chain(error):
        traceback.clear_frames(link.__traceback__)
    return Outcome(result, exception=_full_disk(error) or error)


def _pruned(
    context: EvaluationContext,
    history: History,
    by: Literal["pruner", "function"],
    error: str | None = None,
) -> Outcome:
    metrics = dict(context.last_curve.kept) if context.last_curve else {}
    if context.reported:
        metrics.setdefault(context.setup.metric, context.reported[-1][1])
    return Outcome(
        Result(status="pruned", pruned_by=by, metrics=metrics, history=history, error=error)
    )


def _traceback(error: Exception) -> str:
    """From the model function on."""
    frames, ours = error.__traceback__, Path(__file__).parent
    while frames and frames.tb_next and Path(frames.tb_frame.f_code.co_filename).parent == ours:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _full_disk(error: Exception) -> OSError | None:
    """HDF5 fails again as it closes the file, with a RuntimeError that only quotes the number."""
    for link in _chain(error):
        quoted = re.search(r"\berrno = (\d+)", str(link))
        number = int(quoted[1]) if quoted else getattr(link, "errno", None)
        if number in _DISK_IS_FULL:
            full = OSError(number, os.strerror(number))
            full.__cause__ = error
            return full
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
