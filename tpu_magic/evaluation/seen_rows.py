"""Which rows the models of an evaluation were given, after the function had prepared them.

A run stores no data, so its record has only digests and marks. They tell whether models take the
same inputs, and which rows one was scored on.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import xxhash
from cachetools import LRUCache

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import (
    as_arrays,
    dense,
    is_stream,
    is_tf_dataset,
    leaves,
    named_leaves,
    rows_of,
)
from tpu_magic.data.digest import digest_of, row_hashes
from tpu_magic.data.splits import Arguments
from tpu_magic.data.table import validation_parts
from tpu_magic.fitting.engine import overrides
from tpu_magic.upstream.tf_pipelines import source_arrays

Pair = tuple[Any, Any]  # Inputs and targets, as arrays.

_MARKS = 64
_SAMPLED_ROWS, _SAMPLED_VALUES = 32, 1 << 14
_marks: LRUCache[str, list[int]] = LRUCache(1024)


@dataclass
class _Seen:
    """What one model was given."""

    entry: str
    validating_fit: int | None = None
    validated: str | None = None  # The digest of the fold's inputs, as `fit` got them.
    trained: str | None = None  # Only taken where `fit` did not validate on the fold.
    scored: set[str] = field(default_factory=set)  # By `evaluate` and `predict`.
    training: list[int] = field(default_factory=list)  # The smallest hashes of those rows.
    held_out: list[int] = field(default_factory=list)
    scaling: list[float] = field(default_factory=list)


class SeenRows:
    """Listens to the `fit`, `evaluate` and `predict` calls of one evaluation."""

    def __init__(self, data: Arguments) -> None:
        self._fold_rows = rows_of(data[2])
        # Now, as the function may change them in place.
        self._raw = [_samples(arrays_of(part)) for part in data[2:]]
        self._models: WeakKeyDictionary[Any, _Seen] = WeakKeyDictionary()
        self._last_fitted = _Seen("")
        self._fits = 0

    def note(self, method: str, model: keras.Model, given: Mapping[str, Any]) -> None:
        if method not in ("fit", "evaluate", "predict"):
            return
        self._fits += method == "fit"
        if overrides(model, method):  # These arguments are its own, and not the function's.
            return
        seen = self._seen_by(model)
        self._models[model] = seen
        x, y = given.get("x"), given.get("y")
        if method == "fit":
            self._last_fitted = self._models[model] = seen = _Seen(seen.entry)
            self._note_fit(seen, x, y, given.get("validation_data"))
        elif not seen.validated and len(seen.scored) < 2 and rows_of(x) == self._fold_rows:
            digest = input_digest(x)
            if digest and digest != seen.trained:
                seen.scored.add(digest)
                self._note_held_out(seen, _pair(x, y))

    def fields_for(self, model: Any) -> dict[str, Any]:
        """What the result says of the model that the function returned."""
        seen = self._seen_by(model)
        scored = seen.scored if len(seen.scored) == 1 else ()
        digests = [seen.validated] if seen.validated else [seen.trained, *scored]
        # Folds share no held-out rows. Alone, those count only where a scaler could have made them.
        hashes = {*seen.training, *seen.held_out} if seen.training or self._raw[0] else set()
        return {
            "input_digests": list(filter(None, digests)),
            "validating_fit": seen.validating_fit,
            "row_marks": [mark & 0xFFFFFF for mark in sorted(hashes)[:_MARKS]],
            "scaling": seen.scaling,
            "model_obstacle": model_obstacle(model),
        }

    def _seen_by(self, model: Any) -> _Seen:
        """One that was read back from a checkpoint takes the rows of the one that was trained."""
        if model in self._models:
            return self._models[model]
        entry = entry_of(model)
        if entry != self._last_fitted.entry:
            return _Seen(entry)
        return replace(self._last_fitted, scored=set(self._last_fitted.scored))

    def _note_fit(self, seen: _Seen, x: Any, y: Any, validation: Any) -> None:
        x_val, y_val, _ = validation_parts(validation)
        if is_stream(x_val) or rows_of(x_val) == self._fold_rows:
            seen.validating_fit = self._fits - 1
            seen.validated = input_digest(x_val)
        if not seen.validated:
            seen.trained = input_digest(x)
        training, held_out = _pair(x, y), _pair(x_val, y_val)
        # Quicker to read than all training rows, and enough to show whether those are new.
        known_by = (held_out, _samples(training)) if leaves(held_out) else training
        seen.training = _smallest_hashes(training, _digest(known_by))
        self._note_held_out(seen, held_out)

    def _note_held_out(self, seen: _Seen, pair: Pair) -> None:
        seen.held_out = seen.held_out + _smallest_hashes(pair, _digest(pair))
        if rows_of(pair[0]) == self._fold_rows and not seen.scaling:
            of_x, of_y = map(_scaling, self._raw, map(_samples, pair))
            seen.scaling = of_x and of_x + of_y


def model_obstacle(model: Any) -> str | None:
    """What rules out any average of this model, as a key of `MODEL_OBSTACLES`."""
    if type(model).call is keras.Model.call:
        return "no_call"
    has_only_own_losses = model.compiled and model.loss is None
    if has_only_own_losses or overrides(model, "compute_loss") or overrides(model, "test_step"):
        return "own_loss"
    outputs = keras.tree.flatten(getattr(model, "outputs", None) or [])
    return None if all("float" in each.dtype for each in outputs) else "discrete_output"


def entry_of(model: Any) -> str:
    """The kind of the first step that its inputs meet. A scaler put in front changes that."""
    if isinstance(model, keras.Sequential | keras.Function):
        steps = model.layers if isinstance(model, keras.Sequential) else model.operations
        for step in steps:
            if not isinstance(step, keras.layers.InputLayer):
                return entry_of(step)
    return type(model).__name__


def input_digest(x: Any) -> str | None:
    return None if (arrays := arrays_of(x)) is None else _digest(arrays)


def arrays_of(value: Any) -> Any:
    """None for a stream, and for what is no array of numbers or text."""
    if value is not None and not is_stream(value):
        with suppress(TpuMagicError, TypeError):  # `fit` has the last word on those.
            return as_arrays(value, "", text=True)
    return None


def _pair(x: Any, y: Any) -> Pair:
    """Reading a stream could change it, so the largest table that it holds stands for it."""
    if not is_stream(x):
        return arrays_of(x), arrays_of(y)
    held = source_arrays(x) if is_tf_dataset(x) else getattr(x, "__dict__", {}).values()
    tables = [each for each in held if type(each) is np.ndarray and each.ndim > 1]
    return arrays_of(max(tables, key=np.size, default=None)), None


def _digest(nest: Any) -> str:
    labelled = ((f"{name}{part.dtype}{part.shape}", part) for name, part in named_leaves(nest, ""))
    return digest_of(labelled, xxhash.xxh3_64)


def _smallest_hashes(pair: Pair, key: str) -> list[int]:
    """A sample that no order of the rows changes."""
    if key not in _marks:
        _marks[key] = np.unique(row_hashes(pair, rows_of(pair[0])))[:_MARKS].tolist()
    return _marks[key]


def _samples(nest: Any) -> list[np.ndarray]:
    """The values in a few rows of each array of numbers."""
    samples = []
    for part in leaves(nest):
        if part.shape[:1] > (0,) and not part.dtype.hasobject:
            rows = np.clip(_SAMPLED_VALUES // max(1, math.prod(part.shape[1:])), 1, _SAMPLED_ROWS)
            some = dense(part[:: math.ceil(part.shape[0] / rows)])
            samples.append(np.nan_to_num(some.real.astype(float).ravel(), posinf=0, neginf=0))
    return samples


def _scaling(raw: list[np.ndarray], prepared: list[np.ndarray]) -> list[float]:
    """A factor and an offset for each array, as for `x / 255`. Empty if more was done to any."""
    if [each.size for each in raw] != [each.size for each in prepared]:
        return []
    scaling: list[float] = []
    for old, new in zip(raw, prepared, strict=True):
        factor = np.ptp(new) / np.ptp(old) if np.ptp(old) else 1.0
        offset, rounding = np.mean(new - factor * old), 1e-6 * np.abs(new).max()
        if np.abs(factor * old + offset - new).max() > rounding:
            return []
        scaling += [float(factor), float(offset) if abs(offset) > rounding else 0.0]
    return scaling
