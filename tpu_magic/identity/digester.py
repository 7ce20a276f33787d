"""The digest of one value, which is the same in every process and after a package upgrade.

Seeds derive from the digests of parameter values, and stored runs hold those of the data. For
plain values, containers and arrays they must never change.
"""

import datetime
import functools
import hashlib
import inspect
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data import digest as arrays
from tpu_magic.identity import bytecode, objects
from tpu_magic.identity.places import Places
from tpu_magic.identity.reach import (
    DICTS,
    PLAIN,
    SEQUENCES,
    has_users_state,
    is_keras,
    is_users,
    is_users_code,
    members_of,
)

Description = list[Any]  # Plain values and digests, whose hash is a value's digest.
ArrayCache = dict[int, tuple[Any, Description]]  # By id, with the array to keep that id its own.

KNOWN_BY_REPR = (
    *(*PLAIN, Enum, range, slice, PurePath, numbers.Number, np.dtype, bytearray, re.Pattern),
    *(datetime.timedelta, datetime.date, datetime.time),
)
_DEEPEST = 60
_MOST_BYTES_READ = 1 << 28
_SAMPLED_ROWS = 64


class Digester:
    """Digests a value from the digests of what it holds, and lists what it met on the way.

    The user's code counts by its bytecode, and a library's by its name. The variables that code
    reads are left to the walk. With `places`, paths count by their portable names, and a large
    array on disk by a sample.
    """

    def __init__(self, places: Places | None = None, cache: ArrayCache | None = None) -> None:
        self.met: list[Any] = []  # Every object, once.
        self.lists: list[Sequence[Any]] = []  # Whatever could be a list of files.
        self.is_whole = True  # False if the digest could miss a change.
        self._places, self._cache = places, {} if cache is None else cache
        self._digests: dict[int, str] = {}
        self._twins: Counter[str] = Counter()
        self._depth = 0

    def of(self, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in PLAIN:
            return hash_of(self._portable(value))
        if id(value) not in self._digests:
            if self._depth >= _DEEPEST:
                self.is_whole = False
                return "deep"
            self.met.append(value)
            self._digests[id(value)] = "cycle"
            self._depth += 1
            self._digests[id(value)] = self._numbered(value, hash_of(*self._describe(value)))
            self._depth -= 1
        return self._digests[id(value)]

    def _numbered(self, value: Any, digest: str) -> str:
        """Tells [a, b, a] from [a, b, b], where only their variables or weights differ."""
        is_closure = isinstance(value, FunctionType) and value.__closure__ and is_users(value)
        if not is_closure and not is_keras(value, "layers.Layer"):
            return digest
        earlier = self._twins[digest]
        self._twins[digest] += 1
        return hash_of(digest, earlier) if earlier else digest

    def _describe(self, value: Any) -> Description:
        if description := self._container(value) or self._code(value):
            return description
        try:
            return self._object(value)
        except TpuMagicError:
            raise
        except Exception:  # Arbitrary objects: a property or a conversion may raise anything.
            self.is_whole = False
            return ["object", self.of(type(value))]

    def _container(self, value: Any) -> Description | None:
        if isinstance(value, PurePath):
            return [repr(type(value)(self._portable(str(value))))]
        if isinstance(value, KNOWN_BY_REPR):
            return [repr(value)]
        if isinstance(value, SEQUENCES):
            self.lists.append(items := list(value))
            return ["tuple" if isinstance(value, tuple) else "list", self._each(items)]
        if isinstance(value, DICTS):
            return ["dict", self._each(value), self._each(value.values())]
        if isinstance(value, set | frozenset):
            return ["set", sorted(map(self.of, value))]
        if isinstance(value, pd.DataFrame):
            columns = [self.of(column) for _, column in value.items()]
            return ["frame", self._each(value.columns), columns]
        return self._array(value) if isinstance(value, np.ndarray | pd.Series | pd.Index) else None

    def _code(self, value: Any) -> Description | None:
        if isinstance(value, ModuleType):  # Without the inner packages, which libraries rearrange.
            package, *inner = value.__name__.split(".")
            return ["module", package, *inner[-1:]]
        if isinstance(value, CodeType):
            literal = Digester()  # A path in the code is the same on every machine.
            return [(name, literal.of(argument)) for name, argument in bytecode.operations(value)]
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
        if isinstance(value, functools.cached_property):
            return ["property", self.of(value.func)]
        if isinstance(value, GeneratorType):
            if value.gi_frame is None or not is_users_code(value):
                return ["generator", value.gi_code.co_name]
            return ["generator", self.of(value.gi_code), self.of(dict(value.gi_frame.f_locals))]
        return None

    def _object(self, value: Any) -> Description:
        if not has_users_state(value) and value is not os.environ:
            if hasattr(type(value), "__array__") and not objects.is_symbolic(value):
                return self._array(value)
            if isinstance(value, Mapping):  # One at a time: a file of arrays reads each anew.
                return ["mapping", [(key, Digester(self._places).of(value[key])) for key in value]]
        summary = objects.summary_of(value)
        self.is_whole &= summary.is_whole
        return [summary.tag, *map(self.of, summary.held)]

    def _array(self, value: Any) -> Description:
        if id(value) in self._cache:
            return self._cache[id(value)][1]
        array = value if objects.is_on_disk(value) else np.asarray(value)
        size = math.prod(array.shape) * array.dtype.itemsize
        if self._places and not isinstance(array, np.ndarray) and size > _MOST_BYTES_READ:
            self.is_whole = False
            rows = np.linspace(0, array.shape[0] - 1, _SAMPLED_ROWS).astype(int).tolist()
            return ["sample", array.shape, [Digester().of(array[row : row + 1]) for row in rows]]
        if array.dtype.kind in "SUO" or array.dtype.hasobject:
            self.lists.append(items := np.ravel(array))  # type: ignore[arg-type]
            if array.dtype.hasobject or self._places:
                return ["objects", array.shape, self._each(items.tolist())]
        description = ["array", array.dtype.str, array.shape, arrays.digest_of([("", array)])]
        self._cache[id(value)] = value, description
        return description

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return [self._portable(item) if type(item) in PLAIN else self.of(item) for item in values]

    def _portable(self, value: Any) -> Any:
        if self._places and isinstance(value, bytes):  # As tf.data holds its paths.
            return os.fsencode(self._places.portable(os.fsdecode(value)))
        return self._places.portable(value) if self._places and isinstance(value, str) else value


def hash_of(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
