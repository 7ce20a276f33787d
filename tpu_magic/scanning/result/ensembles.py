"""One ordinary Keras model that averages the outputs of several."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.common.patching import patched
from tpu_magic.data.arrays import is_float
from tpu_magic.evaluation.averaging import MODEL_OBSTACLES
from tpu_magic.fitting.engine import overrides
from tpu_magic.upstream.keras_trainer import all_layers

_METHODS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_PENALTIES = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def refusal_to_average(obstacle: str) -> TpuMagicError:
    return TpuMagicError(
        f"These models cannot be averaged: {obstacle}. Use one model: `best_model()` gives the "
        "winner's. With folds or repeats, scan with `refit=True`, which trains only the winner "
        "again, on all rows. For another trial, leave only its parameters in `params`."
    )


def averaged(members: Sequence[keras.Model], x: Any = None) -> keras.Model:
    """A model with the inputs and the outputs of the first member, under the same names.

    `x` is data for it, which tells the types of the inputs where the member does not.
    """
    first = members[0]
    for number, member in enumerate(members):
        member.name = f"member_{number}"  # Each evaluation gave its model the same one.
        _share_penalties(member, len(members))
    try:
        inputs = _inputs_like(first, x)
        outputs = [member(inputs) for member in members]
        shapes = [keras.tree.map_structure(lambda part: str(part.shape), each) for each in outputs]
        if other := next((shape for shape in shapes if shape != shapes[0]), None):
            raise ValueError(f"one gives outputs of shape {shapes[0]}, and another {other}")
        if not all("float" in part.dtype for part in keras.tree.flatten(outputs)):
            raise ValueError(MODEL_OBSTACLES["discrete_output"])  # A subclass shows it only now.
    except Exception as error:  # Each layer has its own for an input that does not fit.
        raise refusal_to_average(first_cause(error)[:300]) from error

    columns = list(zip(*map(keras.tree.flatten, outputs), strict=True))
    names = _output_names(first, len(columns))
    means = [
        keras.layers.Average(name=name, dtype=column[0].dtype)(list(column))
        for name, column in zip(names, columns, strict=True)
    ]
    kind = keras.Model
    if any(overrides(member, method) for member in members for method in _METHODS):
        kind = keras.saving.register_keras_serializable("tpu_magic")(Ensemble)
    return kind(inputs, keras.tree.pack_sequence_as(outputs[0], means), name="ensemble")


class Ensemble(keras.Model):
    """The average of models that prepare their rows in methods of their own, as KerasHub's do."""

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._mean_of("predict", args, kwargs)

    def predict_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._mean_of("predict_on_batch", args, kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if "_use_cached_eval_dataset" not in kwargs:  # `fit` has asked already.
            self._require_one_preparation(args, kwargs)
        return self._through(self._members()[0], "evaluate", args, kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._members()[0], "fit", args, kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._members()[0], "train_on_batch", args, kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        return self._through(self._members()[0], "test_on_batch", args, kwargs)

    def _members(self) -> list[keras.Model]:
        return [layer for layer in self.layers if isinstance(layer, keras.Model)]

    def _mean_of(self, method: str, args: Any, kwargs: Any) -> Any:
        members = self._members()
        answers = [getattr(member, method)(*args, **kwargs) for member in members]
        if not all(is_float(np.asarray(part).dtype) for part in keras.tree.flatten(answers)):
            return self._through(members[0], method, args, kwargs)  # Such as classes.
        return keras.tree.map_structure(lambda *parts: np.mean(parts, axis=0), *answers)

    def _through(
        self, member: keras.Model, method: str, args: Any, kwargs: Any, **replaced: Any
    ) -> Any:
        """Call the member's own method, and take its place where that calls Keras's."""
        plain = getattr(keras.Model, method)

        def in_its_place(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(plain).bind(
                self if model is member else model, *args, **kwargs
            )
            call.arguments.update(replaced)
            return plain(*call.args, **call.kwargs)

        with patched(keras.Model, method, in_its_place):
            return getattr(member, method)(*args, **kwargs)

    def _require_one_preparation(self, args: Any, kwargs: Any) -> None:
        """One score needs one form of the rows. A batch in each member's form shows if there is."""
        batch = {"steps": 1, "verbose": 0, "callbacks": None}
        answers = [self._through(one, "evaluate", args, kwargs, **batch) for one in self._members()]
        scores = np.array([np.hstack(keras.tree.flatten(answer)) for answer in answers], float)
        if not np.allclose(scores, scores[0], rtol=1e-4, equal_nan=True):
            raise TpuMagicError(
                "The models of this ensemble prepare the same rows differently, so `evaluate` has "
                "no one form to score. Compute the score from `predict`, which gives each its own."
            )


def _share_penalties(member: keras.Model, count: int) -> None:
    """Keras adds up the penalties of all members, where the loss should have their mean."""
    for owner in (*all_layers(member), *member.weights):
        names = [name for name in dir(owner) if name.endswith("regularizer") and name[0] != "_"]
        for name in names:
            if type(penalty := getattr(owner, name)) in _PENALTIES:
                shares = {kind: factor / count for kind, factor in penalty.get_config().items()}
                setattr(owner, name, type(penalty)(**shares))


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
        for place, array in enumerate(arrays):
            if isinstance(array, np.ndarray) and array.dtype.kind == "i":  # Such as codes.
                tensors[place] = keras.Input(array.shape[1:], dtype="int32")
    return keras.tree.pack_sequence_as(inputs, tensors)


def _output_names(model: keras.Model, count: int) -> list[str | None]:
    """Losses and targets that are given by name must find their outputs."""
    names = list(getattr(model, "output_names", None) or ())
    return names if len(set(names)) == len(names) == count else [None] * count
