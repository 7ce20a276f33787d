"""Telling the user's code and state from a library's."""

import inspect
import sys
import sysconfig
from abc import ABC
from argparse import Namespace
from collections import ChainMap, UserDict, deque
from functools import lru_cache
from pathlib import Path
from types import (
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic

from tpu_magic.identity import bytecode

PLAIN = (type(None), bool, int, float, complex, str, bytes)
SEQUENCES = (list, tuple, deque)
DICTS = (dict, MappingProxyType, ChainMap, UserDict)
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
