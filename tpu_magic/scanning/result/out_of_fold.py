"""Each row's prediction by the models that did not train on it."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.layers import RNN

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.common.notices import inform, saying_once
from tpu_magic.connection import connect
from tpu_magic.data.arrays import is_stream, map_leaves, named_leaves, rows_of
from tpu_magic.data.digest import hashes_of
from tpu_magic.data.splits import Arguments
from tpu_magic.data.subsets import take_rows
from tpu_magic.data.table import validation_parts
from tpu_magic.evaluation.held_out import are_the_same
from tpu_magic.evaluation.runner import Setup
from tpu_magic.evaluation.seen_rows import arrays_of, entry_of, input_digest
from tpu_magic.fitting.engine import overrides
from tpu_magic.scanning.result.models import Models
from tpu_magic.scanning.result.replay import TRAINING, Replay, Stop
from tpu_magic.storage import EvaluationRecord, TrialRecord
from tpu_magic.upstream.keras_trainer import all_layers

_BATCH_SIZE = 256
_CURE = (
    "Pass all of the fold's prepared rows to `fit` as `validation_data`, in the order in which "
    "the function got them, or prepare them before the scan or in the model's own layers."
)


def predict_out_of_fold(models: Models, setup: Setup, trial: TrialRecord) -> Any:
    """The mean where several models left a row out, and NaN where none did."""
    rows = setup.splits.data.rows
    counts = np.zeros(rows)
    sums: list[np.ndarray] = []
    with saying_once(), connect().scope():
        for evaluation in trial.evaluations:
            model = models.of_evaluation(trial, evaluation, compiled=False)
            replay = models.replay(setup, trial, evaluation)
            predicted, places = _Fold(model, evaluation, replay).predictions()
            left_out = setup.splits.folds[evaluation.fold].validation[places]
            parts = _numbers_for_each_row(predicted, len(left_out))
            sums = sums or [np.zeros((rows, *part.shape[1:])) for part in parts]
            np.add.at(counts, left_out, 1)
            for total, part in zip(sums, parts, strict=True):
                np.add.at(total, left_out, part.astype(total.dtype))
    counts[counts == 0] = np.nan
    means = [
        (total.T / counts).T.astype("float64" if part.dtype == np.float64 else "float32")
        for total, part in zip(sums, parts, strict=True)
    ]
    return keras.tree.pack_sequence_as(predicted, means)


@dataclass(frozen=True)
class _Prepared:
    """The held-out rows that a call in a replay was given."""

    call: int
    predicted: Any
    targets: np.ndarray  # Their hashes. Empty unless the inputs are the recorded ones.
    is_raw: bool = False


class _Fold:
    """Finds a model's held-out rows in the form that it takes, and which of the fold's each is."""

    def __init__(self, model: keras.Model, evaluation: EvaluationRecord, replay: Replay) -> None:
        self._model, self._evaluation, self._replay = model, evaluation, replay
        self._rows = rows_of(replay.data[2])
        self._raw = {input_digest(x) for x in replay.data[::2]} - {None}

    def predictions(self) -> tuple[Any, np.ndarray]:
        """The predictions, and the place of each in the fold."""
        x_train, y_train, x_val, y_val = self._replay.data
        in_order = np.arange(self._rows)
        is_raw = not self._raw.isdisjoint(self._evaluation.input_digests)
        if is_raw or (first := self._prepared(self._replay.data)).is_raw:
            return self._predict(x_val), in_order
        ours = hashes_of(y_val)
        if len(np.unique(first.targets)) == self._rows and are_the_same(ours, first.targets):
            return first.predicted, np.argsort(ours)[np.argsort(np.argsort(first.targets))]
        # A function that keeps the order of its rows passes on any other order, too.
        shift = np.roll(in_order, 1)
        shifted = map_leaves(lambda part: take_rows(part, shift), (x_val, y_val))
        second = self._prepared((x_train, y_train, *shifted), first.call)
        if not _follows(first, second, shift):
            raise TpuMagicError(
                "`out_of_fold` cannot tell which row of `x` each prediction is for: the model "
                f"function reorders its held-out rows, or prepares them at random. {_CURE}"
            )
        return first.predicted, in_order

    def _prepared(self, data: Arguments, call: int | None = None) -> _Prepared:
        """From the first call that has the model's held-out rows, or from that `call`."""
        evaluation, methods = self._evaluation, list[str]()
        raw_rows = _rows_of(data[0])  # Now, as the function may change them in place.

        def look(stop: Stop) -> _Prepared | None:
            if stop.method is None:
                return None
            number, trains = len(methods), stop.method in TRAINING
            is_known = stop.method == "fit" and methods.count("fit") == evaluation.validating_fit
            methods.append(stop.method)
            x, y, steps = _held_out(stop)
            digest = input_digest(x)
            is_recorded = digest is not None and [digest] == evaluation.input_digests[-1:]
            if number == call or (call is None and (is_known or is_recorded or self._fits(stop))):
                trained = _rows_of(stop.arguments.get("x")) if trains and x is None else None
                if digest in self._raw or (trained and trained <= raw_rows):
                    return _Prepared(number, None, hashes_of(y), is_raw=True)
                if is_stream(x) or (x is not None and rows_of(x) in (0, self._rows)):
                    predicted = self._predict(x, steps)
                    if len(keras.tree.flatten(predicted)[0]) == self._rows:
                        targets = y if is_recorded or call is not None else None
                        return _Prepared(number, predicted, hashes_of(targets))
            if trains:
                inform(
                    "`out_of_fold` needs rows that the model function prepares after training, "
                    "so it trains again. To spare that, pass them to `fit` as `validation_data`."
                )
            return None

        refusal = "`out_of_fold` cannot tell how the model function prepares its inputs"
        try:
            prepared = self._replay.until(look, (*TRAINING, "evaluate", "predict"), data)
        except Exception as error:  # Whatever the function raises, or the model for its rows.
            raise TpuMagicError(f"{refusal}: {first_cause(error)[:300]}\n{_CURE}") from error
        if prepared is None:
            raise TpuMagicError(f"{refusal}. {_CURE}")
        return prepared

    def _fits(self, stop: Stop) -> bool:
        """Whether the call may be the model's own, where the record does not say which is."""
        evaluation = self._evaluation
        if evaluation.validating_fit is not None or len(evaluation.input_digests) > 1:
            return False
        return len(evaluation.curves) < 2 and entry_of(stop.model) == entry_of(self._model)

    def _predict(self, x: Any, steps: int | None = None) -> Any:
        model, options = self._model, {"steps": steps} if steps else {}
        stateful = [one for one in all_layers(model) if isinstance(one, RNN) and one.stateful]
        for layer in stateful:
            layer.reset_state()
        if overrides(model, "predict"):
            with redirect_stdout(io.StringIO()):  # Its own need not take `verbose`.
                return model.predict(x, **options)
        fixed = [each.shape[0] for each in getattr(model, "inputs", None) or () if each.shape]
        fixed += [layer.states[0].shape[0] for layer in stateful]
        batch_size = None if is_stream(x) else next(filter(None, fixed), _BATCH_SIZE)
        return model.predict(x, batch_size=batch_size, verbose=0, **options)


def _rows_of(x: Any) -> set[Any]:
    """Its rows in any order, and their shapes. Empty for a stream."""
    arrays = arrays_of(x)
    shapes = {(name, part.shape[1:]) for name, part in named_leaves(arrays, "")}
    return shapes | set(hashes_of(arrays).tolist()) if shapes else set()


def _held_out(stop: Stop) -> tuple[Any, Any, int | None]:
    """The inputs and targets that a call scores on, and its number of batches."""
    given = stop.arguments
    if stop.method not in TRAINING:
        return given.get("x"), given.get("y"), given.get("steps")
    x, y, _ = validation_parts(given.get("validation_data"))
    return x, y, given.get("validation_steps")


def _follows(first: _Prepared, second: _Prepared, shift: np.ndarray) -> bool:
    """Whether the second has the first's rows, shifted. A stateful model shows it by targets."""
    if second.is_raw:
        return False
    if len(np.unique(first.targets)) > 1:
        return np.array_equal(first.targets[shift], second.targets)
    parts = (_numbers_for_each_row(each.predicted, len(shift)) for each in (first, second))
    return all(
        np.allclose(one[shift], other, atol=1e-2 * np.nanstd(one), equal_nan=True)
        for one, other in zip(*parts, strict=True)
    )


def _numbers_for_each_row(predicted: Any, rows: int) -> list[np.ndarray]:
    parts = list(map(np.asarray, keras.tree.flatten(predicted)))
    if any(part.shape[:1] != (rows,) or part.dtype.kind in "OSU" for part in parts):
        raise TpuMagicError(
            "`out_of_fold` needs numbers for each row, and the model's `predict` gives something "
            "else. Return arrays from it that have a row for each of its inputs."
        )
    return parts
