"""How `EarlyStopping` and its kin tell whether a score has improved."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np

from tpu_magic.common.patching import wrapped
from tpu_magic.upstream.names import PrivateName, is_tested

_IS_IMPROVEMENT = PrivateName(
    "keras.callbacks.EarlyStopping", "_is_improvement", speeds_up="comparing scores on the host"
)
# Beyond these, a device may take a number for zero, or NumPy warns of an overflow.
_LEAST, _MOST = 1e-37, 1e38


def comparing_on_host(kind: type[np.floating]) -> AbstractContextManager[None]:
    """Keras sends both floats to a device to compare them. `kind` is the type they get there."""
    on_host = {keras.ops.less: operator.lt, keras.ops.greater: operator.gt}

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        def is_improvement(callback: Any, monitor_value: Any, reference_value: Any) -> Any:
            if type(monitor_value) is float and (compare := on_host.get(callback.monitor_op)):
                pair = monitor_value - callback.min_delta, reference_value
                if all(type(n) is float and (n == 0 or _LEAST < abs(n) < _MOST) for n in pair):
                    return compare(*map(kind, pair))
            return method(callback, monitor_value, reference_value)

        return is_improvement

    owner = keras.callbacks.EarlyStopping.__bases__[0]
    if not (is_tested("keras") and _IS_IMPROVEMENT.of(owner)):
        return nullcontext()
    return wrapped(owner, _IS_IMPROVEMENT.name, wrap)
