"""What is frozen in a model, which Keras's own file forgets or stores again for each trial."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy as np

from tpu_magic.common.patching import patched
from tpu_magic.data.weights import is_immutable, weight_digest
from tpu_magic.storage.model_parts import NOTES, Frozen, Notes
from tpu_magic.upstream import keras_saving

_WORTH_SHARING_BYTES = 10_000_000  # Below this, a file that Keras opens is worth more.
# In a layer that trains, smaller weights that do not are its statistics, which each trial changes.
_LARGE_WEIGHT_BYTES = 1 << 16
# Frozen weights by their digests, so that a base leaves its device once for all trials.
_on_host: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()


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
