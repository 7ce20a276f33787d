"""A tf.data set by its source, its steps and its length, without running it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.identity.places import files_among
from tpu_magic.identity.provenance import PLAIN
from tpu_magic.upstream import tf_pipelines


def description_of(dataset: Any) -> list[Any]:
    """Nested lists of plain values, tensors and the user's functions."""
    is_whole = hasattr(dataset, "cardinality")  # One that is spread over replicas has none.
    length = int(dataset.cardinality()) if is_whole else None
    return [length, repr(dataset.element_spec), _step(dataset, is_listing=False)]


def files_of(dataset: Any) -> list[str]:
    """The files that its steps name. TensorFlow opens them where no audit hook hears it."""
    return [path for texts in _texts(_step(dataset, False)) for path in files_among(texts)]


def _step(step: Any, is_listing: bool) -> Any:
    # Keras's `*_dataset_from_directory` shuffle the list of files, anew unless they are seeded.
    files = sorted(map(str, getattr(step, "file_paths", ())))
    is_listing = is_listing or bool(files)
    arguments = tf_pipelines.arguments(step)
    arguments.pop("file_paths", None)
    if name := tf_pipelines.name_of(step):
        seed = None if is_listing else tf_pipelines.given_seed(step)
        values = ([key, _value(value, is_listing)] for key, value in arguments.items())
        found = [name, seed, [pair for pair in values if pair[1] is not None]]
    else:
        found = _step(next(filter(is_tf_dataset, arguments.values())), is_listing)
    return [files, getattr(step, "class_names", None), found] if files else found


def _value(value: Any, is_listing: bool) -> Any:
    """None for TensorFlow's own bookkeeping."""
    if is_tf_dataset(value):
        return _step(value, is_listing)
    if isinstance(value, list | tuple):
        items = [_value(item, is_listing) for item in value]
        return items if any(item is not None for item in items) else None
    if isinstance(value, dict):
        return _value(sorted(value.items(), key=lambda pair: str(pair[0])), is_listing)
    if hasattr(value, "numpy"):
        if value.dtype.name in ("variant", "resource"):
            return None
        return np.sort(value, axis=0) if is_listing and len(value.shape) else value
    return value if isinstance(value, (*PLAIN, np.ndarray)) or callable(value) else None


def _texts(description: Any) -> Iterator[list[Any]]:
    if isinstance(description, list):
        for item in description:
            yield from _texts(item)
    elif hasattr(description, "numpy") and description.dtype.name == "string":
        yield np.ravel(description.numpy()).tolist()
    elif isinstance(description, np.ndarray) and description.dtype.hasobject:
        yield description.ravel().tolist()
