"""A trained model as the content of a `.keras` file, with the code that the file lacks."""

import base64
import copy
import json
import marshal
import math
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import Parameter, signature
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy as np

from tpu_magic.common.notices import notify
from tpu_magic.common.patching import patched
from tpu_magic.data.weights import is_immutable, weight_digest
from tpu_magic.storage.model_parts import NOTES, Config, Frozen, Notes
from tpu_magic.upstream import keras_saving
from tpu_magic.upstream.keras_trainer import all_layers

Definitions = dict[str, Any]  # Classes, functions and lambdas that are not Keras's own, by name.
# What Keras raises for a layer whose arguments it cannot store.
UNSAVABLE = (NotImplementedError, TypeError, ValueError)
_KINDS_BY_NAME = ("activations", "losses", "metrics", "constraints", "initializers", "regularizers")
_WORTH_SHARING_BYTES = 10_000_000  # Below this, a file that Keras opens is worth more.
# In a layer that trains, smaller weights that do not are its statistics, which each trial changes.
_LARGE_WEIGHT_BYTES = 1 << 16
# Frozen weights by their digests, so that a base leaves its device once for all trials.
_on_host: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
# The only key for a model that Keras cannot describe. Its value lists the weights' shapes.
WEIGHTS_ONLY = "weights_only"
# Before the name of a user's function that Keras would take for one of its own.
OWN = "own>"
_SETTINGS = {"compile_config", "build_config"}
_INCIDENTAL = {"code", "seed", "shared_object_id"}


def serialise(model: keras.Model) -> tuple[bytes, Frozen | None, Definitions]:
    """The file's content, the frozen weights that it leaves out, and its definitions.

    With None for those weights, it is a plain file. Of a model without a configuration, it has
    only the weights.
    """
    try:
        with _noting(model) as (named, lambdas):
            content, frozen = content_of(model)
    except UNSAVABLE as error:
        notify(
            "Only the weights are stored of a model that Keras cannot save: "
            f"{' '.join(str(error).split())[:200]}\n`best_model()` rebuilds it with your function. "
            "To use it anywhere else, give your own layers and models a `get_config`."
        )
        with _by_its_weights(model):
            return *content_of(model), {}
    return content, frozen, describe(model)[1] if lambdas else named


def describe(model: keras.Model) -> tuple[Config, Definitions]:
    """The configuration that `serialise` would store, but for the code of its lambdas."""
    try:
        with _noting(model, numbering=True) as (named, lambdas):
            config = _config_of(model)
    except UNSAVABLE:
        with _by_its_weights(model):
            return _config_of(model), {}
    placed = {name: lambdas[_parts_of(entry)[0]] for name, entry in lambdas_in(config).items()}
    return config, named | placed


def compare(model: keras.Model, stored: Config) -> tuple[Definitions, bool]:
    """The definitions that the model has for a stored one, and whether the same code made both."""
    if not model.built and type(model).__name__ == stored.get("class_name"):
        with suppress(Exception):  # It may be another model, for inputs of another shape.
            model.build_from_config(stored["build_config"])
            model.built = True
    config, found = describe(model)
    # A lambda has no name, so it counts only in the same place of the same kind of model.
    lambdas, wanted = {name: found.pop(name) for name in lambdas_in(config)}, lambdas_in(stored)
    is_alike = _outline(config) == _outline(stored) and all(
        _is_stored_as(lambdas[name], wanted[name]) for name in lambdas.keys() & wanted.keys()
    )
    return found | lambdas if is_alike else found, is_alike


def compile_settings(model: keras.Model) -> Config:
    """Without an optimizer that Keras cannot describe, as `evaluate` needs none."""
    try:
        return dict(model.get_compile_config())
    except UNSAVABLE:
        with patched(model.optimizer, "get_config", dict):
            return dict(model.get_compile_config(), optimizer=None)


def _is_taken(name: str) -> bool:
    """Whether Keras would find something of its own under that name, given nothing else."""
    for kind in (getattr(keras, each) for each in _KINDS_BY_NAME):
        with suppress(TypeError, ValueError):
            return hasattr(kind, name) or kind.get(name) is not None
    return False


def _config_of(model: keras.Model) -> Config:
    with keras_saving.without_importing_tensorflow():
        return dict(json.loads(json.dumps(keras.saving.serialize_keras_object(model))))


@contextmanager
def _noting(model: keras.Model, numbering: bool = False) -> Iterator[tuple[Definitions, list[Any]]]:
    """Collect what Keras names or dumps. `numbering` stores each lambda's number as its code."""
    named: Definitions = {}
    lambdas: list[Any] = []

    def noted_name(name_of: Callable[[Any], str], definition: Any) -> str:
        name = name_of(definition)
        library = str(getattr(definition, "__module__", "")).partition(".")[0]
        if library == "keras" or (library, name) == ("talos", "ClassificationMetric"):
            return name
        # TensorFlow's functions compute what their namesakes do, and JAX's do not.
        if not isinstance(definition, type) and library != "tensorflow" and _is_taken(name):
            name = OWN + name
        while named.setdefault(name, definition) != definition:  # As from a factory.
            name += "'"
        return name

    def noted_lambda(dump: Callable[[Any], Any], function: Any) -> Any:
        code, defaults, closure = dump(function)
        lambdas.append(function)
        return len(lambdas) - 1 if numbering else code, _if_plain(defaults), _if_plain(closure)

    with keras_saving.dumping(noted_name, noted_lambda) as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
        # `describe` also takes an optimizer or a metric, which has no layers.
        for layer in all_layers(model) if isinstance(model, keras.Layer) else ():
            if not _is_of_keras(type(layer).get_config) and _is_of_keras(type(layer).from_config):
                complete = partial(_complete_config, layer, layer.get_config)
                stack.enter_context(patched(layer, "get_config", complete))
        yield named, lambdas


def _complete_config(layer: keras.Layer, get_config: Callable[[], Config]) -> Config:
    """An argument that a user's `get_config` leaves out would come back as its default."""
    optional = signature(type(layer).__init__).parameters
    given = {
        name: value
        for name, value in keras_saving.arguments_of(layer).items()
        if name in optional and optional[name].default not in (value, Parameter.empty)
    }
    return given | get_config()


def _is_of_keras(method: Any) -> bool:
    return str(method.__module__).startswith("keras")


def _if_plain(values: Any) -> Any:
    """Keras reads a lambda's values back only as JSON, and fails to save many other kinds."""
    try:
        json.dumps(values, default=np.generic.item)
    except (TypeError, ValueError):
        return None
    return values


@contextmanager
def _by_its_weights(model: keras.Model) -> Iterator[None]:
    shapes = sorted(list(weight.shape) for weight in model.weights)
    with (
        patched(model, "get_config", lambda: {WEIGHTS_ONLY: shapes}),
        patched(model, "get_compile_config", lambda: None),
    ):
        yield


def content_of(model: keras.Model) -> tuple[bytes, Frozen | None]:
    """A `.keras` file with notes, and the weights that it leaves out. None for a plain file."""
    weights = model.weights
    frozen_bytes = sum(_size(weight) for weight in weights if not weight.trainable)
    has_adapters = any(weight.name.startswith("lora_") for weight in weights)
    noting = _FrozenNotes(in_parts=has_adapters or frozen_bytes >= _WORTH_SHARING_BYTES)
    with keras_saving.visiting(noting.visit):
        return keras_saving.file_content(model), noting.frozen


def freeze_as_noted(model: keras.Model, notes: Notes) -> dict[str, Any]:
    """Give the model its flags, and adapters that are yet to be filled. Returns its layers."""
    layers = keras_saving.layers_by_path(model) if notes else {}
    for path, lora in notes.get("lora", {}).items():
        if not layers[path].lora_enabled:
            layers[path].enable_lora(lora["rank"])
        layers[path].lora_alpha = lora["alpha"]  # Keras 3.13 drops it when it builds a layer.
    for path, attributes in notes.get("backbones", {}).items():
        for name in attributes.keys() & set(keras_saving.LORA_ATTRIBUTES):
            setattr(layers[path], name, attributes[name])
    for path, layer in layers.items():
        trains = [True] * len(keras_saving.trainable_flags(layer))
        keras_saving.set_trainable_flags(layer, notes["trainable"].get(path, trains))
    return layers


def adapters_of(layer: Any) -> list[keras.Variable]:
    """Its two LoRA factors, or none."""
    names = (f"lora_{weight}_{factor}" for weight in ("kernel", "embeddings") for factor in "ab")
    return [getattr(layer, name) for name in names if hasattr(layer, name)]


class _FrozenNotes:
    """Follows Keras through one model, and notes what is frozen in it.

    Keras's own file loses a KerasHub backbone's `trainable` flags, merges LoRA adapters into their
    kernels, and stores frozen weights again for each trial. Keras still asks each layer for its
    weights, so the notes name layers by their paths in its file.
    """

    def __init__(self, in_parts: bool) -> None:
        self.frozen: dict[str, np.ndarray] | None = {} if in_parts else None
        self._notes: Notes = {"trainable": {}, "lora": {}, "backbones": {}, "shared": {}}

    @contextmanager
    def visit(self, layer: Any, path: str, store: Any) -> Iterator[None]:
        if not all(flags := keras_saving.trainable_flags(layer)):
            self._notes["trainable"][path] = flags
        with ExitStack() as stack:
            if self.frozen is not None:
                if not path:  # Without a name to store, only layers with weights get a group.
                    make = store.make
                    stack.enter_context(patched(store, "make", lambda at, metadata=None: make(at)))
                stack.enter_context(self._apart(layer, path, store))
            yield
        if not path and (self.frozen is not None or self._notes["trainable"]):
            keras_saving.hdf5_file(store).attrs[NOTES] = json.dumps(self._notes, default=_plain)

    @contextmanager
    def _apart(self, layer: Any, path: str, store: Any) -> Iterator[None]:
        """For a block, the layer saves neither its frozen weights nor a merged kernel."""
        own = vars(layer)  # Setting an attribute of a layer is slow.
        if attributes := {name: own[name] for name in keras_saving.LORA_ATTRIBUTES if name in own}:
            self._notes["backbones"][path] = attributes
        replaced: dict[str, Any] = {
            "save_own_variables": partial(self._save, layer, layer.save_own_variables, path)
        }
        if own.get("lora_enabled") and (adapters := adapters_of(layer)):
            replaced["lora_enabled"] = False
            self._notes["lora"][path] = {
                "rank": layer.lora_rank,
                "alpha": layer.lora_alpha,
                "is_quantized": layer.quantization_mode is not None,
            }
            group = store.make(f"{NOTES}/{path}")
            group["a"], group["b"] = adapters
        before = {name: own[name] for name in replaced if name in own}
        own.update(replaced)
        try:
            yield
        finally:
            del own["save_own_variables"]
            own.update(before)

    def _save(self, layer: Any, save: Any, path: str, group: Any) -> None:
        assert self.frozen is not None
        values: dict[str, Any] = {}
        save(values)
        for key, value in values.items():
            is_frozen = isinstance(value, keras.Variable) and not value.trainable
            if is_frozen and (not layer.trainable or _size(value) >= _LARGE_WEIGHT_BYTES):
                digest = weight_digest(value)
                self._notes["shared"][f"{path}/vars/{key}"] = [digest, value.dtype]
                if (copy := _on_host.get(digest)) is None:
                    array = value.value  # A view will do, of an array that cannot change.
                    copy = np.asarray(array) if is_immutable(array) else np.asarray(value.numpy())
                self.frozen[digest] = _on_host[digest] = copy
            else:
                group[key] = value


def _size(weight: keras.Variable) -> int:
    return math.prod(weight.shape) * np.dtype(weight.dtype).itemsize


def _plain(value: Any) -> Any:
    """A rank may be one of NumPy's numbers, and a layer's lists are of Keras's own kind."""
    return value.item() if isinstance(value, np.generic) else list(value)


def lambdas_in(config: Config) -> dict[str, Config]:
    """Each lambda's entry, under a name made from its place in `config`."""
    return {
        f"<lambda at {place}>": entry
        for place, entry in _entries(config)
        if entry.get("class_name") == "__lambda__"
    }


def functions_in(config: Config) -> set[str]:
    """The names of the functions and lambdas that it refers to."""
    entries = (entry for _, entry in _entries(config) if entry.get("class_name") == "function")
    return {str(entry.get("config")) for entry in entries} | lambdas_in(config).keys()


def namesakes_in(config: Config, *, compiled: bool) -> set[str]:
    """The names of the user's classes in it that Keras would take for its own."""
    entries = (entry for _, entry in _entries(config, skipped=() if compiled else _SETTINGS))
    own = (entry for entry in entries if not str(entry.get("module")).startswith("keras"))
    classes = (entry for entry in own if entry.get("class_name") != "function")
    return set(filter(_is_taken, {str(entry.get("registered_name")) for entry in classes}))


def under_stored_names(definitions: Mapping[str, Any], config: Config) -> dict[str, Any]:
    named = functions_in(config)
    return {OWN + name if OWN + name in named else name: it for name, it in definitions.items()}


def _parts_of(entry: Config) -> list[Any]:
    """A lambda's code, defaults and closure. A `Lambda` layer stores them in a form of its own."""
    stored = entry["config"]
    return list(stored.get("value") or map(stored.get, ("code", "defaults", "closure")))


def _is_stored_as(function: FunctionType, entry: Config) -> bool:
    """Whether the entry has the function's instructions. It is read, and never run."""

    def essence(code: CodeType) -> tuple[Any, ...]:
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        return code.co_code, code.co_names, constants

    try:
        stored = marshal.loads(base64.b64decode(_parts_of(entry)[0]))
        return essence(stored) == essence(function.__code__)
    except (AttributeError, EOFError, TypeError, ValueError):
        return False


def with_lambdas_by_name(config: Config, names: Container[str]) -> Config:
    """A copy in which those lambdas refer to `custom_objects`, in place of their stored code."""
    config = copy.deepcopy(config)
    for name, entry in lambdas_in(config).items():
        if name in names:
            entry.clear()
            entry.update(
                module="builtins", class_name="function", config=name, registered_name=name
            )
    return config


def _outline(config: Config) -> list[Any]:
    """What the same code gives each time, before and after training: kinds and sizes, not rates."""
    parts: list[Any] = []
    for _, entry in _entries(config, skipped=_SETTINGS):
        sizes = {k: v for k, v in entry.items() if type(v) is int and k not in _INCIDENTAL}
        parts += [entry.get("class_name"), entry.get(WEIGHTS_ONLY), sizes]
        if entry.get("class_name") == "__lambda__":
            parts += _parts_of(entry)[1:]
    return [part for part in parts if part]


def _entries(
    value: Any, place: str = "", skipped: Container[str] = ()
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield place, value
        for key, item in value.items():
            if key not in skipped:
                yield from _entries(item, f"{place}/{key}", skipped)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _entries(item, f"{place}/{index}", skipped)
