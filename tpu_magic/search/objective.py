"""The metric that ranks trials, and which way is better."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.search.result_tables import metric_names
from tpu_magic.storage import Constraint, Ranking, Result
from tpu_magic.storage.ranking import infer_direction

_DIRECTIONS = {"min": "min", "minimize": "min", "max": "max", "maximize": "max"}


def checked_ranking(metric: str | None, direction: str | None, constraints: Any) -> Ranking:
    """The ranking that `scan`'s options of these names ask for."""
    if metric is not None and not isinstance(metric, str):
        raise TpuMagicError(f"`metric` is {metric!r}. Pass its name, such as 'val_accuracy'.")
    if direction not in (None, *_DIRECTIONS):
        raise TpuMagicError(f"`direction` is {direction!r}. Pass 'min' or 'max'.")
    texts = [constraints] if isinstance(constraints, str) else constraints
    try:
        parsed = tuple(map(Constraint.parse, () if texts is None else texts))
    except (TypeError, ValueError):
        raise TpuMagicError(
            f"`constraints` is {constraints!r:.100}. Pass a list of texts that each have a column, "
            "one of <, <=, >, >=, == and !=, and a number, such as ['val_recall >= 0.9']."
        ) from None
    name = metric or "val_loss"
    known = _DIRECTIONS[direction] if direction else infer_direction(name)
    return Ranking(name, known, constraints=parsed)


def lower_is_better(ranking: Ranking, option: str, metric: str, said: bool | None) -> bool:
    """For one of Talos's options, which have a direction of their own. None if it gave none."""
    direction = ranking.direction if metric == ranking.metric else infer_direction(metric)
    if direction is None and said is None:
        raise TpuMagicError(
            f"{option} must know which way is better for {metric!r}. If lower is, pass "
            f"`minimize_loss=True`, and if higher is, `metric={metric!r}, direction='max'`."
        )
    if direction and said is not None and said != (direction == "min"):
        which, theirs = ("lower", "min") if said else ("higher", "max")
        raise TpuMagicError(
            f"{option} says that a {which} {metric!r} is better, and the scan takes it for "
            f"worse. Correct that, or pass `metric={metric!r}, direction={theirs!r}`."
        )
    return direction == "min" if said is None else said


def why_unranked(results: Sequence[Result], ranking: Ranking) -> str | None:
    """A sentence, if the scan must be told what is better before it names a winner."""
    completed = [result for result in results if result.status == "completed"]
    reported = metric_names(completed)
    if reported and ranking.metric not in reported:
        cause = (
            f"the trials report {', '.join(sorted(reported))}, and no {ranking.metric!r}. That "
            "needs `validation_data=(x_val, y_val)` in `fit`. Or pass `metric=` with one of those."
        )
    elif reported and ranking.direction is None:
        is_bare = completed[0].is_unnamed and infer_direction(ranking.metric) is not None
        cause = unknown_direction(ranking.metric, is_bare=is_bare)
    else:
        return None
    return f"No trial wins yet, because {cause} Nothing will train again."


def unknown_direction(metric: str, *, is_bare: bool) -> str:
    if is_bare:
        return (
            "the model function returns a bare number. Name it, as in `metric='val_accuracy'`, or "
            "pass `direction='min'` or `direction='max'`."
        )
    return (
        f"the name {metric!r} does not tell whether lower or higher is better. Pass "
        "`direction='min'` or `direction='max'`."
    )


def require_metric(option: str, name: str, reported: Collection[str]) -> None:
    if name in reported:
        return
    nearest = get_close_matches(name, list(reported), n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    if name.startswith("val_") and not any(metric.startswith("val_") for metric in reported):
        hint = "Validation metrics need `validation_data=(x_val, y_val)` in `fit`. "
    raise TpuMagicError(
        f"`{option}` names {name!r}, but the trials report {', '.join(sorted(reported))}. "
        f"{hint}Finished trials are kept."
    )
