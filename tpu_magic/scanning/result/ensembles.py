"""One ordinary Keras model that averages the outputs of several."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError, first_cause


def averaged(members: Sequence[keras.Model], x: Any = None) -> keras.Model:
    """It has the inputs and the outputs of the first member, under the same names.

    `x` is data for it, which tells the types of the inputs where the member does not.
    """
    first = members[0]
    for number, member in enumerate(members):
        member.name = f"member_{number}"  # Each evaluation gave its model the same one.
    try:
        inputs = _inputs_like(first, x)
        outputs = [member(inputs) for member in members]
        shapes = [keras.tree.map_structure(lambda part: str(part.shape), each) for each in outputs]
        if other := next((shape for shape in shapes if shape != shapes[0]), None):
            raise ValueError(f"one gives outputs of shape {shapes[0]}, and another {other}")
    except Exception as error:  # Each layer has its own for an input that does not fit.
        raise TpuMagicError(
            f"These models cannot be averaged: {first_cause(error)[:300]}\nAll need the same "
            "inputs and outputs. `best_models(n)` gives each trial's on its own."
        ) from error

    columns = list(zip(*map(keras.tree.flatten, outputs), strict=True))
    names = _output_names(first, len(columns))
    means = [
        keras.layers.Average(name=name, dtype=_float_type(column[0]))(list(column))
        for name, column in zip(names, columns, strict=True)
    ]
    return keras.Model(inputs, keras.tree.pack_sequence_as(outputs[0], means), name="ensemble")


def _inputs_like(model: keras.Model, x: Any) -> Any:
    def like(tensor: Any) -> Any:
        return keras.Input(
            batch_shape=tensor.shape, dtype=tensor.dtype, sparse=tensor.sparse, name=tensor.name
        )

    if isinstance(model, keras.Function):
        return keras.tree.map_structure(like, model.input)
    if inputs := getattr(model, "inputs", None):  # A Sequential has them only as a list.
        return like(inputs[0]) if len(inputs) == 1 else [like(tensor) for tensor in inputs]
    # A subclass knows only the shapes that it was built for.
    built = json.loads(json.dumps(model.get_build_config()))  # As plain lists and dicts.
    shapes = (
        built["input_shape"]
        if "input_shape" in built
        else next(iter(built["shapes_dict"].values()))
    )
    inputs = keras.tree.map_shape_structure(lambda shape: keras.Input(tuple(shape[1:])), shapes)
    tensors, arrays = keras.tree.flatten(inputs), keras.tree.flatten(x)
    if [tensor.shape[1:] for tensor in tensors] == [np.shape(array)[1:] for array in arrays]:
        tensors = [
            keras.Input(tensor.shape[1:], dtype="int32") if _holds_codes(array) else tensor
            for tensor, array in zip(tensors, arrays, strict=True)
        ]
    return keras.tree.pack_sequence_as(inputs, tensors)


def _holds_codes(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind == "i"


def _output_names(model: keras.Model, count: int) -> list[str | None]:
    """Losses and targets that are given by name must find their outputs."""
    names = list(getattr(model, "output_names", None) or ())
    return names if len(set(names)) == len(names) == count else [None] * count


def _float_type(output: Any) -> str:
    return str(output.dtype if "float" in output.dtype else keras.config.floatx())
