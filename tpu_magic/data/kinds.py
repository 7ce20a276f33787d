"""Telling a stream of batches from a table of rows. Imports no framework."""

from collections.abc import Mapping, Sequence
from typing import Any

# Tables that NumPy cannot read.
SHAPELESS_TENSORS = ("RaggedTensor", "SparseTensor", "BCOO")


def is_stream(value: Any) -> bool:
    """Whether it hands out batches: a PyDataset, a tf.data set, a generator or the like."""
    if _descends_from(value, "keras", "PyDataset"):
        return True
    if isinstance(value, Sequence | Mapping | set) or type(value).__name__ in SHAPELESS_TENSORS:
        return False
    if hasattr(value, "__array__") or hasattr(value, "tocsr"):
        return False
    return callable(value) or hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def is_tf_dataset(value: Any) -> bool:
    return _descends_from(value, "tensorflow", "DatasetV2", "DistributedDatasetInterface")


def only_describes(value: Any) -> bool:
    """Whether it is a tf.data or grain set, which no reader changes, or a constant of one."""
    is_grain = _descends_from(value, "grain", "MapDataset", "IterDataset", "DataLoader")
    return is_grain or is_tf_dataset(value) or _descends_from(value, "tensorflow", "EagerTensor")


def _descends_from(value: Any, library: str, *names: str) -> bool:
    # By name, because importing TensorFlow only to ask would take seconds, and perhaps the TPU.
    return any(
        kind.__name__ in names and kind.__module__.startswith(library)
        for kind in type(value).__mro__
    )
