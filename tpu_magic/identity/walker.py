"""Digests of code and data that are the same in every process, and after a package upgrade."""

import datetime
import functools
import hashlib
import inspect
import numbers
import re
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tpu_magic.data import digest as arrays
from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import (
    DICTS,
    PLAIN,
    SEQUENCES,
    is_users,
    is_users_code,
    members_of,
)

Description = list[Any]  # Plain values and digests, whose hash is a value's digest.

KNOWN_BY_REPR = (
    *(*PLAIN, Enum, range, slice, PurePath, numbers.Number, np.dtype, bytearray, re.Pattern),
    *(datetime.timedelta, datetime.date),
)
_DEEPEST = 60


class Met(NamedTuple):
    value: Any  # Held, so that its id stays its own.
    part: str
    digest: str


class Walker:
    """Digests a value from the digests of what it holds, each object once.

    `describe` holds the rules. It says how modules and objects count, follows the variables that
    code reads, and leaves the rest to `contents`.
    """

    def __init__(self, describe: Callable[[Any], Description]) -> None:
        self.part = ""  # The name of what is being read, in words for the user.
        self.met: dict[int, Met] = {}
        self.unseen: list[str] = []  # What the digests may miss a change of.
        self._describe = describe
        self._depth = 0

    def of(self, value: Any) -> str:
        if self._depth >= _DEEPEST:
            self.unseen.append(self.part)
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in PLAIN:
            return hash_of(value)
        if id(value) not in self.met:
            if self._depth >= _DEEPEST:
                return "deep"
            self.met[id(value)] = met = Met(value, self.part, "cycle")
            self._depth += 1
            self.met[id(value)] = met._replace(digest=hash_of(*self._describe(value)))
            self._depth -= 1
        return self.met[id(value)].digest

    def of_part(self, name: str, value: Any) -> str:
        outer, self.part = self.part, name
        digest = self.of(value)
        self.part = outer
        return digest

    def contents(self, value: Any) -> Description | None:
        """Of a container, an array or code. None for any other object."""
        if isinstance(value, KNOWN_BY_REPR):
            return [repr(value)]
        if isinstance(value, SEQUENCES):
            return ["tuple" if isinstance(value, tuple) else "list", self._each(value)]
        if isinstance(value, DICTS):
            return ["dict", self._each(value), self._each(value.values())]
        if isinstance(value, set | frozenset):
            return ["set", sorted(map(self.of, value))]
        if isinstance(value, pd.DataFrame):
            columns = [self.of(column) for _, column in value.items()]
            return ["frame", self._each(value.columns), columns]
        if isinstance(value, np.ndarray | pd.Series | pd.Index):
            return self.array(np.asarray(value))
        return self._code(value)

    def array(self, array: Any) -> Description:
        if array.dtype.hasobject:
            return ["objects", array.shape, self._each(np.ravel(array).tolist())]
        return ["array", array.dtype.str, array.shape, arrays.digest_of([("", array)])]

    def _code(self, value: Any) -> Description | None:
        """The user's own code counts by what it does. A library's is an object like any other."""
        if isinstance(value, CodeType):
            return [(name, self.of(argument)) for name, argument in bytecode.operations(value)]
        if isinstance(value, FunctionType) and is_users(value):
            parts = (value.__code__, value.__defaults__, value.__kwdefaults__)
            return ["function", value.__name__, self._each(parts)]
        if isinstance(value, type) and is_users(value):
            return ["class", value.__name__, self.of(value.__bases__), self.of(members_of(value))]
        if isinstance(value, functools.partial):
            return ["partial", self._each((value.func, value.args, value.keywords))]
        if inspect.ismethod(value):
            return ["method", self._each((value.__func__, value.__self__))]
        if isinstance(value, property):
            return ["property", self.of(value.fget)]
        if isinstance(value, GeneratorType):
            if value.gi_frame is None or not is_users_code(value):
                return ["generator", value.gi_code.co_name]
            return ["generator", self.of(value.gi_code), self.of(dict(value.gi_frame.f_locals))]
        return None

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return [item if type(item) in PLAIN else self.of(item) for item in values]


def hash_of(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
