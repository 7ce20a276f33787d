"""The guard that notices, and undoes, changes to what evaluations can reach in memory."""

import datetime
import enum
import functools
import inspect
import logging
import math
import numbers
import random
import re
import sys
import types
from collections import deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import jax
import keras
import numpy as np
import pandas as pd
import psutil

from tpu_magic.data.kinds import only_describes
from tpu_magic.evaluation.isolation.shared_callbacks import set_by_keras
from tpu_magic.evaluation.isolation.shared_data import ARGUMENT_NAMES, protected
from tpu_magic.evaluation.isolation.shared_models import SharedModels
from tpu_magic.evaluation.isolation.snapshots import Members, Snapshots
from tpu_magic.evaluation.runner import Evaluation, Setup
from tpu_magic.evaluation.together.code_checks import CLOCKS, hazard_in
from tpu_magic.identity.provenance import has_users_state, is_users
from tpu_magic.identity.reach import reach

# Up to the first, comparing everything takes about a millisecond.
_SMALL_TOTAL_BYTES, _SMALL_VALUE_BYTES = 8 << 20, 256 << 10
_STATELESS = (
    *(numbers.Number, np.generic, str, bytes, range, slice, tuple, frozenset, enum.Enum),
    *(type(None), type(...), PurePath, re.Pattern, np.dtype, np.ufunc, jax.Array, pd.Index),
    *(datetime.date, datetime.time, datetime.timedelta, types.MappingProxyType, types.GenericAlias),
    *(type, types.ModuleType, property, functools.partial, functools.cached_property),
    np.ndarray,  # One that was not copied is read-only.
    logging.Logger,  # Its records are put in order.
)
_WITH_VARIABLES = (keras.Variable, keras.Layer, keras.Optimizer, keras.Metric)
# Each evaluation has these to itself, also through `from random import shuffle`.
_PROCESS_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]


class Unwatchable(Exception):
    """The message says what they share."""


class ValueGuard:
    """Snapshots of what evaluations can reach, from when a second joins until one is left."""

    def __init__(self, setup: Setup, models: SharedModels) -> None:
        self._setup, self._models = setup, models
        self._snapshots = Snapshots(room=psutil.virtual_memory().available // 4)
        self._seen: dict[int, Any] = {}
        self._homes: set[types.ModuleType] = set()  # The modules of the user's functions.
        self.is_overdue = False  # Whether the last look left out the large values.

    def watch(self, evaluation: Evaluation) -> None:
        """Add snapshots of what it can reach. Raises Unwatchable."""
        data = protected(self._setup.splits.arguments(evaluation.split))
        named = {
            "the model function": self._setup.model,
            "keras.saving.get_custom_objects()": keras.saving.get_custom_objects(),
            **dict(zip(ARGUMENT_NAMES, data, strict=True)),
            **{f"params[{name!r}]": value for name, value in evaluation.params.items()},
        }
        waiting = deque(self._reach(named))
        while waiting:
            name, value = waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                if hidden := tuple(self._snapshot(name, value)):
                    waiting += [(name, part) for _, part in self._reach({name: hidden})]

    def change(self, *, may_put_off: bool = False) -> str | None:
        """What has changed. Large values are compared once for all younger ones in a row."""
        self.is_overdue = may_put_off and self._snapshots.size > _SMALL_TOTAL_BYTES
        for one in self._snapshots.changed(_SMALL_VALUE_BYTES if self.is_overdue else math.inf):
            if isinstance(one, Members) and isinstance(one.value, types.ModuleType):
                return f"they change the global `{one.differing()[0]}`"
            return f"they change `{one.name}`"
        return None

    def accept(self) -> None:
        self._snapshots.retake()

    def restore(self) -> None:
        self._snapshots.restore()

    def _reach(self, named: dict[str, Any]) -> list[tuple[str, Any]]:
        unseen = {name: one for name, one in named.items() if id(one) not in self._seen}
        return reach(None, unseen).objects

    def _snapshot(self, name: str, value: Any) -> Iterable[Any]:
        """Copy the state of `value` itself, and return what it holds that `reach` leaves out."""
        if value in self._models or any(value is own for own in _PROCESS_GENERATORS):
            return ()  # Each evaluation has a state of its own in these.
        if inspect.isroutine(value) and getattr(value, "__name__", "") in CLOCKS:
            raise Unwatchable(f"they read a clock, `{name}`, which would run on while others train")
        if made := self._snapshots.add(name, value):
            if not made.is_whole:
                raise Unwatchable("their data is too large to be watched for changes")
            return [vars(value)] if has_users_state(value) and hasattr(value, "__dict__") else ()
        if isinstance(value, types.FunctionType) and is_users(value):
            if hazard := hazard_in(value):
                raise Unwatchable(hazard)
            self._snapshots.keep(Members(name, value, vars))
            if (home := sys.modules.get(value.__module__)) and home not in self._homes:
                self._homes.add(home)
                self._snapshots.keep(Members(name, home, _defined_in))
            return vars(value).values()
        if isinstance(value, type | types.ModuleType) and is_users(value):
            self._snapshots.keep(Members(name, value, _defined_in))
        elif inspect.isbuiltin(value):
            return [value.__self__]  # As in `note = scores.append`.
        elif isinstance(value, keras.callbacks.Callback):
            self._snapshots.keep(Members(name, value, _not_set_by_keras))
            functions = (one for one in vars(value).values() if callable(one))
            return [one for one in functions if not isinstance(one, keras.Layer)]
        elif _is_stateless(value):
            return ()
        elif _has_only_attributes(value) and not isinstance(value, _WITH_VARIABLES):
            self._snapshots.keep(Members(name, value, vars))
            return vars(value).values()
        else:
            kind = type(value).__name__
            raise Unwatchable(f"they share `{name}`, and a change to a {kind} cannot be undone")
        return ()


def _defined_in(owner: type | types.ModuleType) -> dict[str, Any]:
    """Its members, without those that Python adds, such as `__warningregistry__` and submodules."""
    items = vars(owner).items()
    return {k: v for k, v in items if type(v) is not types.ModuleType and str(k)[:2] != "__"}


def _not_set_by_keras(callback: keras.callbacks.Callback) -> dict[str, Any]:
    own = set_by_keras(callback)
    return {name: value for name, value in vars(callback).items() if name not in own}


def _is_stateless(value: Any) -> bool:
    if isinstance(value, _STATELESS) or only_describes(value):
        return True
    if inspect.isroutine(value) or inspect.isdatadescriptor(value):
        return not hasattr(value, "cache_info")  # A cache hands everyone the same object.
    library = type(value).__module__.partition(".")[0]
    return library in ("tpu_magic", "typing", "_abc") or (library == "jax" and callable(value))


def _has_only_attributes(value: Any) -> bool:
    """An object that is larger than one of a plain class has slots, or a state in native code."""
    is_small = type(value).__basicsize__ <= ValueGuard.__basicsize__
    return (is_small or type(value) is types.SimpleNamespace) and hasattr(value, "__dict__")
