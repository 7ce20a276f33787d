"""Sending a user's function to workers, and bringing the user's own objects back.

The user's own modules arrive as they are in this process, whatever their files say by now.
Cloudpickle's way alone would leave a worker with three versions of a module: its copy, its
functions' globals, and the file that an `import` in a function finds. So a worker imports the
module, and all that arrives goes into it.
"""

import functools
import inspect
import io
import linecache
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ExtensionFileLoader
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import keras
from ray import cloudpickle

from tpu_magic.backends.settings import Settings
from tpu_magic.cluster import keras_objects
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.connection import Runtime, current_runtime
from tpu_magic.identity import bytecode
from tpu_magic.identity.reach import is_users, members_of, reach, users_module
from tpu_magic.upstream.worker_internals import FILL_CLASS, SENT_CLASSES, set_globals_to_send

LIMIT_BYTES = 100_000_000
_CachedFunction = type(functools.cache(int))
# The names in code that can read any global of its module.
_DYNAMIC_READS = ({"globals"}, {"eval"}, {"modules", "__name__"})


@dataclass(frozen=True)
class PackedFunction:
    """A function with all that it captures, the data that goes with it, and Keras's settings.

    They are one pickle, so an object that several of them hold is still one object on a worker.
    """

    content: bytes
    buffers: list[pickle.PickleBuffer]  # The data's arrays. Ray keeps one copy on each node.
    sources: dict[str, list[str]]  # By file or cell, for tracebacks: a worker has no notebook.

    def load(self) -> tuple[Callable[..., Any], Any]:
        """In a worker: the function and the data, with the caller's settings of Keras applied."""
        for name, lines in self.sources.items():
            if not os.path.exists(name):  # They would hide the rest of a file that is here.
                linecache.cache[name] = (0, None, lines, name)
        load = pickle.Unpickler(io.BytesIO(self.content), buffers=self.buffers).load
        try:
            _, registered, settings = load()
            for key, value in registered.items():
                package, _, name = key.partition(">")
                if name:
                    keras.saving.register_keras_serializable(package, name)(value)
                else:
                    keras.saving.get_custom_objects()[key] = value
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
    rehearsal = _Rehearsal()
    if obstacle := rehearsal.obstacle_to(function):
        cause = _blame(function, rehearsal.whole) or f"With all that it captures, it {obstacle}"
        raise TpuMagicError(f"`{argument}` cannot be sent to workers. {cause}")
    rehearsal.follow((values, data))
    # A class arrives without its decorator's side effect, and would be saved under another name.
    registered = {
        name: value
        for name, value in keras.saving.get_custom_objects().items()
        if _home_of(value) in (None, *rehearsal.imported)
    }
    settings = Settings.current()
    cure = "Remove it from Keras's custom objects, and register it inside the function."
    for name, value in (registered | settings.of_thread).items():
        refuse_unpicklable(value, f"`{name}`", cure)
    rehearsal.follow((registered, settings))
    keras_objects.refuse_sharing(rehearsal.stateful, function)

    file, is_data = io.BytesIO(), False
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, lambda buffer: buffers.append(buffer) if is_data else True)
    scopes = list(map(_GlobalsOf, rehearsal.imported))
    for scope in scopes:
        set_globals_to_send(pickler, scope.module, scope)
    # In this order, since rebuilding a model runs the user's code, under Keras's settings.
    pickler.dump((scopes, registered, settings))
    pickler.dump((rehearsal.whole, function, values))
    is_data = True
    pickler.dump(data)
    return PackedFunction(file.getvalue(), buffers, pickler.sources)


def refuse_unpicklable(value: object, subject: str, cure: str) -> None:
    try:
        _Rehearsal().follow(value)
    except Exception as error:  # Whatever some class's __reduce__ chooses to raise.
        raise TpuMagicError(
            f"{subject} cannot be sent to workers, because it cannot be pickled ({error}). {cure}"
        ) from error


def pack(value: object) -> bytes | None:
    """A worker's value for the caller, or None if it cannot go: its result must still arrive."""
    try:
        return cloudpickle.dumps(value)
    except Exception:  # Whatever some class's __reduce__ chooses to raise.
        return None


def unpack(packed: bytes | None) -> Any:
    """The value, or None if its class exists only on the worker or refuses its own arguments."""
    try:
        return packed and _KeepingOurClasses(io.BytesIO(packed)).load()
    except TpuMagicError:
        raise
    except Exception:
        return None


def _blame(function: Callable[..., Any], modules: list[ModuleType]) -> str | None:
    """The innermost variable that keeps `function` from going, if a single one does."""
    suspects = reach(function)[:0:-1]
    for module in reversed(modules):
        suspects += [(f"{module.__name__}.{n}", v) for n, v in members_of(module).items()]
    # Plain values first: code may be at fault only for referring back to its holder.
    suspects.sort(key=lambda pair: callable(pair[1]) or isinstance(pair[1], ModuleType))
    hint = (
        " A module of yours travels whole, unless `from MODULE import NAME`, outside the "
        "function, takes only what is needed."
    )
    for name, value in suspects:
        if obstacle := _Rehearsal().obstacle_to(value):
            return f"It captures `{name}`, which {obstacle}{hint if modules else ''}"
    return None


class _Pickler(cloudpickle.CloudPickler):
    """Cloudpickle's, with rules for the connection, the user's modules and Keras's objects."""

    def __init__(self, file: Any, buffer_callback: Any = None) -> None:
        super().__init__(file, 5, buffer_callback)
        self.imported: dict[ModuleType, None] = {}  # The user's modules that a worker imports.
        self.whole: list[ModuleType] = []  # Those of them that travel with all their variables.
        self.stateful: list[Any] = []  # Keras's layers, optimizers and variables.
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if (runtime := current_runtime()) is not None:  # A worker has devices of its own.
            if value is runtime:
                return _workers_runtime, ()
            if value is runtime.strategy:
                return getattr, (runtime, "strategy")
        if _is_own_module(value):
            self._send_whole(value)
            return import_module, (value.__name__,), members_of(value)
        if isinstance(value, type | FunctionType | _CachedFunction):
            return self._reduce_code(value)
        if isinstance(value, keras.Layer | keras.Optimizer | keras.Variable):
            self.stateful.append(value)
        return keras_objects.reduce(value)

    def _reduce_code(self, value: Any) -> Any:
        """The user's functions and classes travel by value, from a module as from a notebook."""
        if isinstance(value, FunctionType) and is_users(value):
            self._note_source(value.__code__)
            for module in _modules_used_by(value):
                self._send_whole(module)
        home = _home_of(value)
        if home is not None and not _is_own_module(home):
            return super().reducer_override(value)
        if isinstance(value, _CachedFunction):  # Python would pickle it by name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if home is not None:
            self.imported[home] = None
        if home is None or home.__name__ in cloudpickle.list_registry_pickle_by_value():
            return super().reducer_override(value)
        cloudpickle.register_pickle_by_value(home)
        try:
            return super().reducer_override(value)
        finally:  # The registry also rules the user's own calls of Ray.
            cloudpickle.unregister_pickle_by_value(home)

    def _note_source(self, code: CodeType) -> None:
        """Its own lines alone: the rest of its cell may hold a password."""
        with suppress(OSError):  # Python has kept no text, as after `exec`.
            lines, first = inspect.getsourcelines(code)
            known = self.sources.setdefault(code.co_filename, [])
            known += ["\n"] * (first + len(lines) - len(known))
            known[first - 1 : first - 1 + len(lines)] = lines

    def _send_whole(self, module: ModuleType) -> None:
        self.imported[module] = None
        if module not in self.whole:
            self.whole.append(module)


class _Rehearsal(_Pickler):
    """Pickles to nowhere, to learn what a value needs and whether it can go."""

    def __init__(self) -> None:
        self._sizes = sizes = list[int]()
        super().__init__(SimpleNamespace(write=lambda data: sizes.append(memoryview(data).nbytes)))

    def follow(self, value: object) -> None:
        self.dump(value)
        for module in self.whole:  # The list grows on the way.
            self.dump(module)

    def obstacle_to(self, value: object) -> str | None:
        """Why `value` cannot be sent, or None if it can."""
        try:
            self.follow(value)
        except Exception as error:  # Whatever some class's __reduce__ chooses to raise.
            return (
                f"cannot be pickled ({error}). Create it inside the function, so that each worker "
                "makes its own."
            )
        if (size := sum(self._sizes)) > LIMIT_BYTES:
            return (
                f"takes {size / 1e6:,.0f} MB; the limit is {LIMIT_BYTES / 1e6:.0f} MB. Pass data "
                "as `x` and `y`, which are sent once, or load it inside the function."
            )
        return None


class _KeepingOurClasses(pickle.Unpickler):
    """Leaves alone the classes that this process sent.

    Cloudpickle recognises such a class, and then overwrites its methods with the returning
    copies, which read the worker's snapshot of the notebook's globals instead of the live ones.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is not FILL_CLASS.get():
            return found
        return lambda cls, state: cls if cls in self._ours else found(cls, state)

    def load(self) -> Any:
        self._ours = set(SENT_CLASSES.get())
        return super().load()


def _is_own_module(value: object) -> bool:
    """Whether it is a module of Python code that the user has imported, and not installed."""
    return (
        isinstance(value, ModuleType)
        and value.__name__ != "__main__"
        and sys.modules.get(value.__name__) is value
        and not isinstance(value.__loader__, ExtensionFileLoader)
        and is_users(value)
    )


def _home_of(value: Any) -> ModuleType | None:
    """The module whose import defines a function or class. None for a notebook's or a local one."""
    if "<" in getattr(value, "__qualname__", "<an instance>") or value.__module__ == "__main__":
        return None
    return sys.modules.get(value.__module__)


def _modules_used_by(function: FunctionType) -> list[ModuleType]:
    """The user's modules that it reaches only as it runs, and so does not capture."""
    code, scope = function.__code__, function.__globals__
    found = []
    for name, member in bytecode.imports(code):
        found.append(module := users_module(name, scope.get("__package__")))
        if module and member and not hasattr(module, member):
            found.append(users_module(f"{module.__name__}.{member}"))
    if any(names <= bytecode.names(code) for names in _DYNAMIC_READS):
        found.append(sys.modules.get(scope.get("__name__", "")))
    return [module for module in found if module and _is_own_module(module)]


@dataclass
class _GlobalsOf:
    """A placeholder that is unpickled as the dict of a module's globals."""

    module: ModuleType

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self.module.__name__,)


def _globals_of(name: str) -> dict[str, Any]:
    return vars(import_module(name))


def _cached(function: FunctionType, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _workers_runtime() -> Runtime:
    if (runtime := current_runtime()) is None:
        raise TpuMagicError(
            "The function uses the notebook's `strategy`, which these workers do not have. "
            "Remove it: they place the model on their devices themselves."
        )
    return runtime
