"""Making the user's own modules on a worker what they are in the caller's process.

A worker imports such a module from its file. The caller may have set `config.RATE = 5` since it
imported the module, or edited the file without reloading it. So the worker is sent the values and
the code that the function reaches, and puts them in place of its own.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.identity.provenance import PLAIN, is_users, members_of
from tpu_magic.identity.reach import Reach

RELOAD = (
    "Its file has changed since it was imported here, or is another on that node. Reload the "
    "module or restart the kernel, and give every node the same file."
)


class Correction(NamedTuple):
    """A call for the worker to make. Its modules, classes and functions travel by name."""

    name: str
    function: Callable[..., None]
    arguments: tuple[Any, ...]  # The last is the value.

    def apply(self) -> None:
        try:
            self.function(*self.arguments)
        except (AttributeError, TypeError, ValueError) as error:
            raise TpuMagicError(f"A worker has another `{self.name}`. {RELOAD}") from error


def corrections(found: Reach) -> Iterator[Correction]:
    named = [value for _, value in found.objects if travels_by_name(value)]
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    # Other functions take their globals along, and a worker may be unable to import their module.
    owners = {id(vars(module)): module for module in map(_module_of, named)}
    owners |= {id(module): module for module in modules if module.__name__ != "__main__"}
    members = {
        (owners[variable.scope], variable.name.rpartition(".")[2]): None
        for variable in found.variables
        if variable.scope in owners
    }
    for _, value in found.objects:
        if isinstance(value, ModuleType) and value.__name__ != "__main__" and is_users(value):
            members |= dict.fromkeys((value, name) for name in members_of(value))
    for module, name in members:
        if name in vars(module) and is_users(module):
            yield Correction(f"{module.__name__}.{name}", _set, (module, name, vars(module)[name]))
    for value in named:
        if is_users(_module_of(value)):
            name = f"{value.__module__}.{value.__qualname__}"
            yield from _of_class(name, value) if isinstance(value, type) else _of_code(name, value)


def travels_by_name(value: Any) -> bool:
    """Whether it is a function or class that a worker finds by importing its module."""
    if not callable(value):
        return False
    is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
    if not (isinstance(value, type | FunctionType) or is_wrapper):
        return False
    found: Any = _module_of(value)
    for name in getattr(value, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found is value and value.__module__ != "__main__"


def _module_of(value: Any) -> Any:
    return sys.modules.get(getattr(value, "__module__", None) or "")


def _of_class(name: str, kind: type) -> Iterator[Correction]:
    members = members_of(kind)
    yield Correction(name, _keep_only, (kind, _frame(kind), set(members)))
    for member, value in members.items():
        is_bookkeeping = member == "_abc_impl" or (issubclass(kind, Enum) and not callable(value))
        if not is_bookkeeping:
            yield Correction(f"{name}.{member}", _set, (kind, member, value))


def _of_code(name: str, outer: Any) -> Iterator[Correction]:
    function, depth = outer, 0
    while function is not None:  # Through its decorators.
        if isinstance(function, FunctionType) and is_users(function):
            for part in ("__code__", "__defaults__", "__kwdefaults__"):
                yield Correction(name, _set_part, (outer, depth, part, getattr(function, part)))
            for place, cell in enumerate(function.__closure__ or ()):
                with suppress(ValueError):  # Not assigned yet.
                    yield Correction(name, _set_part, (outer, depth, place, cell.cell_contents))
        function, depth = getattr(function, "__wrapped__", None), depth + 1


def _set(owner: Any, name: str, value: Any) -> None:
    if name not in vars(owner) or vars(owner)[name] is not value:
        setattr(owner, name, value)


def _set_part(function: Any, depth: int, part: str | int, value: Any) -> None:
    for _ in range(depth):
        function = function.__wrapped__
    if isinstance(part, int):
        function.__closure__[part].cell_contents = value
    else:
        setattr(function, part, value)


def _frame(kind: type) -> list[Any]:
    """What cannot be changed in a class that exists."""
    choices = [(one.name, one.value) for one in kind] if issubclass(kind, Enum) else []
    plain = [(name, repr(value) if type(value) in PLAIN else None) for name, value in choices]
    return [*(base.__qualname__ for base in kind.__bases__), *plain]


def _keep_only(kind: type, frame: list[Any], members: set[str]) -> None:
    if _frame(kind) != frame:
        raise TypeError("It has other bases, or an enumeration has other members.")
    for name in members_of(kind).keys() - members:
        delattr(kind, name)
