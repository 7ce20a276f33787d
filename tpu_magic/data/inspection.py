"""Looking through an array's values for NaN, and for integers that a narrower type would wrap."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.data.arrays import SLAB_BYTES, is_float, is_sparse, slabs


class _Findings(NamedTuple):
    has_nan: bool
    extremes: tuple[int, int]


# Of each large array, so that a scan reads it once and not in each trial. A finding that would
# be reported is checked again, because the user may have mended the array in place.
_known: dict[int, _Findings] = {}


def warn_of_nan(array: Any, name: str) -> None:
    if _has_nan(array):
        notify(
            f"`{name}` contains NaN, which makes the loss NaN unless the model masks it. "
            "Fill in or remove those values."
        )


def refuse_nan_labels(array: Any, name: str) -> None:
    if _has_nan(array):
        raise TpuMagicError(
            f"`{name}` contains NaN, which a sparse categorical loss would take for a class. "
            "Remove those rows, or fill in a number and pass that to the loss as `ignore_class`."
        )


def _has_nan(array: Any) -> bool:
    return is_float(array.dtype) and _findings(array, lambda found: found.has_nan).has_nan


def refuse_wrapping(array: Any, name: str, target: np.dtype[Any], owner: str = "device") -> None:
    integers = array.dtype.kind in "iu" and target.kind in "iu"
    if not integers or np.can_cast(array.dtype, target):
        return
    limits = np.iinfo(target)

    def wrapping(found: _Findings) -> list[int]:
        return [extreme for extreme in found.extremes if not limits.min <= extreme <= limits.max]

    if extremes := wrapping(_findings(array, wrapping)):
        raise TpuMagicError(
            f"`{name}` holds {extremes[0]}, which would wrap around in the {owner}'s {target}. "
            "Scale the values and convert them to floats, or number the distinct ones from 0."
        )


def _findings(array: Any, is_fault: Callable[[_Findings], object]) -> _Findings:
    known = _known.get(id(array))
    if known is not None and not is_fault(known):
        return known
    values = array.data if is_sparse(array) else array
    has_nan, low, high = False, 0, 0
    for slab in slabs(values):
        if is_float(slab.dtype):
            has_nan = has_nan or bool(np.isnan(slab).any())
        else:
            low, high = min(low, int(slab.min(initial=0))), max(high, int(slab.max(initial=0)))
    found = _Findings(has_nan, (low, high))
    if values.nbytes > SLAB_BYTES:
        _known[id(array)] = found
        if known is None:
            weakref.finalize(array, _known.pop, id(array), None)
    return found
