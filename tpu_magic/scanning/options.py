"""Checking `scan`'s options, before anything is connected, written or trained."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral, Real
from typing import Any

import numpy as np

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify

MOST_TRIALS = 100_000
REPLACED_OPTIONS = {
    "resume": "Running the same scan again resumes it.",
    "experiment_dir": "Pass `directory=`.",
    "objective": "Pass `metric=` and `direction=`.",
}


def require_one_of(option: str, value: Any, allowed: Collection[str], also: str = "") -> None:
    if not isinstance(value, str) or value not in allowed:
        names = ", ".join(map(repr, allowed))
        raise TpuMagicError(f"`{option}` is {value!r}. Pass one of {names}{also}.")


def require_switches(**switches: Any) -> None:
    """The text "False" is true to Python."""
    for option, value in switches.items():
        if not isinstance(value, Integral | np.bool_):
            raise TpuMagicError(f"`{option}` is {value!r}. Pass True or False.")


def checked_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise TpuMagicError(f"`seed` is {seed!r}. Pass a whole number of 0 or more, or None.")
    return int(seed)


@dataclass(frozen=True)
class Limits:
    """Talos's limits on which trials run."""

    # As in Talos, a float is a share of the grid and an int is a number of trials.
    sample: float | int | None = None
    random_method: str = "uniform_mersenne"
    allows: Callable[[dict[str, Any]], bool] | None = None
    deadline: float | None = None
    target: tuple[str, float, bool] | None = None

    @classmethod
    def asked(
        cls, *, fraction: Any, rounds: Any, method: str, boolean: Any, time: Any, target: Any
    ) -> "Limits":
        if boolean is not None and not callable(boolean):
            raise TpuMagicError(
                f"`boolean_limit` is {boolean!r}. Pass a function of the parameters, such as "
                "`lambda p: p['units'] * p['layers'] < 500`."
            )
        return cls(_sample(fraction, rounds), method, boolean, _deadline(time), _target(target))

    def count(self, grid_size: int | None) -> int:
        """How many points are drawn, before `boolean_limit` has its say."""
        if isinstance(self.sample, int):
            return min(self.sample, grid_size or self.sample)
        if grid_size is None:
            raise TpuMagicError(
                "A continuous range has no end of points. Pass `round_limit=` to say how many "
                "trials to run."
            )
        count = grid_size if self.sample is None else int(grid_size * self.sample)
        if count < 1:
            raise TpuMagicError(
                f"`fraction_limit={self.sample}` of a grid of {grid_size:,} leaves no trial. "
                "Raise it, or pass `round_limit=`."
            )
        return min(count, grid_size)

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
        notify(f"As in Talos, the whole number in `fraction_limit={fraction}` counts trials.")
        return int(fraction)
    return float(fraction)


def _deadline(limit: Any) -> float | None:
    if limit is None:
        return None
    try:
        return datetime.strptime(limit, "%Y-%m-%d %H:%M").timestamp()
    except (TypeError, ValueError):
        raise TpuMagicError(
            f"`time_limit` is {limit!r}. Pass the time after which no trial starts, on this "
            f"machine's clock, where it is now '{datetime.now():%Y-%m-%d %H:%M}'."
        ) from None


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
