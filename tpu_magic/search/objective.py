"""The metric that ranks trials, and which way is better."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.storage import Ranking

_LOWER_IS_BETTER = re.compile(
    r"loss|error|entropy|hinge|divergence|poisson|log_?cosh|perplexity|false_(posi|nega)tives"
    r"|(^|_)(mae|mse|rmse|mape|msle|rmsle|rmae|kld|fp|fn)(_|$)"
)
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|precision|recall|sensitivity|specificity|similarity|true_(posi|nega)tives|matthews"
    r"|(^|_)(acc|auc|f1|f1score|fbeta|f_beta|r2|iou|io_u|dice|psnr|ssim|tp|tn)(_|$)"
)
_DIRECTIONS = {"min": "min", "minimize": "min", "max": "max", "maximize": "max"}


def infer_direction(metric: str) -> str | None:
    if _LOWER_IS_BETTER.search(metric.lower()):
        return "min"
    return "max" if _HIGHER_IS_BETTER.search(metric.lower()) else None


@dataclass(frozen=True)
class Objective:
    metric: str = "val_loss"
    direction: str = "min"
    # Whether the user left the metric open, and whether the direction is only a placeholder.
    is_default: bool = False
    is_guess: bool = False

    @classmethod
    def asked(cls, metric: str | None, direction: str | None, *, steers: bool) -> "Objective":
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
        return cls(name, known or "min", metric is None and not steers, known is None)

    def checked(self, reported: Collection[str]) -> "Objective":
        """The objective for trials that report these metrics."""
        if self.is_default and self.metric not in reported and "loss" in reported:
            notify("The trials report no `val_loss`, so they are ranked by their training `loss`.")
            return Objective("loss", self.direction)
        require_metric("metric", self.metric, reported)
        if self.is_guess:
            raise _no_direction(self.metric)
        return Objective(self.metric, self.direction)

    @property
    def ranking(self) -> Ranking:
        """By the search's own scores."""
        return Ranking(self.metric, self.direction)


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
