"""Whether an evaluation's score comes from the rows that the scan held out of its training."""

import dis
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

import keras
import numpy as np

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.data.row_hashes import count_of, hashes_of, sample_hash
from tpu_magic.data.splits import Arguments, Splits
from tpu_magic.evaluation.curves import Logs, validated

_PASS_THEM_ON = (
    "Train on the function's own `x_train` and `y_train`, and pass its `x_val` and `y_val` to "
    "`fit` as `validation_data`. Finished trials are kept."
)


@dataclass(frozen=True)
class _Fitted:
    """The arguments of a `fit`, as the function gave them."""

    x: Any
    y: Any
    validation: Sequence[Any]  # x and y. Empty without `validation_data`.
    is_split: bool
    batch_size: int | None


class HeldOut:
    """Hears the calls of one evaluation. It judges the last `fit`, and what was scored after it.

    A function may scale, encode, sample or augment its rows, so only evidence counts against it.
    """

    def __init__(self, splits: Splits, data: Arguments, function: Callable[..., Any]) -> None:
        self._data, self._function = data, function
        self._is_ours = bool(splits.folds)  # Whether the scan divided the rows.
        whole = splits.data
        self._is_binding = self._is_ours and (whole.val_split is None or whole.groups is not None)
        self._sample = sample_hash(data[:2])
        self._fitted: _Fitted | None = None
        self._scored: Any = None

    def note(self, method: str, given: Mapping[str, Any]) -> None:
        if method == "fit":
            data = given.get("validation_data")
            parts = [*data, None] if isinstance(data, list | tuple) else [data, None]
            self._scored = None
            self._fitted = _Fitted(
                given.get("x"),
                given.get("y"),
                () if data is None else parts[:2],
                data is None and bool(given.get("validation_split")),
                given.get("validation_batch_size") or given.get("batch_size"),
            )
        elif method in ("evaluate", "predict"):
            x = given.get("x")
            x_train, _, x_val, _ = self._data
            if x is x_val or count_of(x) == count_of(x_val) != count_of(x_train):
                self._scored = x

    def honest(self, metrics: Logs, logged: Sequence[str], metric: str, model: Any) -> Logs:
        """`metrics`, where Keras's validation scores are those of the held-out rows.

        `logged` names those that `fit` gave, and `model` is the one that it trained, or None.
        """
        fitted, scores = self._fitted, [name for name in logged if name.startswith("val_")]
        if fitted is None:
            return metrics
        if metric in metrics and metric not in logged:
            self._check_own_score(fitted, metric)
        if not scores:
            return metrics | (self._scores(model) if logged and metric not in metrics else {})
        if not (cause := self._fault_of_validation(fitted)):
            return metrics
        rescored = self._scores(model)
        if metric in scores and metric not in rescored:
            raise UnsoundScan(f"The model function's {metric!r} {cause}. {_PASS_THEM_ON}")
        others = {name: value for name, value in metrics.items() if name not in scores}
        return others | {name: rescored[name] for name in scores if name in rescored}

    def _check_own_score(self, fitted: _Fitted, metric: str) -> None:
        if self._was_trained_on(fitted, self._scored):
            raise UnsoundScan(
                f"The model function scores rows that it has trained on. {_PASS_THEM_ON}"
            )
        if self._is_binding and metric.startswith("val_") and self._ignores_them:
            raise UnsoundScan(
                f"The model function never reads its `x_val`, so its {metric!r} is not from the "
                f"rows that `cv` or `groups` holds out. {_PASS_THEM_ON}"
            )

    def _fault_of_validation(self, fitted: _Fitted) -> str | None:
        if fitted.validation and self._was_trained_on(fitted, fitted.validation[0]):
            return "comes from rows that it has trained on"
        if self._is_binding and (fitted.is_split or self._ignores_them or self._is_other(fitted)):
            source = "`validation_split`" if fitted.is_split else "its own validation rows"
            return f"comes from {source}, and not from the rows that `cv` or `groups` holds out"
        return None

    def _was_trained_on(self, fitted: _Fitted, scored: Any) -> bool:
        """Rows may repeat by nature, so the scan's own split says how many should be new."""
        x_train, _, x_val, _ = self._data
        if not self._is_ours or scored is None or (fitted.x is x_train and scored is x_val):
            return False
        trained, seen = hashes_of(fitted.x), hashes_of(scored)
        if not len(trained) or not len(seen) or _share(seen, trained) < 0.5:
            return False
        given, held = hashes_of(x_train), hashes_of(x_val)
        if not len(given) or 1 - _share(seen, trained) >= (new := 1 - _share(held, given)) / 2:
            return False
        # Choosing a few columns, or rounding, makes different rows equal.
        keeps_rows_apart = _variety(trained) >= 0.9 * _variety(np.concatenate([given, held]))
        return new >= 0.5 and keeps_rows_apart

    def _is_other(self, fitted: _Fitted) -> bool:
        """Whether it is seen to validate on other rows, by an x or y that was left as it is."""
        x_train, y_train, x_val, y_val = self._data
        if not fitted.validation or fitted.validation[0] is x_val:
            return False
        trained, scored, given, held = map(
            hashes_of, (fitted.y, fitted.validation[1], y_train, y_val)
        )
        if len(scored) and len(given):
            if np.array_equal(scored, held):
                return False
            if _are_the_same(np.concatenate([trained, scored]), given):
                return True
            if np.array_equal(trained, given) and _share(scored, np.union1d(held, given)) > 0.5:
                is_resampled = len(scored) != len(held) and _share(scored, held) == 1
                if not is_resampled and not _are_the_same(scored, held):
                    return True
        trained, scored, given, held = map(
            hashes_of, (fitted.x, fitted.validation[0], x_train, x_val)
        )
        return len(scored) > 0 and _share(trained, given) == 1 and _share(scored, held) < 0.5

    def _scores(self, model: Any) -> Logs:
        """On the held-out rows. Empty unless the model is known to take them as they are."""
        fitted, (x_train, y_train, x_val, y_val) = self._fitted, self._data
        if fitted is None or x_val is None or not isinstance(model, keras.Model):
            return {}
        is_untouched = sample_hash((x_train, y_train)) == self._sample and all(
            own is given or (count_of(own) and np.array_equal(hashes_of(own), hashes_of(given)))
            for own, given in ((fitted.x, x_train), (fitted.y, y_train))
        )
        arguments = {"x": x_val, "y": y_val, "batch_size": fitted.batch_size}
        return validated(model, arguments) if is_untouched else {}

    @cached_property
    def _ignores_them(self) -> bool:
        function = self._function
        return inspect.isfunction(function) and _never_reads(function.__code__, (2, 3))


@lru_cache(16)
def _never_reads(code: CodeType, places: tuple[int, ...]) -> bool:
    """Whether the code is seen to make no use of those arguments."""
    if code.co_argcount <= max(places) or {"locals", "vars", "eval"} & set(code.co_names):
        return False
    read = set(code.co_cellvars)
    for step in dis.get_instructions(code):
        if "LOAD_FAST" in step.opname:
            read.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    return read.isdisjoint(code.co_varnames[place] for place in places)


def _share(rows: np.ndarray, among: np.ndarray) -> float:
    return float(np.isin(rows, among).mean()) if len(rows) else 0.0


def _variety(rows: np.ndarray) -> float:
    return len(np.unique(rows)) / len(rows)


def _are_the_same(one: np.ndarray, other: np.ndarray) -> bool:
    """In any order."""
    return np.array_equal(np.sort(one), np.sort(other))
