"""Digests of code and data that are the same in every process, and after a package upgrade.

The user's own code counts by what it does, with everything that it reads. A library's code
counts by name, and a library's object by the arguments that it was made with.

These digests are stored, as the keys of parameter values and as the identity of a run with
rules 1, so they must never change. `run_fingerprint` sees more.
"""

import datetime
import functools
import hashlib
import inspect
import numbers
import re
from argparse import Namespace
from collections import ChainMap, UserDict, deque
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.data import digest as arrays
from tpu_magic.identity import bytecode, origins
from tpu_magic.identity.provenance import (
    PLAIN,
    attributes_that_matter,
    is_on_disk,
    is_users,
    is_users_file,
    library_name,
    members_of,
)
from tpu_magic.identity.variables import variables_of

_KNOWN_BY_REPR = (Enum, range, slice, PurePath, numbers.Number, np.dtype, datetime.timedelta)
DEEPEST = 60


def digest_of(value: Any) -> str:
    """The key of a parameter's value: one digest for it and for whatever its code reads."""
    if type(value) in PLAIN:
        return hash_of(value)
    return origins.before_trials("", value, digest_as_it_is(value))


def digest_as_it_is(value: Any) -> str:
    fingerprints = Fingerprints()
    own = fingerprints.of(value)
    return hash_of(own, *sorted(fingerprints.variables.items())) if fingerprints.variables else own


class Fingerprints:
    """Digests values. Variables that their code reads get digests of their own, by name."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        # The user's classes and functions among the variables, which a saved model may name.
        self.definitions: dict[str, Any] = {}
        self._seen: dict[int, tuple[Any, str]] = {}
        self._followed: set[tuple[str, int]] = set()
        self._depth = 0

    def of(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in PLAIN:
            return hash_of(value)
        if id(value) not in self._seen and self._depth < DEEPEST:
            self._seen[id(value)] = (value, "cycle")  # The reference keeps the id from reuse.
            self._depth += 1
            self._seen[id(value)] = (value, hash_of(*self._describe(value)))
            self._depth -= 1
        return self._seen.get(id(value), (None, "deep"))[1]

    def _each(self, values: Any) -> list[Any]:
        return [item if type(item) in PLAIN else self.of(item) for item in values]

    def _describe(self, value: Any) -> list[Any]:
        if isinstance(value, (*_KNOWN_BY_REPR, *PLAIN, datetime.date, bytearray, re.Pattern)):
            return [repr(value)]
        if isinstance(value, list | tuple | deque):
            return ["tuple" if isinstance(value, tuple) else "list", self._each(value)]
        if isinstance(value, dict | MappingProxyType | ChainMap | UserDict):
            return ["dict", self._each(value), self._each(value.values())]
        if isinstance(value, set | frozenset):
            return ["set", sorted(map(self.of, value))]
        if isinstance(value, pd.DataFrame):
            columns = [self.of(column) for _, column in value.items()]
            return ["frame", self._each(value.columns), columns]
        if isinstance(value, np.ndarray | pd.Series | pd.Index):
            return self._array(np.asarray(value))
        if isinstance(value, ModuleType):
            return ["module", value.__name__.partition(".")[0]]
        return self._code(value) or self._instance(value)

    def _array(self, array: Any) -> list[Any]:
        if array.dtype.hasobject:
            return ["objects", array.shape, self._each(np.ravel(array).tolist())]
        return ["array", array.dtype.str, array.shape, arrays.digest_of([("", array)])]

    def _code(self, value: Any) -> list[Any] | None:
        if isinstance(value, CodeType):
            return [(name, self.of(argument)) for name, argument in bytecode.operations(value)]
        if isinstance(value, FunctionType) and is_users(value):
            self._follow_reads(value)
            parts = (value.__code__, value.__defaults__, value.__kwdefaults__)
            return ["function", value.__name__, self._each(parts)]
        if isinstance(value, type) and is_users(value):
            body = members_of(value)
            return ["class", value.__name__, self.of(value.__bases__), self.of(body)]
        if isinstance(value, functools.partial):
            return ["partial", self._each((value.func, value.args, value.keywords))]
        if inspect.ismethod(value):
            return ["method", self._each((value.__func__, value.__self__))]
        if isinstance(value, property):
            return ["property", self.of(value.fget)]
        if isinstance(value, GeneratorType):
            frame = value.gi_frame
            if frame is None or not is_users_file(value.gi_code.co_filename):
                return ["generator", value.gi_code.co_name]
            self._follow_reads(value)
            return ["generator", self.of(value.gi_code), self.of(dict(frame.f_locals))]
        return None

    def _instance(self, value: Any) -> list[Any]:
        # Arbitrary objects: a property or a conversion of theirs may raise anything.
        with suppress(Exception):
            if not isinstance(value, type) and (wrapped := getattr(value, "__wrapped__", None)):
                return ["wrapper", self.of(wrapped)]
        if isinstance(value, type | np.ufunc) or inspect.isroutine(value):
            return [library_name(value)]
        if isinstance(value, SimpleNamespace | Namespace):
            return ["namespace", self.of(vars(value))]
        with suppress(Exception):
            if hasattr(value, "__array__") and not is_users(type(value)):
                return self._array(value if is_on_disk(value) else np.asarray(value))
        attributes: dict[str, Any] = {}
        with suppress(Exception):
            attributes = attributes_that_matter(value)
        return ["object", self.of(type(value)), self.of(attributes)]

    def _follow_reads(self, owner: FunctionType | GeneratorType) -> None:
        for variable in variables_of(owner):
            name, value, use = variable.name, variable.value, variable.use
            if variable.only_collects or not use.is_load:
                continue
            self._follow(name, value)
            if use.attribute and not isinstance(value, ModuleType | type) and not callable(value):
                with suppress(Exception):  # Such as `earlier_scan.best_params`.
                    if not callable(taken := getattr(value, use.attribute)):
                        self._follow(f"{name}.{use.attribute}", taken, once_as=value)

    def _follow(self, name: str, value: Any, once_as: Any = None) -> None:
        owner = value if once_as is None else once_as
        if (name, id(owner)) in self._followed:
            return
        self._followed.add((name, id(owner)))
        digest = self.of(value)
        # Two modules or two closures may each have a variable of this name.
        earlier = self.variables.get(name, digest)
        self.variables[name] = digest if earlier == digest else hash_of(earlier, digest)
        if isinstance(value, type | FunctionType) and is_users(value):
            self.definitions[value.__name__] = value


def hash_of(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
