"""Rows that a model prepares for itself, as a KerasHub task does, prepared once.

A task turns its arrays into a tf.data set, and maps `preprocess_samples` over the batches in each
epoch. Where the traced function reads nothing but its batch, the results are a table like any
other: it stays on the devices, and trials share it. Imported only for a tf.data set.
"""

from collections.abc import Hashable
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf
import xxhash
from cachetools import LRUCache

from tpu_magic.common.process import process_state
from tpu_magic.data.arrays import leaves
from tpu_magic.data.digest import digest_of
from tpu_magic.upstream import tf_pipelines
from tpu_magic.upstream.keras_trainer import all_layers
from tpu_magic.upstream.names import is_tested
from tpu_magic.upstream.tf_graphs import graph_digest, impure_operations
from tpu_magic.upstream.tf_pipelines import BATCH, BATCH_SIZE, DROPS_REMAINDER, INPUT, MAP, SLICES

# For one table, and for all. Small images can come out 200 times as large.
MOST_BYTES = psutil.virtual_memory().total // 10
_CACHED_BYTES = 2 * MOST_BYTES
# Tokenizers keep their vocabulary in such resources, and never change what a word gives.
_VOCABULARIES = ("LookupTable", "Sentencepiece")

Parts = tuple[Any, ...]  # x, y and the sample weights, each a nest of arrays or None.


def prepared_rows(model: keras.Model, dataset: Any) -> tuple[Parts, int] | None:
    """What the dataset gives in each epoch, and its batch size. None if it must be streamed."""
    if not hasattr(model, "preprocess_samples") or tf_pipelines.name_of(dataset) is not None:
        return None
    mapped = INPUT.of(dataset)
    if tf_pipelines.name_of(mapped) != MAP:
        return None
    batched = INPUT.of(mapped)
    is_own = tf_pipelines.mapped_function(mapped) == model.preprocess_samples
    if not (is_own and _is_batched_arrays(batched)) or not (function := _key_of(model, mapped)):
        return None
    slices, size = INPUT.of(batched), int(BATCH_SIZE.of(batched))
    # With the batch size, because a preprocessor may mix the rows of a batch.
    key = (function, _digest(slices.batch(len(slices)).get_single_element()), size)
    tables = process_state().setdefault("prepared rows", LRUCache(_CACHED_BYTES, _size_of))
    if key not in tables:
        tables[key] = _collected(dataset, len(slices), size)
    return tables[key] and (tables[key], size)


def as_evaluated(model: keras.Model, dataset: Any) -> Any:
    """The set that KerasHub's `evaluate` makes of batched arrays. None for any other case."""
    is_known = model.evaluate.__module__.startswith("keras_hub.") and is_tested("keras_hub")
    if not (is_known and _is_batched_arrays(dataset)):
        return None
    return dataset.map(model.preprocess_samples, tf.data.AUTOTUNE).prefetch(1)


def _is_batched_arrays(dataset: Any) -> bool:
    if tf_pipelines.name_of(dataset) != BATCH or DROPS_REMAINDER.of(dataset):
        return False
    slices = INPUT.of(dataset)
    return tf_pipelines.name_of(slices) == SLICES and len(slices) > 0 and _is_dense(slices)


def _is_dense(dataset: Any) -> bool:
    return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec))


def _key_of(model: keras.Model, mapped: Any) -> Hashable | None:
    """Equal for mapped functions that give the same results.

    None for one that draws random numbers, calls Python, or reads a variable or a file.
    """
    graph, is_stock = tf_pipelines.MAPPING.of(mapped).function, _is_stock(model)
    if not all(is_stock and kind.startswith(_VOCABULARIES) for kind in impure_operations(graph)):
        return None
    specs = tf.nest.flatten(mapped.element_spec)
    if not _is_dense(mapped) or any(s.dtype == tf.string or not s.shape.rank for s in specs):
        return None
    layout = INPUT.of(mapped).element_spec
    captured = [t.ref() if t.dtype == tf.resource else _digest(t) for t in graph.captured_inputs]
    return graph_digest(graph), *captured, repr((layout, mapped.element_spec))


def _is_stock(model: keras.Model) -> bool:
    """Whether only the libraries' own code prepares the rows."""
    preprocessor = getattr(model, "preprocessor", None)
    if preprocessor is not None and not isinstance(preprocessor, keras.Layer):
        return False
    layers = [] if preprocessor is None else all_layers(preprocessor)
    if any(type(layer) is keras.layers.Lambda or "call" in vars(layer) for layer in layers):
        return False
    code = (model.preprocess_samples, *map(type, layers))
    return all(each.__module__.startswith(("keras.", "keras_hub.")) for each in code)


def _collected(batches: Any, count: int, size: int) -> Parts | None:
    """All batches as one. None if that is too large, or their rows differ in shape or number."""
    arrays: list[Any] = []
    for start, batch in zip(range(0, count, size), batches, strict=True):
        parts = [tensor.numpy() for tensor in tf.nest.flatten(batch)]
        if not arrays:
            if sum(part[:1].nbytes for part in parts) * count > MOST_BYTES:
                return None
            arrays = [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
        for array, part in zip(arrays, parts, strict=True):
            if part.shape != array[start : start + size].shape:
                return None
            array[start : start + size] = part
    return keras.utils.unpack_x_y_sample_weight(tf.nest.pack_sequence_as(batch, arrays))


def _digest(tensors: Any) -> str:
    labelled = ((repr((t.shape, t.dtype)), np.asarray(t)) for t in tf.nest.flatten(tensors))
    return digest_of(labelled, xxhash.xxh3_128)


def _size_of(parts: Parts | None) -> int:
    # Each entry also holds its key, and so perhaps a vocabulary.
    return max(sum(array.nbytes for array in leaves(parts)), _CACHED_BYTES // 128)
