"""Each row's prediction by the models that did not train on it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import saying_once
from tpu_magic.data.splits import Splits
from tpu_magic.evaluation.isolation.shared_data import SharedData
from tpu_magic.evaluation.seen_rows import Examples, held_examples
from tpu_magic.fitting.engine import overrides
from tpu_magic.scanning.result.ensembles import quiet_call
from tpu_magic.scanning.result.models import Models
from tpu_magic.scanning.result.replay import Replay, Stop
from tpu_magic.scanning.result.row_order import origins
from tpu_magic.storage import EvaluationRecord, TrialRecord

Scores = list[tuple[str, float]]
_BATCH_SIZE = 256
_CURE = (
    "Pass the fold's prepared arrays to the first `fit` as `validation_data=(x, y)`, in the order "
    "in which the function got them, or prepare them before the scan or in the model's own layers."
)


def predict_out_of_fold(
    models: Models, splits: Splits, trial: TrialRecord, evaluations: list[EvaluationRecord]
) -> Any:
    """The mean where several models left a row out, and NaN where none did."""
    rows = splits.data.rows
    counts = np.zeros(rows)
    sums: list[np.ndarray] = []
    with saying_once():
        for evaluation in evaluations:
            load = partial(models.of_evaluation, trial, evaluation)
            model = load()
            replay = models.replay(trial, evaluation)
            assert replay is not None
            inputs, left_out = replay.data[2], splits.folds[evaluation.fold].validation
            if prepared := _prepared_rows(load, evaluation, replay):
                inputs, left_out = prepared.x, left_out[_places(prepared, replay)]
            predicted = _call(model, "predict", inputs)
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


def _prepared_rows(
    load: Callable[[], keras.Model], evaluation: EvaluationRecord, replay: Replay
) -> Examples | None:
    """The fold's rows as the function scaled or encoded them. None if the model takes them raw.

    Each guess is tried on a model of its own, because an `evaluate` that fails ruins it.
    """
    x_train, _, x_val, y_val = replay.data
    raw_train, raw_val = _digest(x_train), _digest(x_val)
    seen = evaluation.input_digests
    if {raw_train, raw_val}.intersection(seen):
        return None
    if seen and (held := held_examples(seen[-1])):
        return held
    losses = _stored_losses(evaluation)
    # An accuracy is too coarse to vouch for a guess, but not for the rows that `fit` gets.
    scores = losses or list(evaluation.metrics.items())

    def takes_them_raw() -> bool:
        return _gives_one_of(losses, load(), (x_val, y_val), tolerance=1e-3)

    def look(stop: Stop) -> Examples | bool:
        """The first `fit`'s validation rows if they are the model's, or else whether all is raw."""
        arguments = stop.arguments or {}
        data = arguments.get("validation_data")
        given = Examples.of(*data[:2]) if isinstance(data, tuple | list) else None
        # The score, loosely, for rows that another machine or batch size rounds otherwise.
        if given and (given.digest in seen or _gives_one_of(scores, model, data, 2e-2)):
            return given.copy()
        is_raw = raw_train is not None and raw_train == _digest(arguments.get("x"))
        return is_raw and (data is None or (given is not None and given.digest == raw_val))

    # Nothing was seen of streams, of a model's own `fit`, and in the runs of earlier releases.
    if not seen and takes_them_raw():
        return None
    model = load()
    with SharedData().lent(replay.data):  # The function may prepare them in place.
        found = replay.until(look)
    if isinstance(found, Examples):
        return found
    if takes_them_raw() if seen else found:
        return None
    raise TpuMagicError(
        f"`out_of_fold` cannot tell how the model function prepares its inputs. {_CURE}"
    )


def _places(prepared: Examples, replay: Replay) -> np.ndarray:
    fold = replay.data[2:]
    places = origins((prepared.x, prepared.y), fold)
    if places is None:
        raise TpuMagicError(
            "`out_of_fold` cannot tell which row of `x` each prediction is for: the rows that the "
            f"model was scored on do not show the fold's targets in their order. {_CURE}"
        )
    return places


def _stored_losses(evaluation: EvaluationRecord) -> Scores:
    """The function may return another score, and `fit` may have put the best weights back."""
    curves = [each.get("val_loss") for each in (evaluation.history, *evaluation.curves)]
    losses = [loss for curve in curves if curve for loss in (curve[-1], min(curve))]
    losses += [evaluation.metrics["val_loss"]] if "val_loss" in evaluation.metrics else []
    return [("val_loss", loss) for loss in losses]


def _gives_one_of(scores: Scores, model: keras.Model, data: Any, tolerance: float) -> bool:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(tuple(data))
    if scores:
        with suppress(Exception):  # Rows that are not prepared may fail in any layer.
            logs = _call(model, "evaluate", x, y, sample_weight=weights, return_dict=True)
            given = {f"val_{name}": value for name, value in logs.items()}
            return any(
                math.isclose(given.get(name, math.nan), score, rel_tol=tolerance)
                for name, score in scores
            )
    return False


def _call(model: keras.Model, method: str, *args: Any, **kwargs: Any) -> Any:
    if overrides(model, method):
        return quiet_call(getattr(model, method), *args, **kwargs)
    return getattr(model, method)(*args, batch_size=_BATCH_SIZE, verbose=0, **kwargs)


def _numbers_for_each_row(predicted: Any, rows: int) -> list[np.ndarray]:
    parts = list(map(np.asarray, keras.tree.flatten(predicted)))
    if any(part.shape[:1] != (rows,) or part.dtype.kind in "OSU" for part in parts):
        raise TpuMagicError(
            "`out_of_fold` needs numbers for each row, and the model's `predict` gives something "
            "else. Return arrays from it that have a row for each of its inputs."
        )
    return parts


def _digest(x: Any) -> str | None:
    examples = Examples.of(x)
    return examples.digest if examples else None
