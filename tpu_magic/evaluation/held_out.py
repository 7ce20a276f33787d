"""Whether an evaluation's score comes from the rows that the scan held out of its training."""

import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.data.arrays import rows_of
from tpu_magic.data.digest import hashes_of, sample_hash
from tpu_magic.data.splits import Arguments, Splits
from tpu_magic.data.table import validation_parts
from tpu_magic.evaluation.curves import validated
from tpu_magic.storage.records import Logs

_PASS_THEM_ON = (
    "Train on the function's own `x_train` and `y_train`, and pass its `x_val` and `y_val` to "
    "`fit` as `validation_data`. Finished trials are kept."
)


class HeldOut:
    """Hears the calls of one evaluation. It judges the last `fit`, and what was scored after it.

    A function may scale, encode, sample or augment its rows, so only evidence counts against it.
    """

    def __init__(self, splits: Splits, data: Arguments, function: Callable[..., Any]) -> None:
        self._data = data
        self._ignores_them = inspect.isfunction(function) and _ignores_validation(function.__code__)
        self._is_ours = bool(splits.folds)  # Whether the scan divided the rows.
        whole = splits.data
        self._is_binding = self._is_ours and (whole.val_split is None or whole.groups is not None)
        self._sample = sample_hash(data[:2])
        self._fit: Mapping[str, Any] = {}  # Its arguments, as the function gave them.
        self._scored: Any = None

    def note(self, method: str, given: Mapping[str, Any]) -> None:
        if method == "fit":
            self._fit, self._scored = dict(given), None
        elif method in ("evaluate", "predict"):
            x = given.get("x")
            x_train, _, x_val, _ = self._data
            if x is x_val or rows_of(x) == rows_of(x_val) != rows_of(x_train):
                self._scored = x

    def honest(self, metrics: Logs, logged: Sequence[str], metric: str, model: Any) -> Logs:
        """`metrics`, where Keras's validation scores are those of the held-out rows.

        `logged` names those that `fit` gave, and `model` is the one that it trained, or None.
        """
        scores = [name for name in logged if name.startswith("val_")]
        if not self._fit:
            return metrics
        if metric in metrics and metric not in logged:
            self._check_own_score(metric)
        if not scores:
            return metrics | (self._scores(model) if logged and metric not in metrics else {})
        if not (cause := self._fault_of_validation()):
            return metrics
        rescored = self._scores(model)
        if metric in scores and metric not in rescored:
            raise UnsoundScan(f"The model function's {metric!r} {cause}. {_PASS_THEM_ON}")
        others = {name: value for name, value in metrics.items() if name not in scores}
        return others | {name: rescored[name] for name in scores if name in rescored}

    def _check_own_score(self, metric: str) -> None:
        if self._was_trained_on(self._scored):
            raise UnsoundScan(
                f"The model function scores rows that it has trained on. {_PASS_THEM_ON}"
            )
        if self._is_binding and metric.startswith("val_") and self._ignores_them:
            raise UnsoundScan(
                f"The model function never reads its `x_val`, so its {metric!r} is not from the "
                f"rows that `cv` or `groups` holds out. {_PASS_THEM_ON}"
            )

    def _fault_of_validation(self) -> str | None:
        x, y, _ = validation_parts(self._fit.get("validation_data"))
        is_split = x is None and self._fit.get("validation_split")
        if self._was_trained_on(x):
            return "comes from rows that it has trained on"
        if self._is_binding and (is_split or self._ignores_them or self._are_other(x, y)):
            source = "`validation_split`" if is_split else "its own validation rows"
            return f"comes from {source}, and not from the rows that `cv` or `groups` holds out"
        return None

    def _was_trained_on(self, scored: Any) -> bool:
        """Rows may repeat by nature, so the scan's own split says how many should be new."""
        x, (x_train, _, x_val, _) = self._fit.get("x"), self._data
        if not self._is_ours or scored is None or (x is x_train and scored is x_val):
            return False
        trained, seen = hashes_of(x), hashes_of(scored)
        if not len(trained) or not len(seen) or _share(seen, trained) < 0.5:
            return False
        given, held = hashes_of(x_train), hashes_of(x_val)
        if not len(given) or 1 - _share(seen, trained) >= (new := 1 - _share(held, given)) / 2:
            return False
        # Choosing a few columns, or rounding, makes different rows equal.
        keeps_rows_apart = _variety(trained) >= 0.9 * _variety(np.concatenate([given, held]))
        return new >= 0.5 and keeps_rows_apart

    def _are_other(self, x: Any, y: Any) -> bool:
        """Whether these are seen not to be the held-out rows, by an x or y that was left alone."""
        x_train, y_train, x_val, y_val = self._data
        if x is None or x is x_val:
            return False
        trained, scored, given, held = map(hashes_of, (self._fit.get("y"), y, y_train, y_val))
        if len(scored) and len(given):
            if np.array_equal(scored, held):
                return False
            if are_the_same(np.concatenate([trained, scored]), given):
                return True
            if np.array_equal(trained, given) and _share(scored, np.union1d(held, given)) > 0.5:
                is_resampled = len(scored) != len(held) and _share(scored, held) == 1
                if not is_resampled and not are_the_same(scored, held):
                    return True
        trained, scored, given, held = map(hashes_of, (self._fit.get("x"), x, x_train, x_val))
        return len(scored) > 0 and _share(trained, given) == 1 and _share(scored, held) < 0.5

    def _scores(self, model: Any) -> Logs:
        """On the held-out rows. Empty unless the model is known to take them as they are."""
        fit, (x_train, y_train, x_val, y_val) = self._fit, self._data
        if x_val is None or not isinstance(model, keras.Model):
            return {}
        is_untouched = sample_hash((x_train, y_train)) == self._sample and all(
            own is given or (rows_of(own) and np.array_equal(hashes_of(own), hashes_of(given)))
            for own, given in ((fit.get("x"), x_train), (fit.get("y"), y_train))
        )
        batch_size = fit.get("validation_batch_size") or fit.get("batch_size")
        arguments = {"x": x_val, "y": y_val, "batch_size": batch_size}
        return validated(model, arguments) if is_untouched else {}


@lru_cache(16)
def _ignores_validation(code: CodeType) -> bool:
    """Whether a model function's code is seen to make no use of its `x_val` and `y_val`."""
    if code.co_argcount < 4 or {"locals", "vars", "eval"} & set(code.co_names):
        return False
    read = set(code.co_cellvars)
    for step in dis.get_instructions(code):
        if "LOAD_FAST" in step.opname:
            read.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    return read.isdisjoint(code.co_varnames[2:4])


def _share(rows: np.ndarray, among: np.ndarray) -> float:
    return float(np.isin(rows, among).mean()) if len(rows) else 0.0


def _variety(rows: np.ndarray) -> float:
    return len(np.unique(rows)) / len(rows)


def are_the_same(one: np.ndarray, other: np.ndarray) -> bool:
    """In any order."""
    return np.array_equal(np.sort(one), np.sort(other))
