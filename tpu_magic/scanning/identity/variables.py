"""The variables that a function's code names, with their values."""

import importlib
from collections import deque
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from dataclasses import dataclass
from queue import Queue
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from tpu_magic.scanning.identity import bytecode
from tpu_magic.scanning.identity.provenance import is_users, is_users_import
from tpu_magic.scanning.identity.uses import Use, uses

_CONTAINERS = (MutableMapping, MutableSequence, MutableSet, deque, Queue)


@dataclass(frozen=True)
class Variable:
    """A global, an enclosing variable or a member of the user's module, at one place of use."""

    name: str
    value: Any  # None if the code assigns it, and it has no value yet.
    use: Use

    @property
    def is_changed(self) -> bool:
        """Whether the code assigns it here, or changes its value in place."""
        if not self.use.is_load or self.use.stores:
            return True
        if self.use.method is None or isinstance(self.value, ModuleType):
            return False
        # `log.append(...)` changes a list, while `frame.drop(...).sort(...)` changes nothing.
        is_own = not isinstance(self.value, type) and is_users(type(self.value))
        is_indirect = self.use.method != self.use.attribute
        is_holder = is_own or self.use.is_statement
        return isinstance(self.value, _CONTAINERS) or (is_indirect and is_holder)


def variables_of(owner: FunctionType | GeneratorType) -> Iterator[Variable]:
    """Each use in order. Of the user's modules, the members that the code could name."""
    if isinstance(owner, FunctionType):
        code, globals_, enclosed = owner.__code__, owner.__globals__, _enclosed(owner)
    else:
        code, enclosed = owner.gi_code, {}
        globals_ = {} if owner.gi_frame is None else owner.gi_frame.f_globals
    names = bytecode.names(code)
    for use in uses(code):
        scope = enclosed if use.name in enclosed else globals_
        # `%time` and `!ls` call `get_ipython`, whose shell holds the whole notebook.
        if use.name.startswith("__") or use.name == "get_ipython":
            continue
        if not use.is_load:
            yield Variable(use.name, scope.get(use.name), use)
        elif use.name in scope:
            if isinstance(value := scope[use.name], ModuleType):
                yield from _members(value, names, set())
            yield Variable(use.name, value, use)
    for module in imported_by(owner):
        yield from _members(module, names, set())


def imported_by(owner: FunctionType | GeneratorType) -> Iterator[ModuleType]:
    """The user's modules that the code imports itself."""
    code = owner.__code__ if isinstance(owner, FunctionType) else owner.gi_code
    for name in bytecode.imports(code):
        module = None
        with suppress(Exception):  # The trial will report an import that fails.
            if is_users_import(name):
                module = importlib.import_module(name)
        if module is not None:
            yield module


def _members(module: ModuleType, names: set[str], visited: set[int]) -> Iterator[Variable]:
    if id(module) in visited or not is_users(module):
        return
    visited.add(id(module))
    for name in sorted(names & vars(module).keys()):
        value = vars(module)[name]
        if isinstance(value, ModuleType):
            yield from _members(value, names, visited)
        elif not name.startswith("__"):
            full_name = f"{module.__name__}.{name}"
            yield Variable(full_name, value, Use(full_name))


def _enclosed(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            variables[name] = cell.cell_contents
    return variables
