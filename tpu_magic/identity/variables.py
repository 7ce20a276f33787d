"""The variables that a function's code names, with their values."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import is_users, is_users_file


class Variable(NamedTuple):
    """A global, an enclosing variable or a member of the user's module, at one place of use."""

    name: str
    value: Any  # None if the code assigns it, and it has no value yet.
    scope: int  # Two modules or two closures may each have a variable of this name.
    path: tuple[str, ...] = ()  # The attributes that the code takes from it.
    is_load: bool = True


def variables_of(owner: FunctionType | GeneratorType) -> Iterator[Variable]:
    """Each use in order, and then what the code itself imports from the user's modules."""
    code, globals_ = code_and_globals(owner)
    cells = dict(zip(code.co_freevars, getattr(owner, "__closure__", None) or (), strict=False))
    enclosed = enclosed_by(owner) if isinstance(owner, FunctionType) else {}
    for name, is_load, path in bytecode.uses(code):
        values = enclosed if name in enclosed else globals_
        # `%time` and `!ls` call `get_ipython`, whose shell holds the whole notebook.
        if (name in values or not is_load) and not name.startswith(("__", "get_ipython")):
            scope = id(cells.get(name, globals_))
            yield from _into_modules(Variable(name, values.get(name), scope, path, is_load))
    for source, member in bytecode.imports(code):
        if (module := users_module(source, globals_.get("__package__"))) is None:
            continue
        if member is None:  # `import a.b` gives the code all of `a`.
            module = sys.modules[source.partition(".")[0]]
        elif member not in vars(module):
            users_module(f"{module.__name__}.{member}")
        path = (member,) if member else ()
        yield from _into_modules(Variable(module.__name__, module, id(code), path))


def _into_modules(variable: Variable) -> Iterator[Variable]:
    """`zoo.build()` needs only that member of the user's module, and `getattr(zoo, name)` all."""
    module, path = variable.value, variable.path
    if not (isinstance(module, ModuleType) and is_users(module) and path):
        yield variable
    elif path[0] not in vars(module):  # Such as `__dict__`.
        yield variable._replace(path=())
    elif not path[0].startswith("__"):
        yield variable._replace(value=module.__name__, path=())
        yield from _into_modules(member_of(module, path[0])._replace(path=path[1:]))


def code_and_globals(owner: FunctionType | GeneratorType) -> tuple[CodeType, dict[str, Any]]:
    if isinstance(owner, FunctionType):
        return owner.__code__, owner.__globals__
    return owner.gi_code, {} if owner.gi_frame is None else owner.gi_frame.f_globals


def users_module(name: str, package: str | None = None) -> ModuleType | None:
    """Imports it, if it is the user's."""
    with suppress(Exception):  # The trial will report an import that fails.
        name = importlib.util.resolve_name(name, package)
        spec: Any = importlib.util.find_spec(name.partition(".")[0])
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations
        if any(map(is_users_file, places)):
            return importlib.import_module(name)
    return None


def member_of(module: ModuleType, name: str) -> Variable:
    return Variable(f"{module.__name__}.{name}", vars(module)[name], id(module))


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            variables[name] = cell.cell_contents
    return variables
