"""Telling the user's code from a library's, and what says most about an object of either."""

import dataclasses
import importlib.util
import inspect
import sys
import sysconfig
from abc import ABC
from argparse import Namespace
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np

from tpu_magic.identity import bytecode
from tpu_magic.upstream import tf_data_steps

PLAIN = (type(None), bool, int, float, complex, str, bytes)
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


def is_users_import(name: str) -> bool:
    """The same for a module that may not be imported yet."""
    spec = importlib.util.find_spec(name.partition(".")[0])
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(place and is_users_file(place) for place in places)


def library_name(thing: Any) -> str:
    """Without the inner modules, which libraries rearrange."""
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return f"{package}.{getattr(thing, '__name__', '')}"


def is_routine(value: Any) -> bool:
    return isinstance(value, np.ufunc) or inspect.isroutine(value)


def is_on_disk(value: Any) -> bool:
    """Whether it is an array that reads its rows when they are asked for, as those of HDF5 do."""
    is_array = hasattr(value, "__array__") and isinstance(getattr(value, "dtype", None), np.dtype)
    is_tensor = hasattr(value, "device") or hasattr(value, "numpy")
    return is_array and not is_tensor and type(value.shape) is tuple and bool(value.shape)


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


def users_methods(instance: Any) -> Iterator[FunctionType]:
    for kind in filter(is_users, type(instance).__mro__[:-1]):
        for member in vars(kind).values():
            if isinstance(function := getattr(member, "fget", member), FunctionType):
                yield inspect.unwrap(function)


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
    for method in users_methods(instance):
        named |= bytecode.names(method.__code__)
    return {name: value for name, value in state.items() if name in named}


def attributes_that_matter(instance: Any) -> dict[str, Any]:
    """What an object was made from. Stored keys rest on this, so it must never change."""
    kinds = type(instance).__mro__[:-1]
    own = [kind for kind in kinds if is_users(kind)]
    state = getattr(instance, "__dict__", {})
    if dataclasses.is_dataclass(instance) and own:
        state = {
            field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)
        }
    elif own and len(own) < len(kinds):
        methods = [item for kind in own for item in vars(kind).values() if inspect.isfunction(item)]
        used = set().union(*(bytecode.names(method.__code__) for method in methods))
        state = {name: value for name, value in state.items() if name in used}
    elif not own:
        return _library_arguments(instance)
    return {name: value for name, value in state.items() if not is_row_order(value)}


def is_row_order(value: Any) -> bool:
    """A dataset that shuffles its row numbers is still the same dataset."""
    if isinstance(value, list) and all(isinstance(item, int | np.integer) for item in value):
        value = np.array(value)
    # A few numbers in some order are more likely a setting, such as the axes of a transpose.
    if not isinstance(value, np.ndarray) or value.ndim != 1 or len(value) <= 8:
        return False
    return value.dtype.kind in "iu" and np.array_equal(np.sort(value), np.arange(len(value)))


def _library_arguments(instance: Any) -> dict[str, Any]:
    bases = {kind.__name__ for kind in type(instance).__mro__}
    if "DatasetV2" in bases:
        return tf_data_steps.key_fields(instance)
    if "Model" in bases and hasattr(instance, "weights"):
        return {"shapes": [tuple(weight.shape) for weight in instance.weights]}
    if hasattr(instance, "tocoo"):
        sparse = instance.tocoo()
        return {"sparse": (sparse.shape, sparse.row, sparse.col, sparse.data)}
    config = instance.get_config() if hasattr(instance, "get_config") else vars(instance)
    # Defaults are left out, so that an argument which an upgrade adds changes nothing.
    return {
        name: config[name]
        for name, parameter in inspect.signature(type(instance).__init__).parameters.items()
        if name in config and name != "name" and not is_default(config[name], parameter.default)
    }


def is_default(value: Any, default: Any) -> bool:
    is_plain = isinstance(value, bool | int | float | str) and not isinstance(default, np.ndarray)
    return value is default or (is_plain and value == default)
