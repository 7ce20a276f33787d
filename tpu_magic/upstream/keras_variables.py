"""The arrays inside Keras's variables, without the checks and casts of `value` and `assign`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_VALUE = PrivateName("keras.Variable", "_value", speeds_up="direct access to variables")
_SERIAL_NAME = PrivateName("tensorflow.Variable", "_unique_id", speeds_up="shared traces")


def values_of(variables: Sequence[Any]) -> list[Any]:
    if variables and _VALUE.of(variables[0]) is None:
        return [variable.value for variable in variables]
    return [variable._value for variable in variables]


def set_values(variables: Sequence[Any], values: Iterable[Any]) -> None:
    """Each value must have its variable's shape, type and sharding."""
    is_direct = bool(variables) and _VALUE.of(variables[0]) is not None
    for variable, value in zip(variables, values, strict=True):
        if is_direct:
            variable._value = value
        else:
            variable.assign(value)


def serial_name(tensorflow_variable: Any) -> str | None:
    """The name by which Keras's optimizers refer to a variable on TensorFlow."""
    return _SERIAL_NAME.of(tensorflow_variable)


def can_defer_values() -> bool:
    """Whether a variable keeps its array where `deferring_values` expects it."""
    variable = keras.Variable(np.zeros((), "float32"), name="probe")
    return _VALUE.of(variable) is not None and _VALUE.name in vars(variable)


def held_value(variable: Any) -> Any:
    """The variable's array, or None while that is deferred."""
    return vars(variable).get(_VALUE.name)


def defer_value(variable: Any) -> None:
    vars(variable).pop(_VALUE.name, None)


@contextmanager
def deferring_values(fetch: Callable[[Any], Any]) -> Iterator[None]:
    """For a block, a variable whose array is deferred gets it from `fetch` when it is read."""

    class Deferred:
        # Without `__set__`, Python asks this only where the variable has no array of its own.
        def __get__(self, variable: Any, kind: type) -> Any:
            if variable is None:
                return self
            value = vars(variable)[_VALUE.name] = fetch(variable)
            return value

    def state_to_copy(variable: Any) -> dict[str, Any]:
        return vars(variable) | {_VALUE.name: _VALUE.of(variable)}

    of_backend = keras.Variable.__bases__[0]
    with (
        patched(of_backend, _VALUE.name, Deferred()),
        patched(of_backend, "__getstate__", state_to_copy),
    ):
        yield
