"""A trained model as the content of a `.keras` file, with the code that the file lacks."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from tpu_magic.common.notices import notify
from tpu_magic.common.patching import patched
from tpu_magic.storage.model_configs import WEIGHTS_ONLY, Config, lambdas_in, parts_of
from tpu_magic.storage.model_freezing import content_of
from tpu_magic.storage.model_parts import Frozen
from tpu_magic.upstream.keras_saving import (
    without_importing_tensorflow,
    wrapping_lambdas,
    wrapping_names,
)

Definitions = dict[str, Any]  # Classes, functions and lambdas that are not Keras's own, by name.
# What Keras raises for a layer whose arguments it cannot store.
UNSAVABLE = (NotImplementedError, TypeError, ValueError)


def serialise(model: keras.Model) -> tuple[bytes, Frozen | None, Definitions]:
    """The file's content, the frozen weights that it leaves out, and its definitions.

    With None for those weights, it is a plain file. Of a model without a configuration, it has
    only the weights.
    """
    try:
        with _noting() as (named, lambdas):
            content, frozen = content_of(model)
    except UNSAVABLE as error:
        with _by_its_weights(model):
            content, frozen = content_of(model)
        reason = " ".join(str(error).split())[:200]
        notify(
            f"Only the weights are stored of a model that Keras cannot save: {reason}\n"
            "`best_model()` rebuilds it with your function. To use it anywhere else, give your "
            "own layers and models a `get_config`."
        )
        return content, frozen, {}
    _warn_of_namesakes(named)
    return content, frozen, describe(model)[1] if lambdas else named


def describe(model: keras.Model) -> tuple[Config, Definitions]:
    """The configuration that `serialise` would store, but for the code of its lambdas."""
    try:
        with _noting(numbering=True) as (named, lambdas):
            config = _config_of(model)
    except UNSAVABLE:
        with _by_its_weights(model):
            return _config_of(model), {}
    placed = {name: lambdas[parts_of(entry)[0]] for name, entry in lambdas_in(config).items()}
    return config, named | placed


def _warn_of_namesakes(named: Definitions) -> None:
    """Older Keras stores an activation that has the name of one of its own as only that name."""
    for name, definition in named.items():
        library = str(getattr(definition, "__module__", "")).partition(".")[0]
        is_namesake = name in vars(keras.activations) and library not in ("jax", "tensorflow")
        if is_namesake and keras.activations.serialize(definition) == name:
            notify(
                f"Your function `{name}` has the name of one of Keras's activations, which a "
                "stored model may get in its place. Rename it."
            )


def _config_of(model: keras.Model) -> Config:
    with without_importing_tensorflow():
        return dict(json.loads(json.dumps(keras.saving.serialize_keras_object(model))))


@contextmanager
def _noting(numbering: bool = False) -> Iterator[tuple[Definitions, list[Any]]]:
    """Collect what Keras names or dumps. `numbering` stores each lambda's number as its code."""
    named: Definitions = {}
    lambdas: list[Any] = []

    def noting_names(name_of: Callable[[Any], str]) -> Callable[[Any], str]:
        def noted(definition: Any) -> str:
            name = name_of(definition)
            if not str(getattr(definition, "__module__", "")).startswith("keras."):
                named[name] = definition
            return name

        return noted

    def noting_lambdas(dump: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def noted(function: Any) -> Any:
            code, defaults, closure = dump(function)
            lambdas.append(function)
            return len(lambdas) - 1 if numbering else code, _if_plain(defaults), _if_plain(closure)

        return noted

    with wrapping_names(noting_names), wrapping_lambdas(noting_lambdas), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
        yield named, lambdas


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
