"""The guard that notices, and undoes, changes to what evaluations can reach in memory."""

import datetime
import enum
import functools
import inspect
import logging
import math
import numbers
import os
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
import psutil

from tpu_magic.evaluation.isolation.copying import Copies, Members
from tpu_magic.evaluation.isolation.shared_callbacks import set_by_keras
from tpu_magic.evaluation.isolation.shared_data import ARGUMENT_NAMES, protected
from tpu_magic.evaluation.isolation.shared_models import SharedModels
from tpu_magic.evaluation.runner import Evaluation, Setup
from tpu_magic.evaluation.together.clocks import reads_a_clock
from tpu_magic.identity import bytecode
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
    """From when a second evaluation joins the first, until one is left."""

    def __init__(self, setup: Setup, models: SharedModels) -> None:
        self._setup, self._models = setup, models
        self._copies = Copies(room=psutil.virtual_memory().available // 4)
        self._seen: dict[int, Any] = {}
        self._globals_by_text: list[dict[str, Any]] = []  # Of code that uses `eval` or its like.
        self.is_overdue = False  # Whether the last look left out the large values.

    def watch(self, evaluation: Evaluation) -> None:
        """Take in what it can reach. Raises Unwatchable."""
        data = protected(self._setup.splits.arguments(evaluation.split))
        self._follow({"the model function": self._setup.model})
        self._follow({"keras.saving.get_custom_objects()": keras.saving.get_custom_objects()})
        self._follow(dict(zip(ARGUMENT_NAMES, data, strict=True)))
        self._follow({f"params[{name!r}]": value for name, value in evaluation.params.items()})
        if self._globals_by_text:
            self._follow(self._globals_named_in([repr(evaluation.params)]))

    def change(self, *, may_put_off: bool = False) -> str | None:
        """What has changed. Large values are compared once for all younger ones in a row."""
        self.is_overdue = may_put_off and self._copies.size > _SMALL_TOTAL_BYTES
        for one in self._copies.changed(_SMALL_VALUE_BYTES if self.is_overdue else math.inf):
            if isinstance(one, Members) and type(one.value) is dict:
                return f"they change the global `{one.differing()[0]}`"
            return f"they change `{one.name}`"
        return None

    def accept(self) -> None:
        self._copies.retake()

    def restore(self) -> None:
        self._copies.restore()

    def _follow(self, named: dict[str, Any]) -> None:
        waiting = deque(self._reach(named))
        while waiting:
            name, value = waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                if hidden := tuple(self._copy(name, value)):
                    waiting += [(name, part) for _, part in self._reach({name: hidden})]

    def _reach(self, named: dict[str, Any]) -> list[tuple[str, Any]]:
        found = reach(None, {name: one for name, one in named.items() if id(one) not in self._seen})
        # A change that the code shows is not waited for, as it may come after all the training.
        for variable in found.variables:
            is_own = variable.use.is_load and variable.value in self._models
            if variable.is_changed and not is_own and variable.value is not os:
                raise Unwatchable(f"they change `{variable.name}`")
        return found.objects

    def _copy(self, name: str, value: Any) -> Iterable[Any]:
        """Copy the state of `value` itself, and return what it holds that `reach` leaves out."""
        if value in self._models or any(value is own for own in _PROCESS_GENERATORS):
            return ()  # Each evaluation has a state of its own in these.
        if reads_a_clock(value):
            raise Unwatchable("they read a clock, which would run on while others train")
        if made := self._copies.add(name, value):
            if not made.is_whole:
                raise Unwatchable("their data is too large to be watched for changes")
            return [vars(value)] if has_users_state(value) and hasattr(value, "__dict__") else ()
        if isinstance(value, types.FunctionType):
            return self._copy_function(name, value) if is_users(value) else ()
        if isinstance(value, type | types.ModuleType) and is_users(value):
            self._copies.keep(Members(name, value, _defined_in))
        elif inspect.isbuiltin(value):
            return [value.__self__]  # As in `note = scores.append`.
        elif isinstance(value, keras.callbacks.Callback):
            self._copies.keep(Members(name, value, _not_set_by_keras))
            functions = (one for one in vars(value).values() if callable(one))
            return [one for one in functions if not isinstance(one, keras.Layer)]
        elif _is_stateless(value):
            return ()
        elif _has_only_attributes(value) and not isinstance(value, _WITH_VARIABLES):
            self._copies.keep(Members(name, value, vars))
            return vars(value).values()
        else:
            kind = type(value).__name__
            raise Unwatchable(f"they share `{name}`, and a change to a {kind} cannot be undone")
        return ()

    def _copy_function(self, name: str, function: types.FunctionType) -> Iterable[Any]:
        namespace = function.__globals__
        self._copies.keep(Members(name, function, vars))
        if id(namespace) not in self._seen:
            self._seen[id(namespace)] = namespace
            self._copies.keep(Members(name, namespace, _defined_in))
        if bytecode.names(function.__code__) & {"eval", "exec", "globals"}:
            self._globals_by_text.append(namespace)
            self._follow(self._globals_named_in(bytecode.texts(function.__code__)))
        return vars(function).values()

    def _globals_named_in(self, texts: Iterable[str]) -> dict[str, Any]:
        words = re.findall(r"\w+", " ".join(texts))
        return {w: names[w] for names in self._globals_by_text for w in words if w in names}


def _defined_in(owner: Any) -> dict[str, Any]:
    """Without what Python adds as code runs, such as `__warningregistry__` and submodules."""
    items = (owner if type(owner) is dict else vars(owner)).items()
    return {k: v for k, v in items if type(v) is not types.ModuleType and str(k)[:2] != "__"}


def _not_set_by_keras(callback: keras.callbacks.Callback) -> dict[str, Any]:
    own = set_by_keras(callback)
    return {name: value for name, value in vars(callback).items() if name not in own}


def _is_stateless(value: Any) -> bool:
    if isinstance(value, _STATELESS):
        return True
    if inspect.isroutine(value) or inspect.isdatadescriptor(value):
        return not hasattr(value, "cache_info")  # A cache hands everyone the same object.
    library = type(value).__module__.partition(".")[0]
    return library in ("tpu_magic", "typing", "_abc") or (library == "jax" and callable(value))


def _has_only_attributes(value: Any) -> bool:
    """An object that is larger than one of a plain class has slots, or a state in native code."""
    is_small = type(value).__basicsize__ <= ValueGuard.__basicsize__
    return (is_small or type(value) is types.SimpleNamespace) and hasattr(value, "__dict__")
