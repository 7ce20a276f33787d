"""The user's code and state, as opposed to a library's, and what a function can reach of them."""

import functools
import importlib.util
import inspect
import random
import sys
import sysconfig
from abc import ABC
from argparse import Namespace
from collections import ChainMap, UserDict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, NamedTuple

import numpy as np

from tpu_magic.identity import bytecode

PLAIN = (type(None), bool, int, float, complex, str, bytes)
SEQUENCES = (list, tuple, deque)
DICTS = (dict, MappingProxyType, ChainMap, UserDict)
# The ids of the generators that each evaluation seeds anew, as behind `from random import shuffle`.
PROCESS_GENERATORS = {id(random.random.__self__), id(np.random.rand.__self__)}  # type: ignore[attr-defined]
_LIBRARY_FOLDERS = (
    Path(sysconfig.get_path("stdlib")).resolve(),
    Path(__file__).resolve().parents[1],
)


@lru_cache(maxsize=1024)
def is_users_file(filename: str) -> bool:
    if filename.startswith("<"):
        return not filename.startswith("<frozen")
    path = Path(filename).resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not is_installed and not any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def is_users(thing: FunctionType | type | ModuleType) -> bool:
    """Whether it comes from a cell or from a file that is not part of an installed package."""
    if isinstance(thing, FunctionType):
        return is_users_file(thing.__code__.co_filename)
    name = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(name)
    if name == "__main__" or module is None:
        return name == "__main__" or name.partition(".")[0] not in sys.modules
    places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    return any(place and is_users_file(place) for place in places)


def is_users_code(value: Any) -> bool:
    """Whether it is a function of the user's, or a generator that one has made and still runs."""
    if isinstance(value, GeneratorType):
        return value.gi_frame is not None and is_users_file(value.gi_code.co_filename)
    return isinstance(value, FunctionType) and is_users(value)


def is_keras(value: Any, kind: str) -> bool:
    """`kind` is a public class, such as "layers.Layer". Keras is not imported to ask."""
    found: Any = sys.modules.get("keras")
    for name in kind.split("."):
        found = getattr(found, name, None)
    return found is not None and isinstance(value, found)


def members_of(owner: type | ModuleType) -> dict[str, Any]:
    """What a class or module defines, without what Python adds to each."""
    return {
        name: member
        for name, member in vars(owner).items()
        if not name.startswith("__") or isinstance(member, FunctionType)
    }


def has_users_state(instance: Any) -> bool:
    """Whether its attributes are the user's to set."""
    is_own = any(map(is_users, type(instance).__mro__[:-1]))
    return is_own or isinstance(instance, SimpleNamespace | Namespace)


def state_of(instance: Any) -> dict[str, Any]:
    """The attributes that are the user's, and not the bookkeeping of a library's base class."""
    kinds = type(instance).__mro__[:-1]
    own = [kind for kind in kinds if is_users(kind)]
    state = dict(getattr(instance, "__dict__", {}))
    for kind in own:
        slots = [n for n, item in vars(kind).items() if isinstance(item, MemberDescriptorType)]
        state |= {name: getattr(instance, name) for name in slots if hasattr(instance, name)}
    if not own or all(kind in (ABC, Generic) for kind in kinds if kind not in own):
        return state
    # The fields of a dataclass or of pydantic, and what the user's own methods name.
    named = {name for kind in own for name in inspect.get_annotations(kind)}
    for member in (member for kind in own for member in vars(kind).values()):
        if isinstance(method := getattr(member, "fget", member), FunctionType):
            named |= bytecode.names(inspect.unwrap(method).__code__)
    return {name: value for name, value in state.items() if name in named}


class Variable(NamedTuple):
    """A global, an enclosing variable or a member of the user's module, at one place of use."""

    name: str
    value: Any  # None if the code assigns it, and it has no value yet.
    path: tuple[str, ...] = ()  # The attributes that the code takes from it.
    is_load: bool = True


def variables_of(owner: FunctionType | GeneratorType) -> Iterator[Variable]:
    """Each use in order, and then what the code itself imports from the user's modules."""
    code, globals_ = code_and_globals(owner)
    enclosed = enclosed_by(owner) if isinstance(owner, FunctionType) else {}
    for name, is_load, path, _ in bytecode.uses(code):
        values = enclosed if name in enclosed else globals_
        # `%time` and `!ls` call `get_ipython`, whose shell holds the whole notebook.
        if (name in values or not is_load) and not name.startswith(("__", "get_ipython")):
            yield from _into_modules(Variable(name, values.get(name), path, is_load))
    for source, member in bytecode.imports(code):
        if (module := users_module(source, globals_.get("__package__"))) is None:
            continue
        if member is None:  # `import a.b` gives the code all of `a`.
            module = sys.modules[source.partition(".")[0]]
        elif member not in vars(module):
            users_module(f"{module.__name__}.{member}")
        path = (member,) if member else ()
        yield from _into_modules(Variable(module.__name__, module, path))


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
    return Variable(f"{module.__name__}.{name}", vars(module)[name])


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            variables[name] = cell.cell_contents
    return variables


def reach(function: Any, extra: Mapping[str, Any] | None = None) -> list[tuple[str, Any]]:
    """Follow `function`, and the named values in `extra`, through the user's code and objects.

    Gives each object once, under its shortest name, such as "zoo.bases['small']". Numbers and text
    are left out. A library's object is listed and not looked into.
    """
    found: dict[int, tuple[str, Any]] = {}
    waiting = deque([(getattr(function, "__name__", "model"), function), *(extra or {}).items()])
    while waiting:
        name, value = waiting.popleft()
        if type(value) not in PLAIN and id(value) not in found:
            found[id(value)] = name, value
            waiting.extend(_parts(name, value))
    return list(found.values())


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds or names. Only objects get names, because a list may be very long."""
    if is_users_code(value):
        yield from ((variable.name, variable.value) for variable in variables_of(value))
    if isinstance(value, (*SEQUENCES, set, frozenset)):
        yield from ((f"{name}[{i}]", v) for i, v in enumerate(value) if type(v) not in PLAIN)
    elif isinstance(value, DICTS):
        yield from ((f"{name}[{k!r}]", v) for k, v in value.items() if type(v) not in PLAIN)
    elif isinstance(value, FunctionType) and is_users(value):
        code = value.__code__
        last_first = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(last_first, reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, functools.partial):
        yield from [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    elif inspect.ismethod(value):
        yield from [(name, value.__func__), (f"{name}.__self__", value.__self__)]
    elif isinstance(value, property):
        yield name, value.fget
    elif isinstance(value, functools.cached_property):
        yield name, value.func
    elif isinstance(value, GeneratorType):
        if value.gi_frame is not None and is_users_code(value):
            yield from value.gi_frame.f_locals.items()
    elif isinstance(value, type | ModuleType):
        if is_users(value):
            yield from ((f"{name}.{key}", item) for key, item in members_of(value).items())
            yield from ((base.__name__, base) for base in getattr(value, "__bases__", ()))
    elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        yield name, value.__func__ if isinstance(value, staticmethod | classmethod) else wrapped
    elif has_users_state(value):
        yield type(value).__name__, type(value)
        yield from ((f"{name}.{key}", item) for key, item in state_of(value).items())
