"""What counts of an object: what it was made from, and what it holds that a score can depend on."""

import inspect
import io
import random
import warnings
from argparse import Namespace
from collections import UserDict, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xxhash

from tpu_magic.data.arrays import is_tf_dataset
from tpu_magic.data.digest import digest_of
from tpu_magic.identity.reach import (
    PLAIN,
    PROCESS_GENERATORS,
    enclosed_by,
    has_users_state,
    is_keras,
    is_users,
    state_of,
)
from tpu_magic.storage.values import defaults_of
from tpu_magic.upstream import grain_steps, tf_pipelines

_UNUSED_BY_CALLBACKS = (
    *("filepath", "log_dir", "logdir", "backup_dir", "checkpoint_dir", "checkpoint_path"),
    *("output_dir", "output_path", "save_dir", "save_path", "log_file", "log_path"),
    *("verbose", "model", "params"),
)
_SET_BY_KERAS = ("name", "built", "compiled", "optimizer", "loss", "history", "stop_training")
_KNOWN_BY_REPR = ("DType", "TensorShape", "TensorSpec", "itemgetter", "attrgetter")
# Packages whose objects hold nothing that a score depends on. `os.environ` counts by its entries.
_HARMLESS = (
    *("logging", "threading", "_thread", "_abc", "typing", "types", "dataclasses", "contextvars"),
    *("_contextvars", "tqdm", "matplotlib", "ipykernel", "ipywidgets", "IPython", "tpu_magic"),
    *("os", "jaxlib", "mlflow", "wandb", "tensorboard"),
)
_GENERATORS = (random.Random, np.random.RandomState)
_GRAPH = ("layers", "input_layers", "output_layers", "build_input_shape")
_SERIALISATION = ("name", "module", "registered_name", "shared_object_id", "build_config")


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
        return Summary("dataset", [pipeline_of(value)])
    if grain_steps.is_step(value):
        return Summary("grain", [kind, grain_steps.arguments(value)])
    if is_keras(value, "layers.Layer"):
        structure, is_whole = _structure_of(value, _made_from(value))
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
    if is_harmless or has_devices or id(value) in PROCESS_GENERATORS:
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
    defaults = defaults_of(kind for kind in type(instance).__mro__ if not is_users(kind))
    attributes = getattr(instance, "__dict__", {})
    config = _config_of(instance)
    if config is None:
        config = {name: value for name, value in attributes.items() if name in defaults}
    return {
        # A configuration has only the name of a function, and the attribute has its code.
        name: own if callable(own := attributes.get(name)) else _plain_config(config[name])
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


def _structure_of(layer: Any, arguments: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """A layer's arguments, flags, inner layers and wiring, and whether all could be seen."""
    is_graph = is_keras(layer, "Function")
    is_container = is_graph or is_keras(layer, "Sequential")
    replaced = ("trainable", "dtype", *(_GRAPH if is_container else ()))
    structure = {name: value for name, value in arguments.items() if name not in replaced}
    if (layer.trainable, layer.dtype_policy.name) != (True, "float32"):
        structure |= {"trainable": layer.trainable, "dtype": layer.dtype_policy.name}
    if is_container:
        structure["layers"] = layer.layers
    if is_container and layer.weights:  # Without any, it may have been built only to be looked at.
        structure["inputs"] = [tuple(one.shape[1:]) for one in getattr(layer, "inputs", None) or ()]
    if getattr(layer, "compiled", False):
        metrics = _plain_config((layer.get_compile_config() or {}).get("metrics"))
        structure["compiled"] = [layer.optimizer, layer.loss, metrics]
    config = _config_of(layer)
    if is_graph and config is not None and "input_layers" in config:
        structure["wiring"] = _wiring(layer, config)
    is_seen = config is not None or (not is_graph and (is_container or has_users_state(layer)))
    return structure, is_seen


def weights_in(objects: Iterable[Any]) -> list[str]:
    """A digest of each weight and vocabulary among them. Only one is on the host at a time."""
    weights, found = {}, []
    for value in objects:
        if is_keras(value, "Variable"):
            weights[id(value)] = value
        elif is_keras(value, "layers.Layer"):
            weights |= {id(weight): weight for weight in value.weights}
            with suppress(Exception):  # Most layers have none, and others have none yet.
                found.append(
                    _array_digest("vocabulary", np.array(list(value.get_vocabulary()), str))
                )
    for weight in weights.values():
        with suppress(Exception):  # On JAX, an interrupted `fit` leaves it without a value.
            label = f"{tuple(weight.shape)} {weight.dtype} {weight.trainable}"
            found.append(_array_digest(label, np.asarray(weight.numpy())))
    return found


def _config_of(instance: Any) -> dict[str, Any] | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of lambdas, which nobody is saving.
            return dict(instance.get_config())
    except Exception:  # It has none, or it is the user's own and may raise anything.
        return None


def _plain_config(config: Any) -> Any:
    """Without the names that Keras numbers anew in each kernel, and without its bookkeeping."""
    if type(config) in (list, tuple):
        return [_plain_config(item) for item in config]
    if not isinstance(config, dict) or "class_name" not in config:
        return config
    if config["class_name"] == "__lambda__":  # Its bytes hold the name of the cell's file.
        return "lambda"
    inner = config.get("config")
    if isinstance(inner, dict):
        settings = sorted(item for item in inner.items() if item[0] not in _SERIALISATION)
        inner = {name: _plain_config(value) for name, value in settings if value is not None}
    return [config["class_name"], inner]


def _array_digest(label: str, array: np.ndarray) -> str:
    return digest_of([(label, array)], xxhash.xxh3_128)


def _wiring(model: Any, config: dict[str, Any]) -> list[Any]:
    """Who feeds whom, by position, because the names differ from one kernel to the next."""
    positions = {entry["name"]: position for position, entry in enumerate(config["layers"])}
    layers = {layer.name: layer for layer in model.layers}

    def by_position(value: Any) -> Any:
        if isinstance(value, dict):
            if value.get("class_name") == "__keras_tensor__":
                return by_position(value["config"]["keras_history"])
            return {key: by_position(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [by_position(item) for item in value]
        return positions.get(value, value) if isinstance(value, str) else value

    calls = [by_position(_calls(entry, layers.get(entry["name"]))) for entry in config["layers"]]
    # Such as the `+` of a skip connection, which is no layer.
    operations = [_plain_config(entry) for entry in config["layers"] if entry["name"] not in layers]
    return [calls, operations, by_position([config["input_layers"], config["output_layers"]])]


def _calls(entry: dict[str, Any], layer: Any) -> list[Any]:
    """Without the defaults of `call`, which only some releases of Keras record."""
    parameters = {} if layer is None else inspect.signature(layer.call).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return [
        [call["args"], {k: v for k, v in call["kwargs"].items() if v is not defaults.get(k)}]
        for call in entry["inbound_nodes"]
    ]


def pipeline_of(dataset: Any) -> list[Any]:
    """A tf.data set's length, source and steps: lists of values, tensors and the user's code."""
    is_whole = hasattr(dataset, "cardinality")  # One that is spread over replicas has none.
    length = int(dataset.cardinality()) if is_whole else None
    return [length, repr(dataset.element_spec), _pipeline_step(dataset, is_listing=False)]


def _pipeline_step(step: Any, is_listing: bool) -> Any:
    # Keras's `*_dataset_from_directory` shuffle the list of files, anew unless they are seeded.
    files = sorted(map(str, getattr(step, "file_paths", ())))
    is_listing = is_listing or bool(files)
    arguments = tf_pipelines.arguments(step)
    arguments.pop("file_paths", None)
    if name := tf_pipelines.name_of(step):
        seed = None if is_listing else tf_pipelines.given_seed(step)
        values = ([key, _step_argument(value, is_listing)] for key, value in arguments.items())
        found = [name, seed, [pair for pair in values if pair[1] is not None]]
    else:
        found = _pipeline_step(next(filter(is_tf_dataset, arguments.values())), is_listing)
    return [files, getattr(step, "class_names", None), found] if files else found


def _step_argument(value: Any, is_listing: bool) -> Any:
    """None for TensorFlow's own bookkeeping."""
    if is_tf_dataset(value):
        return _pipeline_step(value, is_listing)
    if isinstance(value, list | tuple):
        items = [_step_argument(item, is_listing) for item in value]
        return items if any(item is not None for item in items) else None
    if isinstance(value, dict):
        return _step_argument(sorted(value.items(), key=lambda pair: str(pair[0])), is_listing)
    if hasattr(value, "numpy"):
        if value.dtype.name in ("variant", "resource"):
            return None
        return np.sort(value, axis=0) if is_listing and len(value.shape) else value
    return value if isinstance(value, (*PLAIN, np.ndarray)) or callable(value) else None
