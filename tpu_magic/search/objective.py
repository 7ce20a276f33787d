"""The metric that ranks trials, and which way is better."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.storage import Constraint, Ranking
from tpu_magic.storage.ranking import infer_direction

_DIRECTIONS = {"min": "min", "minimize": "min", "max": "max", "maximize": "max"}


@dataclass(frozen=True)
class Objective:
    metric: str = "val_loss"
    direction: str = "min"
    # Whether the user left the metric open, and whether the direction is only a placeholder.
    is_default: bool = False
    is_guess: bool = False
    constraints: tuple[Constraint, ...] = ()

    @classmethod
    def asked(
        cls, metric: str | None, direction: str | None, constraints: Any, *, steers: bool
    ) -> "Objective":
        """`steers` says that the objective is used before the first trial has finished."""
        if metric is not None and not isinstance(metric, str):
            raise TpuMagicError(f"`metric` is {metric!r}. Pass its name, such as 'val_accuracy'.")
        if direction not in (None, *_DIRECTIONS):
            raise TpuMagicError(f"`direction` is {direction!r}. Pass 'min' or 'max'.")
        name = metric or "val_loss"
        known = _DIRECTIONS[direction] if direction else infer_direction(name)
        if known is None and steers:
            raise _no_direction(name)
        # An odd name is more often a slip than a new metric: wait until the real ones are known.
        is_default = metric is None and not steers
        return cls(name, known or "min", is_default, known is None, _parsed(constraints))

    def checked(self, reported: Collection[str]) -> "Objective":
        """The objective for trials that report these metrics."""
        if self.is_default and self.metric not in reported and "loss" in reported:
            notify("The trials report no `val_loss`, so they are ranked by their training `loss`.")
            return replace(self, metric="loss", is_default=False)
        require_metric("metric", self.metric, reported)
        if self.is_guess:
            raise _no_direction(self.metric)
        return replace(self, is_default=False)

    @property
    def ranking(self) -> Ranking:
        """By the search's own scores."""
        return Ranking(self.metric, self.direction, constraints=self.constraints)


def _parsed(constraints: Any) -> tuple[Constraint, ...]:
    texts = [constraints] if isinstance(constraints, str) else constraints
    try:
        return tuple(map(Constraint.parse, () if texts is None else texts))
    except (TypeError, ValueError):
        raise TpuMagicError(
            f"`constraints` is {constraints!r:.100}. Pass a list of texts that each have a column, "
            "one of <, <=, >, >=, == and !=, and a number, such as ['val_recall >= 0.9']."
        ) from None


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


def _no_direction(metric: str) -> TpuMagicError:
    return TpuMagicError(
        f"The name {metric!r} does not tell whether lower or higher is better. "
        "Pass `direction='min'` or `direction='max'`."
    )
