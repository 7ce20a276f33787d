"""What a `fit` validated on: to score other weights there, and to tell it from the fold's rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tpu_magic.data.arrays import leaves
from tpu_magic.data.splits import Arguments
from tpu_magic.fitting.array_feeds import ArrayFeed
from tpu_magic.fitting.context import RunningFit

_MOST_TARGETS = 1 << 22  # More, such as images, are not worth reading for a notice.


@dataclass(frozen=True)
class _Side:
    """The rows that are trained on, or those that are validated on."""

    count: int
    targets: np.ndarray | None  # Those of the first output, where they are numbers.

    @classmethod
    def of(cls, x: Any, y: Any = None, *_: Any) -> "_Side":
        few = [one for one in leaves(y)[:1] if math.prod(one.shape) <= _MOST_TARGETS]
        numbers = [one for one in map(np.asarray, few) if one.dtype.kind in "biuf"]
        return cls(leaves(x)[0].shape[0], numbers[0].astype("float32").ravel() if numbers else None)


@dataclass(frozen=True)
class Validation:
    arguments: Mapping[str, Any]  # For `evaluate`.
    is_split: bool  # Whether `validation_split` made it.
    tables: list[Any]  # The arrays that were trained and validated on, unless one is a stream.

    @classmethod
    def of(cls, call: RunningFit) -> "Validation | None":
        if call.validation is None:
            return None
        tables = [feed.table.arrays for feed in call.feeds.values() if isinstance(feed, ArrayFeed)]
        return cls(call.validation, call.is_split, tables if len(tables) == 2 else [])

    def scores(self, model: keras.Model) -> dict[str, Any]:
        """Empty where the model cannot be scored, as after it was quantized or loaded bare."""
        try:
            logs = model.evaluate(**self.arguments, verbose=0, return_dict=True)
        except Exception:  # Whatever the user's model or stream raises.
            return {}
        return {f"val_{name}": value for name, value in logs.items()}

    def is_other_than(self, fold: Arguments) -> bool:
        """Whether these are seen not to be the fold's validation rows.

        A function may scale or encode its rows, cut them into windows or resample them, so their
        values count only where the training rows show that it has left them alone.
        """
        if not self.tables:
            return False
        trained, scored = (_Side.of(*arrays) for arrays in self.tables)
        training, held_out = _Side.of(*fold[:2]), _Side.of(*fold[2:])
        if trained.count == training.count:
            is_untouched = _are_equal(trained.targets, training.targets)
            has_other_targets = is_untouched and not _are_equal(scored.targets, held_out.targets)
            return scored.count != held_out.count or has_other_targets
        return self.is_split or _is_divided(training, trained, scored)


def _are_equal(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    return one is not None and other is not None and np.array_equal(one, other, equal_nan=True)


def _is_divided(whole: _Side, one: _Side, other: _Side) -> bool:
    """Whether the two hold just the targets of `whole`, as after `train_test_split`."""
    if whole.targets is None or one.targets is None or other.targets is None:
        return False
    joined = np.concatenate([one.targets, other.targets])
    return _are_equal(np.sort(joined), np.sort(whole.targets))
