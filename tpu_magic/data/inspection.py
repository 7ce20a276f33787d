"""Looking through an array's values for NaN, and for integers that a narrower type would wrap."""

import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.data.arrays import dense, is_float, is_sparse

_SLAB_BYTES = 1 << 24


class _Findings(NamedTuple):
    has_nan: bool
    extremes: tuple[int, int]


# Of each large array, so that a scan reads it once and not in each trial.
_known: dict[int, _Findings] = {}


def warn_of_nan(array: Any, name: str) -> None:
    if is_float(array.dtype) and _findings(array).has_nan:
        notify(
            f"`{name}` contains NaN, which makes the loss NaN unless the model masks it. "
            "Fill in or remove those values."
        )


def refuse_wrapping(array: Any, name: str, target: np.dtype[Any], owner: str = "device") -> None:
    integers = array.dtype.kind in "iu" and target.kind in "iu"
    if not integers or np.can_cast(array.dtype, target):
        return
    limits = np.iinfo(target)
    for extreme in _findings(array).extremes:
        if not limits.min <= extreme <= limits.max:
            raise TpuMagicError(
                f"`{name}` holds {extreme}, which would wrap around in the {owner}'s {target}. "
                "Scale the values and convert them to floats, or number the distinct ones from 0."
            )


def slabs(array: Any) -> Iterator[NDArray[Any]]:
    """The array in pieces, so that a memory map is never in memory whole."""
    step = max(1, _SLAB_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    for start in range(0, array.shape[0], step):
        yield dense(array[start : start + step])


def _findings(array: Any) -> _Findings:
    if id(array) in _known:
        return _known[id(array)]
    values = array.data if is_sparse(array) else array
    has_nan, low, high = False, 0, 0
    for slab in slabs(values):
        if is_float(slab.dtype):
            has_nan = has_nan or bool(np.isnan(slab).any())
        else:
            low, high = min(low, int(slab.min(initial=0))), max(high, int(slab.max(initial=0)))
    found = _Findings(has_nan, (low, high))
    if values.nbytes > _SLAB_BYTES:
        _known[id(array)] = found
        weakref.finalize(array, _known.pop, id(array), None)
    return found
