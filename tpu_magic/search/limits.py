"""The limits on which trials run, and for how long."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify

MOST_TRIALS = 100_000
_TALOS_TIME = "%Y-%m-%d %H:%M"


class Limits:
    """Talos's limits, checked."""

    def __init__(
        self, *, fraction: Any, rounds: Any, method: str, boolean: Any, time: Any, target: Any
    ) -> None:
        if boolean is not None and not callable(boolean):
            raise TpuMagicError(
                f"`boolean_limit` is {boolean!r}. Pass a function of the parameters, such as "
                "`lambda p: p['units'] * p['layers'] < 500`."
            )
        # As in Talos, a float is a share of the grid and an int is a number of trials.
        self.sample, self.random_method = _sample(fraction, rounds), method
        self.allows: Callable[[dict[str, Any]], bool] | None = boolean
        self.deadline, self.target = _deadline(time), _target(target)

    def is_open_ended(self, grid_size: int | None) -> bool:
        """Whether only the clock ends a sampler's search."""
        is_endless = grid_size is None or grid_size > MOST_TRIALS
        return is_endless and self.sample is None and self.deadline is not None

    def count(self, grid_size: int | None) -> int:
        """How many points are drawn, before `boolean_limit` has its say."""
        if isinstance(self.sample, int):
            return min(self.sample, grid_size or self.sample)
        if grid_size is None:
            raise TpuMagicError(
                "A continuous range has no end of points. Pass `round_limit=` to say how many "
                "trials to run, or `time_limit=` to say for how long."
            )
        count = grid_size if self.sample is None else int(grid_size * self.sample)
        if count < 1:
            raise TpuMagicError(
                f"`fraction_limit={self.sample}` of a grid of {grid_size:,} leaves no trial. "
                "Raise it, or pass `round_limit=`."
            )
        return min(count, grid_size)

    def admits(self, params: Mapping[str, Any]) -> bool:
        """Whether `boolean_limit` allows them."""
        return self.allows is None or bool(self.allows(dict(params)))

    def is_target_met(self, metrics: Mapping[str, float]) -> bool:
        if self.target is None or self.target[0] not in metrics:
            return False
        name, threshold, lower_is_better = self.target
        return metrics[name] <= threshold if lower_is_better else metrics[name] >= threshold


def too_many_trials(count: int) -> TpuMagicError:
    return TpuMagicError(
        f"This scan plans {count:,} trials, and the most is {MOST_TRIALS:,}. Limit it with "
        "`round_limit=`, `fraction_limit=` or `boolean_limit=`, or list fewer values. "
        "`search='tpe'` makes the most of a small `round_limit`."
    )


def _sample(fraction: Any, rounds: Any) -> float | int | None:
    if fraction is None:
        return None if rounds is None else positive_integer("round_limit", rounds)
    if not isinstance(fraction, Real) or not 0 < float(fraction) < float("inf"):
        raise TpuMagicError(f"`fraction_limit` is {fraction!r}. Pass a share, such as 0.1.")
    if rounds is not None:
        notify("`round_limit` is not used: as in Talos, `fraction_limit` takes its place.")
    if isinstance(fraction, Integral):
        inform(f"As in Talos, the whole number in `fraction_limit={fraction}` counts trials.")
        return int(fraction)
    return float(fraction)


def _deadline(limit: Any) -> float | None:
    if limit is None:
        return None
    moment = limit
    if isinstance(limit, str):
        with suppress(ValueError, OverflowError):
            # Without a unit, pandas would read a number as nanoseconds.
            is_duration = re.search("[a-zA-Z]", limit)
            moment = pd.Timedelta(limit) if is_duration else datetime.strptime(limit, _TALOS_TIME)
    if moment is not pd.NaT:
        if isinstance(moment, datetime):
            return datetime.timestamp(moment)  # pandas's own would read a plain time as UTC.
        if isinstance(moment, timedelta) and moment > timedelta(0):
            return time.time() + moment.total_seconds()
    raise TpuMagicError(
        f"`time_limit` is {limit!r}. Pass a duration, such as '90m' or '2h', or a time on this "
        f"machine's clock, where it is now '{datetime.now():{_TALOS_TIME}}'."
    )


def _target(target: Any) -> tuple[str, float, bool] | None:
    match target:
        case None:
            return None
        case [str(name), Real() as threshold, bool() | np.bool_() as lower_is_better]:
            return name, float(threshold), bool(lower_is_better)
    raise TpuMagicError(
        f"`performance_target` is {target!r}. Pass [metric, threshold, lower is better], such as "
        "['val_accuracy', 0.95, False]."
    )
