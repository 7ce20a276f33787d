"""The variables that a function's code names, with their values."""

import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

from tpu_magic.identity import bytecode
from tpu_magic.identity.bytecode import Use, uses
from tpu_magic.identity.provenance import is_users, is_users_import


@dataclass(frozen=True)
class Variable:
    """A global, an enclosing variable or a member of the user's module, at one place of use."""

    name: str
    value: Any  # None if the code assigns it, and it has no value yet.
    use: Use
    scope: int  # Two modules or two closures may each have a variable of this name.

    @property
    def module_handed_on(self) -> ModuleType | None:
        """The user's module that is used as a whole here, as in `getattr(zoo, name)`."""
        found = self.value
        for attribute in self.use.path:
            if isinstance(found, ModuleType) and attribute not in ("__dict__", "__getattribute__"):
                found = vars(found).get(attribute)
        return found if isinstance(found, ModuleType) and is_users(found) else None


def variables_of(owner: FunctionType | GeneratorType) -> Iterator[Variable]:
    """Each use in order. Of the user's modules, the members that the code could name."""
    code, globals_ = code_and_globals(owner)
    cells = dict(zip(code.co_freevars, getattr(owner, "__closure__", None) or (), strict=False))
    enclosed = enclosed_by(owner) if isinstance(owner, FunctionType) else {}
    names = bytecode.names(code)
    for use in uses(code):
        # `%time` and `!ls` call `get_ipython`, whose shell holds the whole notebook.
        if use.name.startswith("__") or use.name == "get_ipython":
            continue
        values = enclosed if use.name in enclosed else globals_
        if use.name in values or not use.is_load:
            value = values.get(use.name)
            if isinstance(value, ModuleType) and use.is_load:
                yield from _members(value, names, set())
            yield Variable(use.name, value, use, id(cells.get(use.name, globals_)))
    for name in bytecode.imports(code):
        if module := users_module(name):
            yield from _members(module, names, set())
    yield from _imported(code, globals_)


def _imported(code: CodeType, globals_: dict[str, Any]) -> Iterator[Variable]:
    """The uses of what the code itself imports from the user's modules, relative imports too."""
    imported: dict[str, Any] = {}
    for alias, source, member in bytecode.import_statements(code):
        if module := users_module(source, globals_.get("__package__")):
            if member is None:
                imported[alias] = module
            elif member not in vars(module):
                imported[alias] = users_module(f"{module.__name__}.{member}")
            else:
                imported[alias] = vars(module).get(member)
    for use in uses(code, local_names=imported):
        if use.name in imported and use.is_load:
            if isinstance(value := imported[use.name], ModuleType):
                yield from _members(value, bytecode.names(code), set())
            yield Variable(use.name, value, use, id(code))


def code_and_globals(owner: FunctionType | GeneratorType) -> tuple[CodeType, dict[str, Any]]:
    if isinstance(owner, FunctionType):
        return owner.__code__, owner.__globals__
    return owner.gi_code, {} if owner.gi_frame is None else owner.gi_frame.f_globals


def users_module(name: str, package: str | None = None) -> ModuleType | None:
    """Imports it, if it is the user's."""
    with suppress(Exception):  # The trial will report an import that fails.
        if is_users_import(name := importlib.util.resolve_name(name, package)):
            return importlib.import_module(name)
    return None


def member_of(module: ModuleType, name: str) -> Variable:
    full_name = f"{module.__name__}.{name}"
    return Variable(full_name, vars(module)[name], Use(full_name), id(module))


def _members(module: ModuleType, names: set[str], visited: set[int]) -> Iterator[Variable]:
    if id(module) in visited or not is_users(module):
        return
    visited.add(id(module))
    for name in sorted(names & vars(module).keys()):
        if isinstance(value := vars(module)[name], ModuleType):
            yield from _members(value, names, visited)
        elif not name.startswith("__"):
            yield member_of(module, name)


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            variables[name] = cell.cell_contents
    return variables
