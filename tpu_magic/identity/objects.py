"""What counts of an object: what it was made from, and what it holds that a score can depend on."""

import inspect
import io
import random
import warnings
from argparse import Namespace
from collections import UserDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.identity import datasets, layers
from tpu_magic.identity.provenance import PLAIN, has_users_state, is_keras, is_users, state_of
from tpu_magic.identity.variables import enclosed_by
from tpu_magic.upstream import grain_steps, tf_pipelines

_UNUSED_BY_CALLBACKS = (
    *("filepath", "log_dir", "logdir", "backup_dir", "checkpoint_dir", "checkpoint_path"),
    *("output_dir", "output_path", "save_dir", "save_path", "log_file", "log_path"),
    *("verbose", "model", "params"),
)
_SET_BY_KERAS = ("name", "built", "compiled", "optimizer", "loss", "history", "stop_training")
_KNOWN_BY_REPR = ("DType", "TensorShape", "TensorSpec", "itemgetter", "attrgetter", "time")
# Packages whose objects hold nothing that a score depends on. `os.environ` counts by its entries.
_HARMLESS = (
    *("logging", "threading", "_thread", "_abc", "typing", "types", "dataclasses", "contextvars"),
    *("_contextvars", "tqdm", "matplotlib", "ipykernel", "ipywidgets", "IPython", "tpu_magic"),
    *("os", "jaxlib", "mlflow", "wandb", "tensorboard"),
)
_GENERATORS = (random.Random, np.random.RandomState)
# Each evaluation seeds these anew.
_PROCESS_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


class Summary(NamedTuple):
    tag: str
    held: list[Any]  # The values whose digests make up the object's.
    is_whole: bool = True


def summary_of(value: Any) -> Summary:
    """For an object that is no container, no array and none of the user's code."""
    kind = type(value)
    if isinstance(value, type):
        return Summary(_library_name(value), [])
    if isinstance(value, SimpleNamespace | Namespace):
        return Summary("namespace", [vars(value)])
    if is_tf_dataset(value):
        return Summary("dataset", [datasets.description_of(value)])
    if grain_steps.is_step(value):
        return Summary("grain", [kind, grain_steps.arguments(value)])
    if is_keras(value, "layers.Layer"):
        structure, is_whole = layers.structure_of(value, _made_from(value))
        return Summary("object", [kind, structure], is_whole)
    if has_users_state(value):
        return Summary("object", [kind, _made_from(value)])
    if wrapped := getattr(value, "__wrapped__", None):
        return Summary("wrapper", [wrapped])
    if isinstance(value, np.ufunc) or inspect.isroutine(value):
        return Summary(_library_name(value), _bound_in(value))
    if kind.__name__ in _KNOWN_BY_REPR:
        return Summary(repr(value), [])
    state, is_whole = _library_state(value)
    return Summary("object", [kind, state], is_whole)


def details_of(value: Any) -> list[Any]:
    """What a table, a container or a data set has that its digest does not show."""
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
    elif is_keras(value, "utils.PyDataset"):
        with suppress(Exception):  # It is endless, or the trial will report the error.
            found.append(len(value))
    return found


def is_symbolic(value: Any) -> bool:
    """Whether it looks like an array, and its values are none or are read as weights."""
    return is_keras(value, "Variable") or is_keras(value, "KerasTensor")


def is_on_disk(value: Any) -> bool:
    """Whether it is an array that reads its rows when they are asked for, as those of HDF5 do."""
    is_array = isinstance(getattr(value, "dtype", None), np.dtype)
    is_loaded = isinstance(value, np.ndarray | pd.Series | pd.Index)
    is_tensor = hasattr(value, "device") or hasattr(value, "numpy")
    return is_array and not is_loaded and not is_tensor and bool(value.shape)


def _library_state(value: Any) -> tuple[Any, bool]:
    """The state of a library's object, and whether that is all of it."""
    kind, state = type(value), getattr(value, "__dict__", {})
    has_devices = hasattr(kind, "num_replicas_in_sync") or hasattr(kind, "device_mesh")
    is_harmless = kind.__module__.partition(".")[0] in _HARMLESS or hasattr(kind, "__get__")
    if is_harmless or has_devices or any(value is own for own in _PROCESS_GENERATORS):
        return {}, True
    if is_symbolic(value):
        return tuple(value.shape), is_keras(value, "Variable")
    if hasattr(kind, "get_config") or is_keras(value, "callbacks.Callback"):
        return _made_from(value), True
    if hasattr(kind, "tocoo"):
        sparse = value.tocoo()
        return {"sparse": (sparse.shape, sparse.row, sparse.col, sparse.data)}, True
    if isinstance(value, np.random.Generator):
        seed: Any = value.bit_generator.seed_seq
        is_unseeded = isinstance(seed.entropy, int) and seed.entropy >= 1 << 64
        return (None if is_unseeded else [seed.entropy, seed.spawn_key]), True
    if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO):
        is_output = value.closed or value.writable()
        return ([] if is_output else [getattr(value, "name", None)]), True
    if hasattr(kind, "get_params"):  # An estimator of scikit-learn's, with all that it has learnt.
        return dict(sorted(state.items())), True
    if not state or isinstance(value, _GENERATORS):  # Compiled code shows its state only to pickle.
        with warnings.catch_warnings(action="ignore"):
            return value.__reduce_ex__(4)[1:3], True
    # Private attributes are mostly caches and handles, which differ in each process.
    public = {name: item for name, item in state.items() if not name.startswith("_")}
    return public, len(public) == len(state)


def _made_from(instance: Any) -> dict[str, Any]:
    """The arguments that a library's class was given, and the attributes that are the user's."""
    arguments = _arguments_of(instance)
    state = _own_state(instance) if has_users_state(instance) else {}
    if is_keras(instance, "callbacks.Callback"):
        arguments = _without(arguments, (*_UNUSED_BY_CALLBACKS, "filename", "append"))
        state = _without(state, _UNUSED_BY_CALLBACKS)
        if "min_delta" in arguments:  # Keras negates it in the first `fit`.
            arguments["min_delta"] = abs(arguments["min_delta"])
    elif is_keras(instance, "layers.Layer"):
        state = _without(state, _SET_BY_KERAS)
    elif is_keras(instance, "metrics.Metric"):  # Each epoch resets its variables.
        state = {k: v for k, v in _without(state, _SET_BY_KERAS).items() if not is_symbolic(v)}
    return arguments | state


def _arguments_of(instance: Any) -> dict[str, Any]:
    """Defaults are left out, so that an argument which an upgrade adds changes nothing."""
    defaults: dict[str, Any] = {}
    for kind in type(instance).__mro__[:-1]:
        if not is_users(kind) and inspect.isfunction(constructor := vars(kind).get("__init__")):
            for name, parameter in inspect.signature(constructor).parameters.items():
                defaults.setdefault(name, parameter.default)
    attributes = getattr(instance, "__dict__", {})
    config = layers.config_of(instance)
    if config is None:
        config = {name: value for name, value in attributes.items() if name in defaults}
    return {
        # A configuration has only the name of a function, and the attribute has its code.
        name: own if callable(own := attributes.get(name)) else layers.plain_config(config[name])
        for name in (*defaults, *sorted(config))
        if name in config and name != "name" and not _is_default(config[name], defaults.get(name))
    }


def _own_state(instance: Any) -> dict[str, Any]:
    kind = type(instance)
    is_dataset = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    return {
        name: value
        for name, value in state_of(instance).items()
        if not isinstance(getattr(kind, name, None), cached_property)
        # A data set that shuffles its row numbers is still the same data set.
        and not (is_dataset and (isinstance(value, _GENERATORS) or _is_row_order(value)))
    }


def _is_row_order(value: Any) -> bool:
    if isinstance(value, list) and all(isinstance(item, int | np.integer) for item in value):
        value = np.array(value)
    # A few numbers in some order are more likely a setting, such as the axes of a transpose.
    if not isinstance(value, np.ndarray) or value.ndim != 1 or len(value) <= 8:
        return False
    return value.dtype.kind in "iu" and np.array_equal(np.sort(value), np.arange(len(value)))


def _bound_in(routine: Any) -> list[Any]:
    """What a library's function was made with, such as the size that it gives to images."""
    if not isinstance(routine, FunctionType):
        owner = getattr(routine, "__self__", None)  # As in `look_up = table.get`.
        return [] if owner is None or isinstance(owner, ModuleType) else [owner]
    # Each of Keras's applications has a `preprocess_input` of its own.
    application = str(routine.__module__).partition(".applications.")[2]
    found: list[Any] = [application] if routine.__name__ == "preprocess_input" else []
    for name, enclosed in enclosed_by(routine).items():
        value = tf_pipelines.generator_in(enclosed) or enclosed
        is_plain = isinstance(value, (*PLAIN, tuple)) or hasattr(type(value), "__array__")
        if is_plain or callable(value) or has_users_state(value):
            found.append({name: value})
    return found


def _library_name(thing: Any) -> str:
    """Without the inner modules, which libraries rearrange."""
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return f"{package}.{getattr(thing, '__name__', '')}"


def _is_default(value: Any, default: Any) -> bool:
    is_plain = isinstance(value, bool | int | float | str) and not isinstance(default, np.ndarray)
    return value is default or (is_plain and value == default)


def _without(values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
