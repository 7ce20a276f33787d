"""A Keras model or layer: its structure, and what it has only once it is built or compiled."""

import inspect
from typing import Any

import numpy as np

from tpu_magic.data.digest import digest_of
from tpu_magic.identity.objects import config_of, is_keras, made_from, plain_config
from tpu_magic.identity.provenance import has_users_state

_GRAPH = ("layers", "input_layers", "output_layers", "build_input_shape")


def structure_of(layer: Any) -> tuple[dict[str, Any], bool]:
    """Its configuration, flags, inner layers and wiring, and whether all of that could be seen."""
    is_graph = is_keras(layer, "Function")
    is_container = is_graph or is_keras(layer, "Sequential")
    config = config_of(layer)
    structure = {k: v for k, v in made_from(layer).items() if not (is_container and k in _GRAPH)}
    structure |= {"trainable": layer.trainable, "dtype": layer.dtype_policy.name}
    if _is_last_axis(layer, structure.get("axis")):
        del structure["axis"]
    if is_container:
        structure["layers"] = layer.layers
    if is_graph and config is not None and "input_layers" in config:
        structure["wiring"] = _wiring(layer, config)
    is_seen = config is not None or (not is_graph and (is_container or has_users_state(layer)))
    return dict(sorted(structure.items())), is_seen


def shapes_of(layer: Any) -> list[Any]:
    weights = [(tuple(weight.shape), weight.dtype, weight.trainable) for weight in layer.weights]
    inputs = getattr(layer, "inputs", None) if is_keras(layer, "Sequential") else None
    return [weights, [tuple(tensor.shape[1:]) for tensor in inputs or ()]]


def compile_settings_of(layer: Any) -> dict[str, Any] | None:
    if not getattr(layer, "compiled", False):
        return None
    metrics = plain_config(layer.get_compile_config().get("metrics"))
    return {"optimizer": layer.optimizer, "loss": layer.loss, "metrics": metrics}


def weights_of(layer: Any) -> list[str]:
    """A digest of each weight, and of the vocabulary. Only one is on the host at a time."""
    found = [digest_of([("", np.asarray(weight.numpy()))]) for weight in layer.weights]
    if hasattr(layer, "get_vocabulary"):
        found.append(digest_of([("", np.array(layer.get_vocabulary(), dtype=str))]))
    return found


def _is_last_axis(layer: Any, axis: Any) -> bool:
    """When some layers are built, they turn their default of -1 into a list such as [3]."""
    if not isinstance(axis, list):
        return False
    shape = (layer.get_build_config() or {}).get("input_shape", ())
    return axis in ([-1], [len(shape) - 1])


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
