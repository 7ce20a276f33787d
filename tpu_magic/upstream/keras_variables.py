"""The arrays inside Keras's variables, without the checks and casts of `value` and `assign`."""

from collections.abc import Iterable, Sequence
from typing import Any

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
