"""Sending the user's own modules as they are in this process, whatever their files say by now.

Their functions and classes travel by value, as a notebook's do. Cloudpickle's way alone would leave
a worker with three versions of a module: its copy, its functions' globals, and the file that an
`import` in a function finds. So a worker imports the module, and all that arrives goes into it.
"""

import functools
import sys
from importlib import import_module
from importlib.machinery import ExtensionFileLoader
from types import FunctionType, ModuleType
from typing import Any

from tpu_magic.cluster.session import import_ray
from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import is_users
from tpu_magic.identity.variables import users_module

CachedFunction = type(functools.cache(int))
# The names in code that can read any global of its module.
_DYNAMIC_READS = ({"globals"}, {"eval"}, {"modules", "__name__"})


class GlobalsOf:
    """A placeholder that is unpickled as the dict of a module's globals."""

    def __init__(self, module: ModuleType) -> None:
        self._name = module.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self._name,)


def is_own_module(value: object) -> bool:
    """Whether it is a module of Python code that the user has imported, and not installed."""
    return (
        isinstance(value, ModuleType)
        and value.__name__ != "__main__"
        and sys.modules.get(value.__name__) is value
        and not isinstance(value.__loader__, ExtensionFileLoader)
        and is_users(value)
    )


def members(module: ModuleType) -> dict[str, Any]:
    """Its variables, without those that Python's import sets."""
    return {
        name: value
        for name, value in vars(module).items()
        if not name.startswith("__") or isinstance(value, FunctionType)
    }


def reduce_module(module: ModuleType) -> tuple[Any, ...]:
    return import_module, (module.__name__,), members(module)


def reduce_cached(function: Any) -> tuple[Any, ...]:
    """Python would pickle it by name."""
    return _cached, (function.__wrapped__, function.cache_parameters())


def reduce_by_value(pickler: Any, value: type | FunctionType, home: ModuleType) -> Any:
    """What cloudpickle makes of a function or class if its module is registered for that."""
    cloudpickle = import_ray().cloudpickle
    is_registered = home.__name__ in cloudpickle.list_registry_pickle_by_value()
    cloudpickle.register_pickle_by_value(home)
    try:
        return cloudpickle.CloudPickler.reducer_override(pickler, value)
    finally:
        if not is_registered:  # The registry also rules the user's own calls of Ray.
            cloudpickle.unregister_pickle_by_value(home)


def modules_used_by(function: FunctionType) -> list[ModuleType]:
    """The user's modules that it reaches only as it runs, and so does not capture."""
    code, scope = function.__code__, function.__globals__
    found = []
    for _, name, member in bytecode.import_statements(code):
        found.append(module := users_module(name, scope.get("__package__")))
        if module and member and not hasattr(module, member):
            found.append(users_module(f"{module.__name__}.{member}"))
    if any(names <= bytecode.names(code) for names in _DYNAMIC_READS):
        found.append(sys.modules.get(scope.get("__name__", "")))
    return [module for module in found if module and is_own_module(module)]


def _globals_of(name: str) -> dict[str, Any]:
    return vars(import_module(name))


def _cached(function: FunctionType, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
