"""Windows over a time series, as views of it."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from tpu_magic.common.arguments import positive_integer, refusing_unknown_options
from tpu_magic.common.errors import TpuMagicError, UnsoundScan
from tpu_magic.common.words import counted
from tpu_magic.data.overlap import is_shuffled_subset


@refusing_unknown_options()
def windows(
    series: ArrayLike, length: int, *, horizon: int = 1, stride: int = 1
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Cut `series` into inputs of `length` steps, each with the step `horizon` after its last.

    Length 2 gives `[t, t+1] -> t+2`, and with `horizon=3` it gives `[t, t+1] -> t+4`. A window
    starts every `stride` steps. Time is the first axis: a series of shape `(steps, features)`
    gives `x` of `(windows, length, features)` and `y` of `(windows, features)`.

    Both are read-only views of the series, so they take no memory of their own.
    """
    length = positive_integer("length", length)
    horizon = positive_integer("horizon", horizon)
    stride = positive_integer("stride", stride)
    steps = _as_steps(series)
    if len(steps) < length + horizon:
        raise TpuMagicError(
            f"The series has {counted(len(steps), 'step')}, and a window of length {length} with "
            f"horizon {horizon} needs {length + horizon}. Pass a longer series, with time on its "
            "first axis, or a shorter `length`."
        )
    if is_shuffled_subset(steps):
        raise UnsoundScan(
            "`windows` got rows that the scan has shuffled, so they are no series any more. Pass "
            "the scan `cv=TimeSeriesSplit(3)`, or with `groups` a `GroupKFold`, which keep the "
            "order. Or pass the series' later part as `x_val` and `y_val`."
        )
    x = np.moveaxis(sliding_window_view(steps[:-horizon], length, axis=0), -1, 1)[::stride]
    y = steps[length + horizon - 1 :: stride]
    y.flags.writeable = False
    return x, y


def _as_steps(series: ArrayLike) -> NDArray[Any]:
    if np.ma.is_masked(series):
        raise TpuMagicError("The series has masked values. Fill them first, with `.filled(...)`.")
    try:
        steps = np.asarray(series)
    except ValueError:
        raise TpuMagicError(
            "The steps of the series differ in shape. Pass an array of shape (steps,) or "
            "(steps, features)."
        ) from None
    if steps.ndim == 0:
        raise TpuMagicError(
            f"The series is a {type(series).__name__}. Pass an array, list or pandas object with "
            "time on its first axis."
        )
    if steps.dtype.kind in "biuf":
        return steps
    # A table that mixes bool, nullable and float columns arrives as objects.
    if steps.dtype == object and all(
        isinstance(value, int | float | np.number | np.bool_) for value in steps.flat
    ):
        return steps.astype(float)
    raise TpuMagicError(
        "The series holds values that are not real numbers, such as dates, text or None. "
        "Pass only its numeric columns, with missing values filled in."
    )
