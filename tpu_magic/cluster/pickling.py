"""Sending a user's function to workers, and naming the variable that keeps it from going."""

import dataclasses
import dis
import functools
import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from tpu_magic.cluster.own_modules import RELOAD, Correction, corrections
from tpu_magic.cluster.session import import_ray
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.connection import Runtime, current_runtime
from tpu_magic.identity.provenance import PLAIN
from tpu_magic.identity.reach import Reach, reach

LIMIT_BYTES = 100_000_000
_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME")


def pack_function(
    function: Callable[..., Any], argument: str, beside: object = None, data: object = None
) -> bytes:
    """`function` with all that it captures, as bytes. `argument` is its name in the user's call.

    An object that is both captured and in `beside` is still one object when it arrives. `data`
    travels another way, and may run the user's code too.
    """
    import_ray()
    if _obstacle(function) is not None:
        raise TpuMagicError(_blame(function, argument))
    keras = sys.modules.get("keras")
    # A class arrives without its decorator's side effect, and would be saved under another name.
    registered = dict(keras.saving.get_custom_objects()) if keras else {}
    own = {k: v for k, v in registered.items() if not _importable(v) and _obstacle(v) is None}
    found = reach(function, {"params": beside, "data": data})
    # In this order, since rebuilding a model runs the user's code, under Keras's settings.
    parts = [(own, _sendable_settings() if keras else None), *_sendable(found), (function, beside)]
    sharing = None
    if keras:
        from tpu_magic.cluster.keras_objects import Sharing

        rehearsal = _pickler()(_Scale())
        rehearsal.dump(parts)
        sharing = Sharing(rehearsal.keras_objects, {id(v): name for name, v in found.objects})
    packed = io.BytesIO()
    pickler = _pickler()(packed, sharing)
    for part in parts:
        pickler.dump(part)
    return packed.getvalue()


def refuse_unpicklable(value: object, subject: str, cure: str) -> None:
    pickler = _pickler()(_Scale())
    try:
        pickler.dump(value)
    except Exception as error:  # Whatever some class's __reduce__ chooses to raise.
        raise TpuMagicError(
            f"{subject} cannot be sent to workers, because it cannot be pickled ({error}). {cure}"
        ) from error


def unpack_function(packed: bytes) -> Callable[..., Any]:
    return unpack(packed)[0]


def unpack(packed: bytes) -> tuple[Callable[..., Any], Any]:
    """In a worker: the function and what was beside it, under the caller's settings of Keras."""
    import keras

    load = _Unpickler(io.BytesIO(packed)).load
    registered, settings = load()
    for key, value in registered.items():
        package, _, name = key.partition(">")
        if name:
            keras.saving.register_keras_serializable(package, name)(value)
        else:
            keras.saving.get_custom_objects()[key] = value
    if settings is not None:
        settings.apply()
    while isinstance(part := load(), Correction):
        part.apply()
    return part


class _Unpickler(pickle.Unpickler):
    def load(self) -> Any:
        try:
            return super().load()
        except ImportError as error:
            raise TpuMagicError(
                f"A worker cannot import `{error.name}`, which the function needs. Install it on "
                "every node, or move what it defines into the notebook or the main script."
            ) from error

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except AttributeError as error:
            raise TpuMagicError(f"A worker's `{module}` has no `{name}`. {RELOAD}") from error


def _sendable(found: Reach) -> list[Correction]:
    """Numbers and code first. What cannot travel stays as the worker's own import makes it."""
    sendable = []
    for correction in corrections(found):
        if _obstacle(correction) is None:
            sendable.append(correction)
        else:
            inform(
                f"`{correction.name}` is too large to send or cannot be pickled, so each worker "
                "has it as importing its module makes it, without any change made to it here."
            )
    return sorted(sendable, key=lambda one: type(one.arguments[-1]) not in (*PLAIN, CodeType))


def _sendable_settings() -> object:
    from tpu_magic.backends.settings import Settings

    settings = Settings.current()
    # A scope of custom objects may hold anything, and the function may well not need it.
    sendable = {name: v for name, v in settings.of_thread.items() if _obstacle(v) is None}
    return dataclasses.replace(settings, of_thread=sendable)


@functools.cache
def _pickler() -> Any:
    class Pickler(import_ray().cloudpickle.CloudPickler):  # type: ignore[misc]
        """Sends the connection as a reference, because a worker's devices are not ours."""

        def __init__(self, file: Any, sharing: Any = None) -> None:
            super().__init__(file, protocol=5)
            self.keras_objects: list[Any] = []
            self._sharing = sharing

        def reducer_override(self, value: object) -> Any:
            if (runtime := current_runtime()) is not None:
                if value is runtime:
                    return _workers_runtime, ()
                if value is runtime.strategy:
                    return getattr, (runtime, "strategy")
            if "keras" in sys.modules:
                from tpu_magic.cluster.keras_objects import Sharing, may_be_shared

                if may_be_shared(value):
                    self.keras_objects.append(value)
                self._sharing = self._sharing or Sharing()
                if (reduced := self._sharing.reduce(value)) is not NotImplemented:
                    return reduced
            return super().reducer_override(value)

    return Pickler


def _workers_runtime() -> Runtime:
    if (runtime := current_runtime()) is None:
        raise TpuMagicError(
            "The function uses the notebook's `strategy`, which these workers do not have. "
            "Remove it: they place the model on their devices themselves."
        )
    return runtime


class _Scale:
    """A file that only weighs what is written to it."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def _obstacle(value: object) -> str | None:
    """Why `value` cannot be sent, or None if it can."""
    scale = _Scale()
    pickler = _pickler()(scale)
    try:
        pickler.dump(value)
    except Exception as error:  # Whatever some class's __reduce__ chooses to raise.
        return (
            f"cannot be pickled ({error}). Create it inside the function, so that each worker "
            "makes its own."
        )
    if scale.size > LIMIT_BYTES:
        return (
            f"takes {scale.size / 1e6:,.0f} MB; the limit is {LIMIT_BYTES / 1e6:.0f} MB. Pass data "
            "as `x` and `y`, which are sent once, or load it inside the function."
        )
    return None


def _blame(function: object, argument: str) -> str:
    """Follow the obstacle from `function` down to the innermost variable that has it."""
    path: list[str] = []
    culprit, seen = function, {id(function)}
    while found := _first_obstacle(culprit, seen):
        name, culprit = found
        path.append(f"`{name}`")
    if not path:
        names = ", ".join(f"`{name}`" for name, _ in _captures(function))
        subject = f"With what it captures ({names}), it" if names else "It"
    else:
        through = f" (through {', '.join(path[:-1])})" if path[:-1] else ""
        subject = f"It captures {path[-1]}{through}, which"
    return f"`{argument}` cannot be sent to workers. {subject} {_obstacle(culprit)}"


def _first_obstacle(holder: object, seen: set[int]) -> tuple[str, object] | None:
    suspects = [(name, value) for name, value in _captures(holder) if id(value) not in seen]
    # Plain values first: a function may be at fault only for referring back to its holder.
    for name, value in sorted(suspects, key=lambda suspect: callable(suspect[1])):
        seen.add(id(value))
        if _obstacle(value) is not None:
            return name, value
    return None


def _captures(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, functools.partial):
        yield getattr(value.func, "__name__", "func"), value.func
        yield from ((f"argument {i}", item) for i, item in enumerate(value.args, 1))
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield value.__name__, value.__func__
        yield from getattr(value.__self__, "__dict__", {}).items()
    elif inspect.isfunction(value) and not _importable(value):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
        used = _names(value.__code__)
        yield from ((name, item) for name, item in value.__globals__.items() if name in used)
        for parameter in inspect.signature(value, follow_wrapped=False).parameters.values():
            if parameter.default is not parameter.empty:
                yield parameter.name, parameter.default
    elif inspect.isclass(value) and not _importable(value):
        for name, item in vars(value).items():
            if inspect.isfunction(item) or not name.startswith("_"):
                yield f"{value.__name__}.{name}", item
    elif callable(value) and not _importable(type(value)):
        yield from getattr(value, "__dict__", {}).items()


def _names(code: CodeType) -> set[str]:
    """The globals that `code` reads. Attribute names, which `co_names` also holds, are not."""
    names = {i.argval for i in dis.get_instructions(code) if i.opname in _GLOBAL_READS}
    return names.union(*(_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def _importable(value: Any) -> bool:
    """Whether a function or class travels as a name, not with its code and captures."""
    module = getattr(value, "__module__", None)
    return (
        module != "__main__"
        and module in sys.modules
        and "<" not in getattr(value, "__qualname__", "")
    )
