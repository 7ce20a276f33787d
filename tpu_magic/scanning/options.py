"""Checking `scan`'s options, before anything is connected, written or trained."""

from numbers import Integral
from typing import Any, Literal

import numpy as np

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify

REPLACED_OPTIONS = {
    "resume": "Running the same scan again resumes it.",
    "experiment_dir": "Pass `directory=`.",
    "objective": "Pass `metric=` and `direction=`.",
    "n_trials": "Pass `round_limit=`.",
    "max_trials": "Pass `round_limit=`.",
    "n_iter": "Pass `round_limit=`.",
    "timeout": "Pass `time_limit=`, such as `time_limit='2h'`.",
    "shuffle": "`val_split` always shuffles. For a split of your own, pass `cv=` or `x_val=`.",
    "n_jobs": "Pass `workers=`.",
    "sampler": "Pass `search=`.",
    "pruner": "Pass `prune=`.",
    "folds": "Pass `cv=`.",
    "n_splits": "Pass `cv=`.",
    "executions_per_trial": "Pass `repeats=`.",
    "random_state": "Pass `seed=`.",
}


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


def optional_count(option: str, value: Any, most: int | None = None) -> int | None:
    if value is None:
        return None
    count = positive_integer(option, value)
    if most is not None and count > most:
        raise TpuMagicError(f"`{option}` is {value!r}, and the most is {most:,}. Pass 5, say.")
    return count


def checked_width(together: Any) -> int | Literal["auto"]:
    if isinstance(together, str) and together == "auto":
        return "auto"
    try:
        return positive_integer("together", together)
    except TpuMagicError:
        raise TpuMagicError(
            f"`together` is {together!r}. Pass 'auto', a width such as 8, or 1 to turn it off."
        ) from None


def saves_models(save_weights: Any, save_models: Any) -> bool:
    for option, value in {"save_weights": save_weights, "save_models": save_models}.items():
        if isinstance(value, str) and value:
            notify(
                f"`{option}={value!r}` counts as True, so every trial's model is saved. To keep "
                "only the best, pass `keep_models=1`."
            )
    return bool(save_weights or save_models)
