"""Writing a `.keras` file to memory, and watching what Keras puts in it."""

import io
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_SAVE = PrivateName("keras.src.saving.saving_lib", "save_model")
_SKIPPED = PrivateName("keras.src.saving.saving_lib", "get_attr_skipset", speeds_up="quick saving")
_NAME_OF = PrivateName("keras.src.saving.object_registration", "get_registered_name")
_DUMP = PrivateName("keras.src.utils.python_utils", "func_dump")
_TENSORFLOW = PrivateName("keras.src.utils.module_utils", "tensorflow", speeds_up="quick saving")
_IS_THERE = PrivateName(
    "keras.src.utils.module_utils.tensorflow", "_available", speeds_up="quick saving"
)

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
_cached_once = cache(cache)


def file_content(model: Any) -> bytes:
    """What `model.save` would write. That method takes only a path."""
    content = io.BytesIO()
    # Keras means to cache these, yet builds a new layer, metric and optimizer for each it saves.
    with without_importing_tensorflow(), _wrapping(_SKIPPED, _cached_once):
        _SAVE.get()(model, content)
    return content.getvalue()


def wrapping_names(wrap: Wrap) -> AbstractContextManager[None]:
    """Wrap the function that gives a class or a function its name in a file."""
    return _wrapping(_NAME_OF, wrap)


def wrapping_lambdas(wrap: Wrap) -> AbstractContextManager[None]:
    """Wrap the function that turns a lambda into its code, defaults and closure."""
    return _wrapping(_DUMP, wrap)


def without_importing_tensorflow() -> AbstractContextManager[None]:
    """Keras imports it, for seconds, only to see whether a value is one of its types."""
    if "tensorflow" in sys.modules or (lazy := _TENSORFLOW.get()) is None:
        return nullcontext()
    if _IS_THERE.name not in vars(lazy):  # Asking the lazy module itself would import it.
        _IS_THERE.missing()
        return nullcontext()
    return patched(lazy, _IS_THERE.name, False)


def _wrapping(private: PrivateName, wrap: Wrap) -> AbstractContextManager[None]:
    function = private.get()
    if function is None:
        return nullcontext()
    return patched(import_module(private.home), private.name, wrap(function))
