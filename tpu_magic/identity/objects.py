"""What an object was made from, apart from what training changes in it and what cannot matter."""

import inspect
import sys
import warnings
from argparse import Namespace
from collections import UserDict, defaultdict
from collections.abc import Mapping
from functools import cached_property
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import (
    PLAIN,
    has_users_state,
    is_users,
    members_of,
    state_of,
    users_methods,
)
from tpu_magic.identity.variables import enclosed_by
from tpu_magic.upstream.tf_data_steps import generator_in

_OUTPUT_PATHS = (
    *("filepath", "log_dir", "logdir", "backup_dir", "checkpoint_dir", "checkpoint_path"),
    *("output_dir", "output_path", "save_dir", "save_path", "log_file", "log_path"),
)
_SET_BY_KERAS = ("name", "built", "compiled", "optimizer", "loss", "history", "stop_training")
_SERIALISATION = ("name", "module", "registered_name", "shared_object_id", "build_config")
_RESETTING_METHODS = ("build", "on_train_begin")
_COLLECTING = ("append", "extend", "add", "pop")
# Packages whose objects hold nothing that a score depends on.
_HARMLESS = (
    *("logging", "threading", "_thread", "_abc", "typing", "types", "dataclasses", "contextvars"),
    *("_contextvars", "tqdm", "matplotlib", "ipykernel", "ipywidgets", "IPython", "tpu_magic"),
)


def is_keras(value: Any, kind: str) -> bool:
    """`kind` is a public class, such as "layers.Layer"."""
    found: Any = sys.modules.get("keras")
    for name in kind.split("."):
        found = getattr(found, name, None)
    return found is not None and isinstance(value, found)


def made_from(instance: Any) -> dict[str, Any]:
    """The arguments that a library's class was given, and the attributes that are the user's."""
    arguments = library_arguments(instance)
    state = _own_state(instance) if has_users_state(instance) else {}
    if is_keras(instance, "callbacks.Callback"):
        unused = (*_OUTPUT_PATHS, "verbose", "model", "params")
        arguments = _without(arguments, (*unused, "filename", "append"))
        state = _without(state, unused)
        if "min_delta" in arguments:  # Keras negates it in the first `fit`.
            arguments["min_delta"] = abs(arguments["min_delta"])
    elif is_keras(instance, "layers.Layer") or is_keras(instance, "metrics.Metric"):
        state = _without(state, _SET_BY_KERAS)
    return arguments | state


def settings_in(value: Any) -> dict[Any, Any] | None:
    """The items of a plain dict, or of a class or object that is all the user's. Otherwise None."""
    if type(value) is dict:
        return value if all(type(key) in PLAIN for key in value) else None
    kind = value if isinstance(value, type) else type(value)
    if kind is not object and all(map(is_users, kind.__mro__[:-1])):
        return members_of(value) if kind is value else made_from(value)
    return vars(value) if type(value) in (SimpleNamespace, Namespace) else None


def library_arguments(instance: Any) -> dict[str, Any]:
    """Defaults are left out, so that an argument which an upgrade adds changes nothing."""
    defaults = defaults_of(type(instance))
    config = config_of(instance)
    if config is None:
        config = {k: v for k, v in getattr(instance, "__dict__", {}).items() if k in defaults}
    arguments = {}
    for name, value in sorted(config.items()):
        if name == "name" or is_default(value, defaults.get(name)):
            continue
        # A configuration has only the name of a function, and the attribute has its code.
        attribute = getattr(instance, "__dict__", {}).get(name)
        arguments[name] = attribute if callable(attribute) else plain_config(value)
    return arguments


def defaults_of(made_by: type) -> dict[str, Any]:
    """The parameters of a library's constructors, through all base classes."""
    defaults: dict[str, Any] = {}
    for kind in reversed(made_by.__mro__[:-1]):
        if not is_users(kind) and inspect.isfunction(constructor := vars(kind).get("__init__")):
            parameters = inspect.signature(constructor).parameters
            defaults |= {name: parameter.default for name, parameter in parameters.items()}
    return defaults


def config_of(instance: Any) -> dict[str, Any] | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of lambdas, which nobody is saving.
            return dict(instance.get_config())
    except Exception:  # It has none, or it is the user's own and may raise anything.
        return None


def plain_config(config: Any) -> Any:
    """Without the names that Keras numbers anew in each kernel, and without its bookkeeping."""
    if type(config) in (list, tuple):
        return [plain_config(item) for item in config]
    if not isinstance(config, dict) or "class_name" not in config:
        return config
    if config["class_name"] == "__lambda__":  # Its bytes hold the name of the cell's file.
        return "lambda"
    inner = config.get("config")
    if isinstance(inner, dict):
        settings = _without(inner, _SERIALISATION)
        inner = {k: plain_config(v) for k, v in sorted(settings.items()) if v is not None}
    return [config["class_name"], inner]


def beside_the_items(value: Any) -> list[Any]:
    """What a table or a container has that its values do not show."""
    found: list[Any] = []
    if isinstance(value, pd.DataFrame | pd.Series):
        if not value.index.equals(pd.RangeIndex(len(value))):
            found.append(value.index)
        if isinstance(value.dtypes, pd.CategoricalDtype):  # Their order gives the codes.
            found.append(value.dtypes.categories)
    elif isinstance(value, np.ma.MaskedArray):
        found.append(np.ma.getmaskarray(value))
    elif isinstance(value, dict | list | tuple | set | UserDict):
        if isinstance(value, defaultdict):
            found.append(value.default_factory)
        if type(value).__module__ != "builtins" and is_users(type(value)):
            found += [type(value), state_of(value)]
    return found


def is_transparent(value: Any) -> bool:
    """Whether a library's object holds nothing that matters, beyond its arguments."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in _HARMLESS or hasattr(kind, "__get__") or kind is object:
        return True
    is_output = hasattr(value, "writable") and (value.closed or value.writable())
    is_strategy = hasattr(value, "num_replicas_in_sync")  # The devices are no part of a run.
    state = getattr(value, "__dict__", {})
    has_only_arguments = bool(state) and state.keys() <= defaults_of(kind).keys()
    is_described = hasattr(value, "get_config") or is_keras(value, "callbacks.Callback")
    return is_output or is_strategy or has_only_arguments or is_described


def given_to_factory(function: FunctionType) -> dict[str, Any]:
    """What a library's inner function was made with, such as the size that it gives to images."""
    given = {}
    for name, value in enclosed_by(function).items():
        value = generator_in(value) or value
        is_plain = isinstance(value, (*PLAIN, tuple)) or hasattr(type(value), "__array__")
        if is_plain or callable(value) or has_users_state(value):
            given[name] = value
    return given


def counts_by_itself(owner: Any, attribute: str) -> bool:
    """Whether an attribute that the code takes may hold something that its owner's digest lacks."""
    if isinstance(owner, FunctionType):
        return attribute in vars(owner)
    # Such as `stop.stopped_epoch` or `optimizer.iterations`, which training sets.
    is_trained = is_keras(owner, "callbacks.Callback") or is_keras(owner, "Optimizer")
    return not callable(owner) and not is_trained


def is_on_disk(value: Any) -> bool:
    """Whether it is an array that reads its rows when they are asked for, as those of HDF5 do."""
    is_array = hasattr(value, "__array__") and isinstance(getattr(value, "dtype", None), np.dtype)
    is_tensor = hasattr(value, "device") or hasattr(value, "numpy")
    return is_array and not is_tensor and type(value.shape) is tuple and bool(value.shape)


def is_row_order(value: Any) -> bool:
    """A dataset that shuffles its row numbers is still the same dataset."""
    if isinstance(value, list) and all(isinstance(item, int | np.integer) for item in value):
        value = np.array(value)
    # A few numbers in some order are more likely a setting, such as the axes of a transpose.
    if not isinstance(value, np.ndarray) or value.ndim != 1 or len(value) <= 8:
        return False
    return value.dtype.kind in "iu" and np.array_equal(np.sort(value), np.arange(len(value)))


def is_default(value: Any, default: Any) -> bool:
    is_plain = isinstance(value, bool | int | float | str) and not isinstance(default, np.ndarray)
    return value is default or (is_plain and value == default)


def _own_state(instance: Any) -> dict[str, Any]:
    """Without what the methods that a trial calls set anew, or collect results in."""
    changed: set[str | None] = set()
    is_callback = is_keras(instance, "callbacks.Callback")
    for method in users_methods(instance):
        name, code = method.__name__, method.__code__
        if name in _RESETTING_METHODS and (is_callback or is_keras(instance, "layers.Layer")):
            changed |= bytecode.attributes_stored(code)
        is_hook = is_callback and name.startswith("on_")
        if (is_hook or name == "__call__") and code.co_argcount:
            this = code.co_varnames[0]
            found = (use for use in bytecode.uses(code, [this]) if use.name == this)
            changed |= {use.attribute for use in found if use.method in _COLLECTING}
    changed |= {name for name, _ in inspect.getmembers_static(type(instance), _is_cache)}
    state = state_of(instance)
    return {k: v for k, v in state.items() if k not in changed and not is_row_order(v)}


def _is_cache(member: Any) -> bool:
    return isinstance(member, cached_property)


def _without(values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
