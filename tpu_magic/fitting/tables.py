"""What Keras does to a table before a model sees it."""

import itertools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import dense, leaves, nested_like
from tpu_magic.data.device_types import device_dtype, has_nan, refuse_wrapping
from tpu_magic.data.table import Batch, Table, pack
from tpu_magic.upstream.keras_trainer import all_layers


def read_table(model: Any, named: Mapping[str, Any]) -> Table:
    """Check x, y and the sample weights, given in that order under their arguments' names."""
    table = Table.read(named, text=_takes_text(model))
    for name, array in table.named_arrays():
        refuse_wrapping(array, name, device_dtype(array.dtype))
    x, y, weights = (*table.arrays, None, None)[:3]
    _refuse_narrow_inputs(model, x, table.names[0])
    if _has_sparse_loss(model) and len(leaves(y)) == 1 and has_nan(leaves(y)[0]):
        raise TpuMagicError(
            f"`{table.names[1]}` contains NaN, which a sparse categorical loss would take for a "
            "class. Remove those rows, or fill in a number and pass that as its `ignore_class`."
        )
    if weights is not None and not keras.tree.is_nested(weights) and keras.tree.is_nested(y):
        weights = nested_like(y, itertools.repeat(weights))
    arrays = pack(x, y, weights)
    if keras.config.backend() == "tensorflow":  # As Keras does, since tf.data cannot hold lists.
        arrays = keras.tree.lists_to_tuples(arrays)
    return Table(arrays, table.rows, table.names)


def with_class_weights(batch: Batch, class_weight: Mapping[Any, float]) -> Batch:
    """`batch` with each row weighted by its class, which is read from y as Keras reads it."""
    x, y, weights = (*batch, None, None)[:3]
    if weights is not None:
        raise TpuMagicError("Both `class_weight` and sample weights are given. Pass one of them.")
    if len(leaves(y)) != 1:
        raise TpuMagicError("`class_weight` needs exactly one target. Pass `sample_weight`.")
    labels = dense(leaves(y)[0])
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(axis=-1)
    classes, places = np.unique(np.round(labels.astype("float64")), return_inverse=True)
    by_class = np.array([class_weight.get(int(c), 1.0) for c in classes], keras.config.floatx())
    return x, y, by_class[places].reshape(labels.shape)


def _has_sparse_loss(model: Any) -> bool:
    loss = getattr(model, "loss", None)
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        return True
    return getattr(loss, "__name__", loss) == "sparse_categorical_crossentropy"


def _takes_text(model: Any) -> bool:
    if keras.config.backend() != "tensorflow":
        return False
    if any(tensor.dtype == "string" for tensor in getattr(model, "inputs", None) or ()):
        return True
    kinds = keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.Hashing
    return any(isinstance(layer, kinds) for layer in all_layers(model))


def _refuse_narrow_inputs(model: Any, x: Any, name: str) -> None:
    """A graph model casts `x` to the types of its `keras.Input`s, without a look at the values."""
    inputs = {tensor.name: tensor for tensor in getattr(model, "inputs", None) or ()}
    if isinstance(x, Mapping) and inputs.keys() <= x.keys():
        x = [x[key] for key in inputs]
    arrays = keras.tree.flatten(x)
    if len(arrays) == len(inputs):
        for array, tensor in zip(arrays, inputs.values(), strict=True):
            if array is not None and "int" in tensor.dtype:
                refuse_wrapping(array, name, np.dtype(tensor.dtype), "model input")
