"""A Keras model or layer: its configuration, its wiring and its weights."""

import inspect
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from tpu_magic.data.digest import digest_of
from tpu_magic.identity.provenance import has_users_state, is_keras

_GRAPH = ("layers", "input_layers", "output_layers", "build_input_shape")
_SERIALISATION = ("name", "module", "registered_name", "shared_object_id", "build_config")


def structure_of(layer: Any, arguments: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Its arguments, flags, inner layers and wiring, and whether all of that could be seen."""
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
        metrics = plain_config((layer.get_compile_config() or {}).get("metrics"))
        structure["compiled"] = [layer.optimizer, layer.loss, metrics]
    config = config_of(layer)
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
                found.append(_digest("vocabulary", np.array(list(value.get_vocabulary()), str)))
    for weight in weights.values():
        with suppress(Exception):  # On JAX, an interrupted `fit` leaves it without a value.
            label = f"{tuple(weight.shape)} {weight.dtype} {weight.trainable}"
            found.append(_digest(label, np.asarray(weight.numpy())))
    return found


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
        settings = sorted(item for item in inner.items() if item[0] not in _SERIALISATION)
        inner = {name: plain_config(value) for name, value in settings if value is not None}
    return [config["class_name"], inner]


def _digest(label: str, array: np.ndarray) -> str:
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
    operations = [plain_config(entry) for entry in config["layers"] if entry["name"] not in layers]
    return [calls, operations, by_position([config["input_layers"], config["output_layers"]])]


def _calls(entry: dict[str, Any], layer: Any) -> list[Any]:
    """Without the defaults of `call`, which only some releases of Keras record."""
    parameters = {} if layer is None else inspect.signature(layer.call).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    return [
        [call["args"], {k: v for k, v in call["kwargs"].items() if v is not defaults.get(k)}]
        for call in entry["inbound_nodes"]
    ]
