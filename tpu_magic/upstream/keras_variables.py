"""The arrays inside Keras's variables, where they start from, and the masks on its tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import keras
import numpy as np

from tpu_magic.common.patching import patched, wrapped
from tpu_magic.upstream.names import PrivateName

_VALUE = PrivateName("keras.Variable", "_value", speeds_up="direct access to variables")
_SERIAL_NAME = PrivateName("tensorflow.Variable", "_unique_id", speeds_up="shared traces")
_SCOPE = PrivateName("keras.src.backend.common.stateless_scope", "get_stateless_scope")
_GET_MASK = PrivateName("keras.src.backend.common.masking", "get_keras_mask")
_SET_MASK = PrivateName("keras.src.backend.common.masking", "set_keras_mask")
_SPEED_UP = "quick initialisers"
_RANDOM = PrivateName("keras.src.initializers.random_initializers", "random", _SPEED_UP)
_OPS = PrivateName("keras.src.initializers.constant_initializers", "ops", _SPEED_UP)
_FUNCTIONS = {_RANDOM: ("uniform", "normal", "truncated_normal"), _OPS: ("zeros", "ones")}


def stateless_scope() -> Any:
    """The innermost open `keras.StatelessScope`, or None."""
    return _SCOPE.get()()


def keeping_mask(function: Callable[[Any], Any], tensor: Any) -> Any:
    """`function(tensor)`. If the tensor has a mask, that goes through the function too."""
    result = function(tensor)
    if (mask := _GET_MASK.get()(tensor)) is not None:
        _SET_MASK.get()(result, keras.tree.map_structure(function, mask))
    return result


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


class _KeepingItsType(np.ndarray):
    """Keras passes a `dtype` of None, which JAX's arrays ignore and NumPy 2.1 takes for float64."""

    def __array__(self, dtype: Any = None, /, **options: Any) -> Any:
        return np.asarray(self, dtype)


@contextmanager
def deferring_values(fetch: Callable[[Any], Any], on_host: Callable[[Any], Any]) -> Iterator[None]:
    """For a block, a variable whose array is deferred gets it from `fetch` when it is read.

    A reader that wants it in NumPy or as a float gets it from `on_host`.
    """

    class Deferred:
        # Without `__set__`, Python asks this only where the variable has no array of its own.
        def __get__(self, variable: Any, kind: type) -> Any:
            if variable is None:
                return self
            value = vars(variable)[_VALUE.name] = fetch(variable)
            return value

    def state_to_copy(variable: Any) -> dict[str, Any]:
        return vars(variable) | {_VALUE.name: _VALUE.of(variable)}

    def reading_on_host(method: Callable[..., Any]) -> Callable[..., Any]:
        def read(variable: Any, *arguments: Any, **options: Any) -> Any:
            if _VALUE.name in vars(variable):
                return method(variable, *arguments, **options)
            # Keras's own method still decides, for a scope may hold another value or type.
            vars(variable)[_VALUE.name] = on_host(variable).view(_KeepingItsType)
            try:
                return method(variable, *arguments, **options)
            finally:
                defer_value(variable)

        return read

    of_backend = keras.Variable.__bases__[0]
    with (
        patched(of_backend, _VALUE.name, Deferred()),
        patched(of_backend, "__getstate__", state_to_copy),
        wrapped(of_backend, "__array__", reading_on_host),
        wrapped(of_backend, "__float__", reading_on_host),
    ):
        yield


@contextmanager
def initializing_with(draw: Callable[..., Any], fill: Callable[..., Any]) -> Iterator[None]:
    """For a block, the initialisers alone call these, with Keras's own function first."""

    def stand_in(ours: Callable[..., Any], names: tuple[str, ...], module: ModuleType) -> object:
        functions = {name: partial(ours, getattr(module, name)) for name in names}
        return SimpleNamespace(**vars(module) | functions)

    with ExitStack() as stack:
        for private, ours in ((_RANDOM, draw), (_OPS, fill)):
            if private.get():
                wrap = partial(stand_in, ours, _FUNCTIONS[private])
                stack.enter_context(wrapped(import_module(private.home), private.name, wrap))
        yield
