"""Each row's prediction by the models that did not train on it."""

import math
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import saying_once
from tpu_magic.data.arrays import leaves
from tpu_magic.data.splits import Splits
from tpu_magic.evaluation.isolation.shared_data import SharedData
from tpu_magic.scanning.result.models import Models
from tpu_magic.scanning.result.replay import Replay, Stop
from tpu_magic.storage import EvaluationRecord, TrialRecord

_BATCH_SIZE = 256


def predict_out_of_fold(
    models: Models, splits: Splits, trial: TrialRecord, evaluations: list[EvaluationRecord]
) -> Any:
    """The mean where several models left a row out, and NaN where none did."""
    rows = splits.data.rows
    counts = np.zeros(rows)
    sums: list[np.ndarray] = []
    with saying_once():
        for evaluation in evaluations:
            model = models.of_evaluation(trial, evaluation)
            replay = models.replay(trial, evaluation)
            assert replay is not None
            with SharedData().lent(replay.data):  # The function may prepare them in place.
                inputs = _validation_inputs(model, evaluation, replay)
                predicted = model.predict(inputs, batch_size=_BATCH_SIZE, verbose=0)
            parts = keras.tree.flatten(predicted)
            sums = sums or [np.zeros((rows, *part.shape[1:])) for part in parts]
            left_out = splits.folds[evaluation.fold].validation
            np.add.at(counts, left_out, 1)
            for total, part in zip(sums, parts, strict=True):
                np.add.at(total, left_out, part.astype(total.dtype))
    counts[counts == 0] = np.nan
    means = [
        (total.T / counts).T.astype("float64" if part.dtype == np.float64 else "float32")
        for total, part in zip(sums, parts, strict=True)
    ]
    return keras.tree.pack_sequence_as(predicted, means)


def _validation_inputs(model: keras.Model, evaluation: EvaluationRecord, replay: Replay) -> Any:
    """The fold's rows as the model expects them: the function may have scaled or encoded them."""
    x_train, _, x_val, y_val = replay.data
    if _has_stored_loss(model, evaluation, (x_val, y_val), tolerance=1e-3):
        return x_val

    def look(stop: Stop) -> Any:
        arguments = stop.arguments or {}
        data = arguments.get("validation_data")
        if isinstance(data, tuple | list) and _rows(data[0]) == _rows(x_val):
            # Looser, because a TPU rounds otherwise in batches of another size.
            if _has_stored_loss(model, evaluation, data, tolerance=2e-2):
                return data[0]
            data = data[0]
        is_untouched = _is_same(arguments.get("x"), x_train) and (
            data is None or _is_same(data, x_val)
        )
        if is_untouched:
            return x_val
        raise TpuMagicError(
            "`out_of_fold` cannot tell how the model function prepares its inputs: on its fold's "
            "rows, the stored model does not give the stored `val_loss`. Pass the prepared arrays "
            "to the first `fit` as `validation_data=(x, y)`, or prepare them before the scan or "
            "in the model's own layers."
        )

    return replay.until(look)


def _has_stored_loss(
    model: keras.Model, evaluation: EvaluationRecord, data: Any, tolerance: float
) -> bool:
    if "val_loss" not in evaluation.metrics:
        return False
    x, y, weights = keras.utils.unpack_x_y_sample_weight(tuple(data))
    with suppress(Exception):  # Rows that are not prepared may fail in any layer.
        logs = model.evaluate(x, y, _BATCH_SIZE, verbose=0, sample_weight=weights, return_dict=True)
        return math.isclose(logs["loss"], evaluation.metrics["val_loss"], rel_tol=tolerance)
    return False


def _rows(nest: Any) -> set[int | None]:
    return {getattr(part, "shape", [None])[0] for part in leaves(nest)}


def _is_same(given: Any, original: Any) -> bool:
    return [id(part) for part in leaves(given)] == [id(part) for part in leaves(original)]
