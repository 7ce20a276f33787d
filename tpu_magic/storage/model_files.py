"""A trained model to the content of a `.keras` file, and a file back to a model."""

import io
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import keras
from keras.src.saving import object_registration, saving_lib
from keras.src.utils import module_utils

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.common.patching import patched

# Keras means to cache these, yet builds a new layer, metric and optimizer for each that it saves.
_attributes_to_skip = cache(saving_lib.get_attr_skipset)


def serialise(model: keras.Model) -> tuple[bytes, dict[str, Any]]:
    """The file's content, and the classes and functions in it that are not Keras's own."""
    custom_objects = {}
    registered_name = object_registration.get_registered_name

    def noting(definition: Any) -> str:
        name = registered_name(definition)
        if not str(getattr(definition, "__module__", "")).startswith("keras."):
            custom_objects[name] = definition
        return name

    content = io.BytesIO()
    with _without_importing_tensorflow() as stack:
        stack.enter_context(patched(object_registration, "get_registered_name", noting))
        stack.enter_context(patched(saving_lib, "get_attr_skipset", _attributes_to_skip))
        saving_lib.save_model(model, content)
    return content.getvalue(), custom_objects


def load_model(path: Path, custom_objects: Mapping[str, Any], *, trusted: bool) -> keras.Model:
    """`trusted` files were written by this process, so the Python lambdas in them may run."""
    if not path.is_file():
        raise TpuMagicError(
            f"The model file {path} is missing. Restore it, or scan with `fresh=True`."
        )
    try:
        with _without_importing_tensorflow():
            return keras.saving.load_model(path, dict(custom_objects), safe_mode=not trusted)
    except Exception as error:  # Keras, h5py, zipfile and the user's own layers each have theirs.
        cause = first_cause(error)
        if "safe_mode" in str(error):
            cure = (
                f"If you trust it, use `keras.saving.load_model({str(path)!r}, safe_mode=False)`."
            )
        elif "Could not locate" in f"{error} {cause}" or "Could not interpret" in cause:
            cure = (
                "Pass your own layers and functions: `best_model(custom_objects={'Name': Name})`."
            )
        else:
            cure = "The file may be damaged, or a layer's `get_config` may be incomplete."
        raise TpuMagicError(f"The model in {path} does not load: {cause[:300]}\n{cure}") from error


def _without_importing_tensorflow() -> ExitStack:
    """Keras imports it, for seconds, only to see whether a value is one of its types."""
    stack = ExitStack()
    if "tensorflow" not in sys.modules:
        stack.enter_context(patched(module_utils.tensorflow, "_available", False))
    return stack
