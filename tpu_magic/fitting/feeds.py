"""From the data arguments of `fit`, `evaluate` and `predict` to feeds, before any work starts."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.data.arrays import (
    device_dtype,
    has_nan,
    is_stream,
    is_tf_dataset,
    leaves,
    map_leaves,
    nested_like,
    refuse_wrapping,
)
from tpu_magic.data.batches import Batches, TableBatches
from tpu_magic.data.streams import Stream, open_stream
from tpu_magic.data.table import PARTS, Table, pack, with_class_weights
from tpu_magic.fitting.engine import FitScope
from tpu_magic.fitting.stream_batches import StreamBatches
from tpu_magic.upstream.keras_trainer import all_layers

_KERAS_BATCH_SIZE = 32


@dataclass(frozen=True)
class Input:
    """A table or a stream as the user passed it, under the name that refusals give it."""

    data: Any
    name: str
    # Of a table that stands for a model's own stream, whose batches and order it keeps.
    batch_size: int | None = None


def read_input(scope: FitScope, model: keras.Model, *parts: Any, name: str = "x") -> Input:
    """Check x, y and the sample weights, or the parts of the argument `name`."""
    x, names = parts[0], PARTS if name == "x" else [f"{name}[{place}]" for place in range(3)]
    named = dict(zip(names, parts, strict=False))
    if not is_stream(x):
        return Input(read_table(model, named), name)
    for other, value in list(named.items())[1:]:
        if value is not None:
            raise TpuMagicError(
                f"`{names[0]}` is a stream, so `{other}` must be None. Put it in the batches."
            )
    if is_tf_dataset(x):
        from tpu_magic.data.pipelines import undistributed
        from tpu_magic.fitting.preprocessing import prepared_rows

        x = undistributed(x, name)
        if prepared := prepared_rows(model, x):
            parts, size = prepared
            labels = (f"prepared {part} of {name}" for part in PARTS)
            return Input(read_table(model, dict(zip(labels, parts, strict=True))), name, size)
    elif scope.remote:
        raise TpuMagicError(
            f"`{name}` is a generator or PyDataset, and a remote TPU node cannot run Python. "
            "Pass arrays, or a tf.data set that reads from Cloud Storage."
        )
    return Input(x, name)


def prepared_validation(scope: FitScope, model: keras.Model, dataset: Any) -> Input | None:
    """The rows that the model's own `evaluate` would score, where that is known without it."""
    from tpu_magic.fitting.preprocessing import as_evaluated

    if (mapped := as_evaluated(model, dataset)) is None:
        return None
    source = read_input(scope, model, mapped, name="validation_data")
    return source if source.batch_size else None


def split_input(source: Input, fraction: float) -> tuple[Input, Input]:
    """Training and validation rows, cut where Keras's `validation_split` cuts."""
    table = source.data
    if not isinstance(table, Table):
        raise TpuMagicError(
            "`validation_split` needs arrays, and `x` is a stream. Pass `validation_data`."
        )
    cut = int(table.rows * (1.0 - fraction))
    if not 0 < cut < table.rows:
        raise TpuMagicError(
            f"`validation_split={fraction}` leaves no rows on one side: the data has "
            f"{table.rows}. Pass a fraction between 0 and 1 that leaves rows on both."
        )
    head = Table(map_leaves(lambda array: array[:cut], table.arrays), cut)
    tail = Table(map_leaves(lambda array: array[cut:], table.arrays), table.rows - cut)
    return Input(head, source.name), Input(tail, "validation_split")


def training_feed(
    source: Input,
    *,
    batch_size: Any,
    steps: Any,
    epochs: int,
    shuffle: bool | str,
    class_weight: Mapping[Any, float] | None,
    is_watched: bool,
) -> Batches:
    steps = _step_count("steps_per_epoch", steps)
    if not isinstance(source.data, Table):
        stream = open_stream(source.data, source.name, shuffle=bool(shuffle))
        _check_stream(stream, "steps_per_epoch", steps, epochs)
        return StreamBatches(
            stream, steps, epochs, class_weight=class_weight, continues=True, is_watched=is_watched
        )
    table = source.data
    if class_weight:
        table = Table(with_class_weights(table.arrays, class_weight), table.rows)
    size = source.batch_size or _batch_size(batch_size, table.rows, steps)
    shuffle = False if source.batch_size else shuffle
    return TableBatches(table, size, steps, epochs, shuffle=shuffle, continues=True)


def scoring_feed(
    source: Input, batch_size: Any, steps: Any, passes: int = 1, steps_name: str = "steps"
) -> Batches:
    steps = _step_count(steps_name, steps)
    data = source.data
    if isinstance(data, Table):
        size = source.batch_size or _batch_size(batch_size, data.rows, steps)
        return TableBatches(data, size, steps, passes)
    if is_tf_dataset(data):
        from tpu_magic.data.pipelines import with_all_rows

        data, steps = with_all_rows(data, steps, source.name)
    stream = open_stream(data, source.name)
    _check_stream(stream, steps_name, steps, passes)
    return StreamBatches(stream, steps, passes)


def _check_stream(stream: Stream, steps_name: str, steps: int | None, passes: int) -> None:
    if stream.endless and not steps:
        raise TpuMagicError(f"`{stream.name}` never ends. Pass `{steps_name}`.")
    if not stream.restartable and not steps and passes > 1:
        raise TpuMagicError(
            f"`{stream.name}` can be read only once, and {passes} epochs need it. Make it loop "
            f"for ever and pass `{steps_name}`, or use a keras.utils.PyDataset."
        )


def _batch_size(batch_size: Any, rows: int, steps: int | None) -> int:
    if batch_size is None:
        return -(-rows // steps) if steps else _KERAS_BATCH_SIZE
    return positive_integer("batch_size", batch_size)


def _step_count(name: str, steps: Any) -> int | None:
    # Keras reads 0, which `rows // batch_size` gives for few rows, as "all of them".
    count = None if steps is None or steps in (0, -1) else positive_integer(name, steps)
    limit = keras.config.max_steps_per_epoch()
    if limit and (count is None or limit < count):
        notify(f"keras.config.max_steps_per_epoch limits `{name}` to {limit}.")
        return int(limit)
    return count


def read_table(model: keras.Model, named: Mapping[str, Any]) -> Table:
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


def _has_sparse_loss(model: keras.Model) -> bool:
    loss = getattr(model, "loss", None)
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        return True
    return getattr(loss, "__name__", loss) == "sparse_categorical_crossentropy"


def _takes_text(model: keras.Model) -> bool:
    if keras.config.backend() != "tensorflow":
        return False
    if any(tensor.dtype == "string" for tensor in getattr(model, "inputs", None) or ()):
        return True
    kinds = keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.Hashing
    return any(isinstance(layer, kinds) for layer in all_layers(model))


def _refuse_narrow_inputs(model: keras.Model, x: Any, name: str) -> None:
    """A graph model casts `x` to the types of its `keras.Input`s, without a look at the values."""
    inputs = {tensor.name: tensor for tensor in getattr(model, "inputs", None) or ()}
    if isinstance(x, Mapping) and inputs.keys() <= x.keys():
        x = [x[key] for key in inputs]
    arrays = keras.tree.flatten(x)
    if len(arrays) == len(inputs):
        for array, tensor in zip(arrays, inputs.values(), strict=True):
            if array is not None and "int" in tensor.dtype:
                refuse_wrapping(array, name, np.dtype(tensor.dtype), "model input")
