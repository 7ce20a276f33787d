"""Sending a user's function to workers, and naming the variable that keeps it from going."""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from tpu_magic.cluster import own_modules
from tpu_magic.cluster.session import import_ray
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.connection import Runtime, current_runtime
from tpu_magic.identity.reach import reach
from tpu_magic.upstream.ray_pickling import set_globals_to_send

LIMIT_BYTES = 100_000_000


@dataclass(frozen=True)
class PackedFunction:
    """A function with all that it captures, the data that goes with it, and Keras's settings.

    They are one pickle, so an object that several of them hold is still one object on a worker.
    """

    content: bytes
    buffers: list[pickle.PickleBuffer]  # The data's arrays. Ray keeps one copy on each node.

    def load(self) -> tuple[Callable[..., Any], Any]:
        """In a worker: the function and the data, with the caller's settings of Keras applied."""
        import keras

        load = pickle.Unpickler(io.BytesIO(self.content), buffers=self.buffers).load
        try:
            _, registered, settings = load()
            for key, value in registered.items():
                package, _, name = key.partition(">")
                if name:
                    keras.saving.register_keras_serializable(package, name)(value)
                else:
                    keras.saving.get_custom_objects()[key] = value
            if settings is not None:
                settings.apply()
            (_, function, _), data = load(), load()
        except ImportError as error:
            raise TpuMagicError(
                f"A worker cannot import `{error.name}`, which the function needs. Install it on "
                "every node, or move what it defines into the notebook or the main script."
            ) from error
        return function, data


def pack_function(
    function: Callable[..., Any], argument: str, values: object = None, data: object = None
) -> PackedFunction:
    """Pack `function`, whose name in the user's call is `argument`, or refuse it.

    `data` arrives with read-only arrays, except for those that the function or `values` hold.
    """
    import_ray()
    _refuse_obstacle(function, f"`{argument}`")
    rehearsal = _pickler()(_ByteCounter())
    rehearsal.dump((function, values, data))
    registered, settings = _keras_globals(rehearsal.imported)
    rehearsal.dump((registered, settings))
    for module in rehearsal.used:  # The list grows on the way.
        _refuse_obstacle(module, f"The module `{module.__name__}`, which `{argument}` uses,")
        rehearsal.dump(module)
    if rehearsal.keras_objects:
        from tpu_magic.cluster.keras_objects import refuse_sharing

        refuse_sharing(rehearsal.keras_objects, {id(v): n for n, v in reach(function).objects})

    file, is_data = io.BytesIO(), False
    buffers: list[pickle.PickleBuffer] = []
    pickler = _pickler()(file, lambda buffer: buffers.append(buffer) if is_data else True)
    scopes = list(map(own_modules.GlobalsOf, rehearsal.imported))
    for module, scope in zip(rehearsal.imported, scopes, strict=True):
        set_globals_to_send(pickler, module, scope)
    # In this order, since rebuilding a model runs the user's code, under Keras's settings.
    pickler.dump((scopes, registered, settings))
    pickler.dump((rehearsal.used, function, values))
    is_data = True
    pickler.dump(data)
    return PackedFunction(file.getvalue(), buffers)


def refuse_unpicklable(value: object, subject: str, cure: str) -> None:
    pickler = _pickler()(_ByteCounter())
    try:
        pickler.dump(value)
    except Exception as error:  # Whatever some class's __reduce__ chooses to raise.
        raise TpuMagicError(
            f"{subject} cannot be sent to workers, because it cannot be pickled ({error}). {cure}"
        ) from error


def _keras_globals(imported: Iterable[ModuleType]) -> tuple[dict[str, Any], object]:
    """The user's registered objects and Keras's settings, if Keras is imported."""
    if (keras := sys.modules.get("keras")) is None:
        return {}, None
    from tpu_magic.backends.settings import Settings

    # A class arrives without its decorator's side effect, and would be saved under another name.
    registered = {
        name: value
        for name, value in keras.saving.get_custom_objects().items()
        if _home_of(value) in (None, *imported)
    }
    settings = Settings.current()
    cure = "Remove it from Keras's custom objects, and register it inside the function."
    for name, value in (registered | settings.of_thread).items():
        refuse_unpicklable(value, f"`{name}`", cure)
    return registered, settings


def _home_of(value: Any) -> ModuleType | None:
    """The module whose import defines a function or class. None for a notebook's or a local one."""
    if "<" in getattr(value, "__qualname__", "<an instance>") or value.__module__ == "__main__":
        return None
    return sys.modules.get(value.__module__)


@functools.cache
def _pickler() -> Any:
    class Pickler(import_ray().cloudpickle.CloudPickler):  # type: ignore[misc]
        """Cloudpickle's, with rules for the connection, the user's modules and Keras's objects."""

        def __init__(self, file: Any, buffer_callback: Any = None) -> None:
            super().__init__(file, 5, buffer_callback)
            self.imported: dict[ModuleType, None] = {}  # The user's modules that a worker imports.
            self.used: list[ModuleType] = []  # The user's modules that travel whole.
            self.keras_objects: list[Any] = []

        def reducer_override(self, value: Any) -> Any:
            if (runtime := current_runtime()) is not None:  # A worker has devices of its own.
                if value is runtime:
                    return _workers_runtime, ()
                if value is runtime.strategy:
                    return getattr, (runtime, "strategy")
            if own_modules.is_own_module(value):
                self.imported[value] = None
                self._use([value])
                return own_modules.reduce_module(value)
            if isinstance(value, type | FunctionType | own_modules.CachedFunction):
                return self._reduce_code(value)
            if "keras" in sys.modules:
                from tpu_magic.cluster import keras_objects

                if keras_objects.has_state(value):
                    self.keras_objects.append(value)
                return keras_objects.reduce(value)
            return NotImplemented

        def _reduce_code(self, value: Any) -> Any:
            home = _home_of(value)
            is_own = home is not None and own_modules.is_own_module(home)
            if isinstance(value, own_modules.CachedFunction):
                is_a_librarys = home is not None and not is_own
                return NotImplemented if is_a_librarys else own_modules.reduce_cached(value)
            if home is not None and is_own:
                self.imported[home] = None
                reduced = own_modules.reduce_by_value(self, value, home)
            else:
                reduced = super().reducer_override(value)
            if isinstance(value, FunctionType) and reduced is not NotImplemented:
                self._use(own_modules.modules_used_by(value))
            return reduced

        def _use(self, modules: list[ModuleType]) -> None:
            self.used.extend(module for module in modules if module not in self.used)

    return Pickler


def _workers_runtime() -> Runtime:
    if (runtime := current_runtime()) is None:
        raise TpuMagicError(
            "The function uses the notebook's `strategy`, which these workers do not have. "
            "Remove it: they place the model on their devices themselves."
        )
    return runtime


class _ByteCounter:
    """A file that only counts the bytes that are written to it."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def _obstacle(value: object) -> str | None:
    """Why `value` cannot be sent, or None if it can."""
    counter = _ByteCounter()
    pickler = _pickler()(counter)
    try:
        pickler.dump(value)
    except Exception as error:  # Whatever some class's __reduce__ chooses to raise.
        return (
            f"cannot be pickled ({error}). Create it inside the function, so that each worker "
            "makes its own."
        )
    if counter.size > LIMIT_BYTES:
        return (
            f"takes {counter.size / 1e6:,.0f} MB; the limit is {LIMIT_BYTES / 1e6:.0f} MB. Pass "
            "data as `x` and `y`, which are sent once, or load it inside the function."
        )
    return None


def _refuse_obstacle(holder: object, subject: str) -> None:
    """Refuse what cannot be sent, and name the innermost variable that is the cause."""
    if (obstacle := _obstacle(holder)) is None:
        return
    rehearsal = _pickler()(_ByteCounter())
    with suppress(Exception):
        rehearsal.dump(holder)
    suspects = reach(holder).objects[:0:-1] if callable(holder) else []
    for module in reversed(rehearsal.used):
        suspects += [(f"{module.__name__}.{n}", v) for n, v in own_modules.members(module).items()]
    # Plain values first: code may be at fault only for referring back to its holder.
    suspects.sort(key=lambda pair: callable(pair[1]) or isinstance(pair[1], ModuleType))
    found = (f"It captures `{name}`, which {why}" for name, v in suspects if (why := _obstacle(v)))
    cause = next(found, f"With all that it captures, it {obstacle}")
    if rehearsal.used:
        cause += (
            " A module of yours travels whole, unless `from MODULE import NAME`, outside the "
            "function, takes only what is needed."
        )
    raise TpuMagicError(f"{subject} cannot be sent to workers. {cause}")
