"""A trained model as the content of a `.keras` file, with the code that the file lacks."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import Parameter, signature
from typing import Any

import keras
import numpy as np

from tpu_magic.common.notices import notify
from tpu_magic.common.patching import patched
from tpu_magic.storage.model_configs import OWN, WEIGHTS_ONLY, Config, lambdas_in, parts_of
from tpu_magic.storage.model_freezing import content_of
from tpu_magic.storage.model_parts import Frozen
from tpu_magic.upstream import keras_saving
from tpu_magic.upstream.keras_trainer import all_layers

Definitions = dict[str, Any]  # Classes, functions and lambdas that are not Keras's own, by name.
# What Keras raises for a layer whose arguments it cannot store.
UNSAVABLE = (NotImplementedError, TypeError, ValueError)
_KINDS_BY_NAME = ("activations", "losses", "metrics", "constraints", "initializers", "regularizers")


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
    placed = {name: lambdas[parts_of(entry)[0]] for name, entry in lambdas_in(config).items()}
    return config, named | placed


def compile_settings(model: keras.Model) -> Config:
    """Without an optimizer that Keras cannot describe, as `evaluate` needs none."""
    try:
        return dict(model.get_compile_config())
    except UNSAVABLE:
        with patched(model.optimizer, "get_config", dict):
            return dict(model.get_compile_config(), optimizer=None)


def is_taken(name: str) -> bool:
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
        if not isinstance(definition, type) and library != "tensorflow" and is_taken(name):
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
