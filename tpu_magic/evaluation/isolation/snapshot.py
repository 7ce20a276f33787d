"""The objects in memory that all evaluations can reach.

Plain data is copied, so that a change can be seen and undone. Of any other object, only a few kinds
are known to hold no state, and all the rest count as shared.
"""

import datetime
import enum
import functools
import inspect
import logging
import numbers
import random
import re
import types
from collections import deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import jax
import keras
import numpy as np
import pandas as pd

from tpu_magic.data.arrays import is_sparse
from tpu_magic.evaluation.isolation.saved_values import (
    Saved,
    saved_array,
    saved_collection,
    saved_frame,
    saved_mapping,
)
from tpu_magic.identity.provenance import is_users, members_of

_KERAS_SETTINGS = (
    *(keras.Loss, keras.Regularizer, keras.Initializer, keras.constraints.Constraint),
    *(keras.DTypePolicy, keras.optimizers.schedules.LearningRateSchedule),
)
_STATELESS = (
    *(numbers.Number, np.generic, str, bytes, range, slice, tuple, frozenset, enum.Enum),
    *(type(None), type(...), PurePath, re.Pattern, np.dtype, np.ufunc, jax.Array, pd.Index),
    *(datetime.date, datetime.time, datetime.timedelta, types.MappingProxyType, types.GenericAlias),
    *(type, types.ModuleType, property, functools.partial, functools.cached_property),
    logging.Logger,  # Its records are put in order.
    *_KERAS_SETTINGS,
)
# Each evaluation has these to itself, also through `from random import shuffle`.
_PROCESS_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_PLAIN_BASES = ("builtins", "abc", "typing", "types", "argparse")


class Unwatchable(Exception):
    """The message says what is shared."""


class Snapshot:
    def __init__(self, most_bytes: int) -> None:
        self.nbytes = 0
        self._most_bytes = most_bytes
        self._objects: dict[int, Any] = {}
        self._copies: list[Saved] = []

    def add(self, objects: Iterable[tuple[str, Any]]) -> None:
        """Each object by itself: the caller lists those inside it too."""
        for name, value in objects:
            if id(value) not in self._objects:
                self._objects[id(value)] = value
                self._add(name, value)

    def changed(self, *, with_arrays: bool) -> str | None:
        """The name of something that is no longer as it was."""
        copies = (copy for copy in self._copies if with_arrays or not copy.nbytes)
        return next((copy.name for copy in copies if not copy.is_same()), None)

    def restore(self) -> None:
        for copy in self._copies:
            if not copy.is_same():
                copy.restore()

    def again(self) -> "Snapshot":
        """Of the same objects, as they are now."""
        snapshot = Snapshot(self._most_bytes * 2)
        snapshot.add(("", value) for value in self._objects.values())
        return snapshot

    def _add(self, name: str, value: Any) -> None:
        owner = getattr(value, "__self__", None) if inspect.isbuiltin(value) else None
        if owner is not None:  # As in `note = scores.append`.
            self.add([(name, owner)])
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._copies.append(saved_array(name, value, self._counted(value.nbytes)))
        elif isinstance(value, pd.DataFrame | pd.Series):
            self._copies.append(
                saved_frame(name, value, self._counted(np.sum(value.memory_usage())))
            )
        elif is_sparse(value):
            self._copies.append(saved_mapping(name, vars(value)))
            self.add((name, part) for part in vars(value).values())
        elif isinstance(value, dict):
            self._copies.append(saved_mapping(name, value))
        elif isinstance(value, list | set | deque | bytearray):
            self._copies.append(saved_collection(name, value))
        elif isinstance(value, type | types.ModuleType) and is_users(value):
            self._copies.append(_members(name, value))
        elif isinstance(value, types.FunctionType) or _is_plain_object(value):
            self._copies.append(saved_mapping(name, vars(value)))
        elif not _is_stateless(value):
            raise Unwatchable(f"they share `{name}` ({type(value).__name__})")
        elif isinstance(value, _KERAS_SETTINGS):
            self._copies.append(saved_mapping(name, vars(value)))

    def _counted(self, nbytes: int) -> int:
        self.nbytes += nbytes
        if self.nbytes > self._most_bytes:
            raise Unwatchable("their data is too large to be watched for changes")
        return max(nbytes, 1)


def _is_plain_object(value: Any) -> bool:
    """Whether all of its state is in attributes that the user's own code sets."""
    kinds = type(value).__mro__
    is_plain = all(is_users(kind) or kind.__module__ in _PLAIN_BASES for kind in kinds)
    is_record = is_users(type(value)) or type(value).__name__.endswith("Namespace")
    has_slots = any(vars(kind).get("__slots__") for kind in kinds)
    return is_plain and is_record and hasattr(value, "__dict__") and not has_slots


def _is_stateless(value: Any) -> bool:
    if isinstance(value, keras.Initializer):
        return not isinstance(getattr(value, "seed", None), keras.random.SeedGenerator)
    if isinstance(value, _STATELESS) or any(value is own for own in _PROCESS_GENERATORS):
        return True
    if inspect.isroutine(value) or inspect.isdatadescriptor(value):
        return not hasattr(value, "cache_info")  # A cache hands everyone the same object.
    library = type(value).__module__.partition(".")[0]
    return library in ("tpu_magic", "typing", "_abc") or (library == "jax" and callable(value))


def _members(name: str, owner: type | types.ModuleType) -> Saved:
    before = members_of(owner)

    def is_same() -> bool:
        now = members_of(owner)
        return now.keys() == before.keys() and all(now[key] is before[key] for key in now)

    def restore() -> None:
        for key, member in members_of(owner).items():
            if key not in before:
                delattr(owner, key)
            elif member is not before[key]:
                setattr(owner, key, before[key])

    return Saved(name, is_same, restore)
