"""Writing a `.keras` file to memory, and watching what Keras puts in it."""

import io
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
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
_SAVE_STATE = PrivateName("keras.src.saving.saving_lib", "_save_state")
_STORE = PrivateName("keras.src.saving.saving_lib", "H5IOStore")
_FILE = PrivateName("keras.src.saving.saving_lib.H5IOStore", "h5_file")
_IS_TRAINABLE = PrivateName("keras.Layer", "_trainable")
_MAY_TRAIN = PrivateName("keras.Layer", "_trainable_variables")
_ARGUMENTS = PrivateName("keras.Layer", "_auto_config")
# What `enable_lora` leaves on a KerasHub backbone, for `save_lora_weights`.
LORA_ATTRIBUTES = ("_lora_enabled_layers", "_lora_rank")

# Given a layer, its path in the file and the store of weights. Its block saves the layer.
Visit = Callable[[Any, str, Any], AbstractContextManager[None]]
# Called in place of a function, with that function and then its arguments.
Wrapper = Callable[..., Any]
_skipped = cache(lambda function, kind: function(kind))


def file_content(model: Any) -> bytes:
    """What `model.save` would write. That method takes only a path."""
    content = io.BytesIO()
    # Keras means to cache these, yet builds a new layer, metric and optimizer for each it saves.
    with without_importing_tensorflow(), _wrapping(_SKIPPED, _skipped):
        _SAVE.get()(model, content)
    return content.getvalue()


def visiting(visit: Visit) -> AbstractContextManager[None]:
    """Surround the saving of each layer, which includes that of the layers inside it."""

    def saving(save: Any, saveable: Any, weights_store: Any, assets_store: Any, **rest: Any) -> Any:
        is_new = id(saveable) not in rest["visited_saveables"]
        is_due = is_new and isinstance(saveable, import_module("keras").Layer)
        with visit(saveable, rest["inner_path"], weights_store) if is_due else nullcontext():
            return save(saveable, weights_store, assets_store, **rest)

    return _wrapping(_SAVE_STATE, saving)


def layers_by_path(model: Any) -> dict[str, Any]:
    """Its layers under the paths that they have in a file. Their names need not be unique."""
    layers = {}

    def visit(layer: Any, path: str, store: Any) -> AbstractContextManager[None]:
        layers[path] = layer
        return nullcontext()

    closed = _STORE.get()(io.BytesIO(), mode="w")
    closed.close()  # Keras writes nothing to it, and still walks the model.
    with visiting(visit), _wrapping(_SKIPPED, _skipped):
        _SAVE_STATE.get()(model, closed, None, inner_path="", visited_saveables=set())
    return layers


def hdf5_file(store: Any) -> Any:
    return _FILE.of(store)


def trainable_flags(layer: Any) -> list[bool]:
    """The layer's own, and those of its own weights that could train."""
    return [layer.trainable, *(weight.trainable for weight in _MAY_TRAIN.of(layer))]


def set_trainable_flags(layer: Any, flags: Sequence[bool]) -> None:
    """Setting `trainable` would overwrite those of the layers inside it."""
    _IS_TRAINABLE.set(layer, flags[0])
    for weight, flag in zip(_MAY_TRAIN.of(layer), flags[1:], strict=False):
        weight.trainable = flag


def arguments_of(layer: Any) -> dict[str, Any]:
    """The arguments that it was made with. Keras notes them only if all are plain values."""
    noted = _ARGUMENTS.of(layer)
    return {} if noted is None else dict(noted.config)


def dumping(of_names: Wrapper, of_lambdas: Wrapper) -> ExitStack:
    """Wrap how Keras names a class or function, and gets a lambda's code, defaults and closure."""
    with ExitStack() as stack:
        stack.enter_context(_wrapping(_NAME_OF, of_names))
        stack.enter_context(_wrapping(_DUMP, of_lambdas))
        return stack.pop_all()


def without_importing_tensorflow() -> AbstractContextManager[None]:
    """Keras imports it, for seconds, only to see whether a value is one of its types."""
    if "tensorflow" in sys.modules or (lazy := _TENSORFLOW.get()) is None:
        return nullcontext()
    if _IS_THERE.name not in vars(lazy):  # Asking the lazy module itself would import it.
        _IS_THERE.missing()
        return nullcontext()
    return patched(lazy, _IS_THERE.name, False)


def _wrapping(private: PrivateName, wrap: Wrapper) -> AbstractContextManager[None]:
    function = private.get()
    if function is None:
        return nullcontext()
    return patched(import_module(private.home), private.name, partial(wrap, function))
