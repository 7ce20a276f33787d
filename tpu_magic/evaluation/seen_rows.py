"""Which rows the models of an evaluation were given, after the function had prepared them.

A run stores no data, so its record has only digests. The rows that a model was scored on stay in
memory while there is room, which spares `out_of_fold` from calling the function again.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import xxhash
from cachetools import LRUCache

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import as_arrays, leaves, map_leaves, named_leaves
from tpu_magic.data.digest import digest_of
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.row_hashes import row_hashes
from tpu_magic.data.splits import Arguments, ScanData
from tpu_magic.fitting.context import current_context
from tpu_magic.fitting.engine import overrides
from tpu_magic.storage import Result

_MARKS = 16
# Models that each saw this share of the rows have enough in common for their marks to show it.
_SHARE_TO_MARK = 0.6


class Examples(NamedTuple):
    """Inputs and targets as arrays, with a digest of the inputs."""

    x: Any
    y: Any
    digest: str

    @classmethod
    def of(cls, x: Any, y: Any = None) -> "Examples | None":
        """None for a stream, and for what is no array of numbers or text."""
        if (x := _arrays(x)) is None:
            return None
        return cls(x, _arrays(y), _digest(x))

    @property
    def size(self) -> int:
        return sum(4 * int(part.size) for part in leaves((self.x, self.y)))

    def copy(self) -> "Examples":
        x, y = map_leaves(lambda part: part.copy(), (self.x, self.y))
        return Examples(x, y, self.digest)


_held: LRUCache[str, Examples] = LRUCache(128 << 20, lambda examples: examples.size)
_marks: LRUCache[tuple[str, str], list[int]] = LRUCache(4096)


def held_examples(digest: str) -> Examples | None:
    return _held.get(digest)


def are_prepared_alike(results: Sequence[Result]) -> bool:
    """False if one model saw none of the rows in the form in which the next saw them."""
    marks = [set(result.row_marks) for result in results if result.row_marks]
    return all(one & other for one, other in pairwise(marks))


@dataclass
class _Seen:
    """Digests of what one model was given."""

    validated: str | None = None  # By `fit`.
    trained: str | None = None  # Only taken where `fit` did not validate on the fold.
    scored: set[str] = field(default_factory=set)  # By `evaluate` and `predict`.
    marks: list[int] = field(default_factory=list)


class SeenRows:
    """Listens to the `fit`, `evaluate` and `predict` calls of one evaluation."""

    def __init__(self, data: Arguments, whole: ScanData) -> None:
        self._fold_rows, self._all_rows = _count(data[2]), _count(whole.x)
        self._models: WeakKeyDictionary[Any, _Seen] = WeakKeyDictionary()
        self._last_fitted = _Seen()

    def note(self, method: str, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if method not in ("fit", "evaluate", "predict") or current_context().current is not None:
            return
        if overrides(model, method):  # These arguments are its own, and not the function's.
            return
        seen = self._models.setdefault(model, _Seen())
        names = ("x",) if method == "predict" else ("x", "y")
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        if method == "fit":
            self._note_fit(seen, given.get("x"), given.get("y"), given.get("validation_data"))
        elif not seen.validated and len(seen.scored) < 2:
            scored = self._of_the_fold(given.get("x"), given.get("y"))
            if scored and scored.digest != seen.trained:
                seen.scored.add(scored.digest)

    def fields_for(self, model: Any) -> dict[str, Any]:
        """What the result says of the model that the function returned."""
        # One that was read back from a checkpoint has met no rows itself.
        seen = self._models.get(model) or _Seen(marks=self._last_fitted.marks)
        scored = seen.scored if len(seen.scored) == 1 else ()
        digests = [seen.validated] if seen.validated else [seen.trained, *scored]
        return {"input_digests": list(filter(None, digests)), "row_marks": seen.marks}

    def _note_fit(self, seen: _Seen, x: Any, y: Any, validation: Any) -> None:
        self._last_fitted = seen
        is_pair = isinstance(validation, tuple | list) and len(validation) > 1
        x_val, y_val = validation[:2] if is_pair else (None, None)
        if examples := self._of_the_fold(x_val, y_val):
            seen.validated = examples.digest
        elif examples := Examples.of(x, y):
            seen.trained = examples.digest
        if examples and _count(x) + _count(x_val) >= _SHARE_TO_MARK * self._all_rows:
            key = examples.digest, _digest(examples.y)
            if key not in _marks:
                hashes = np.union1d(*(_row_hashes(*pair) for pair in ((x, y), (x_val, y_val))))
                _marks[key] = (hashes[:_MARKS] & 0xFFFFFF).tolist()
            seen.marks = _marks[key]

    def _of_the_fold(self, x: Any, y: Any) -> Examples | None:
        """Rows that may be the fold's, for all that their number says."""
        examples = Examples.of(x, y) if _count(x) == self._fold_rows else None
        if examples and examples.size <= _held.maxsize:
            held = _held.get(examples.digest)
            if held is None or (held.y is None and examples.y is not None):
                _held[examples.digest] = examples.copy()
        return examples


def _arrays(value: Any) -> Any:
    if value is not None and not is_stream(value):
        with suppress(TpuMagicError, TypeError):  # `fit` has the last word on those.
            return as_arrays(value, "", text=True)
    return None


def _count(x: Any) -> int:
    first = None if is_stream(x) else next(iter(named_leaves(x, "")), (None, None))[1]
    return int(next(iter(getattr(first, "shape", ())), 0))


def _digest(nest: Any) -> str:
    labelled = ((f"{name}{part.dtype}{part.shape}", part) for name, part in named_leaves(nest, ""))
    return digest_of(labelled, xxhash.xxh3_64)


def _row_hashes(x: Any, y: Any) -> np.ndarray:
    """The smallest are a sample that no order of the rows changes."""
    return row_hashes((_arrays(x), _arrays(y)), _count(x))
