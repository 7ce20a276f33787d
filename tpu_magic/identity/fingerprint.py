"""Digests: of one value, and of all that a function or a value depends on.

A digest is the same in every process and after a package upgrade. Seeds derive from the digests of
parameter values, and stored runs hold those of the data. For plain values, containers and arrays
they must never change.
"""

import datetime
import functools
import hashlib
import inspect
import math
import numbers
import os
import re
import sys
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.process import process_state
from tpu_magic.data import digest as arrays
from tpu_magic.data.arrays import is_stream
from tpu_magic.identity import bytecode, objects
from tpu_magic.identity.objects import details_of, weights_in
from tpu_magic.identity.parts import Kind, Part
from tpu_magic.identity.places import Places
from tpu_magic.identity.reach import (
    DICTS,
    PLAIN,
    SEQUENCES,
    Variable,
    code_and_globals,
    has_users_state,
    is_keras,
    is_users,
    is_users_code,
    member_of,
    members_of,
    users_module,
    variables_of,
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

Found = tuple[Part, Any]  # A kind and a name, and a value.

_LOOK_UPS = {"globals", "eval", "exec", "run_line_magic", "run_cell_magic", "__main__", "modules"}
_IMPORTS = {"import_module", "__import__", "modules"}
# These describe the machine or the process, as do those that begin with an underscore.
_MACHINE_VARIABLES = ("HOME", "TMPDIR", "PWD", "PATH")
_VALUE = Part(Kind.CODE, "a value of `params`")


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


class Walk:
    """Digests the roots, the variables that their code reads, their variables, and so on.

    With `RATE = 0.1` and `def model(...): return helper(RATE)`, `Walk({MODEL: model}).digests` has
    the parts "the model function", "`helper`" and "`RATE`", so that a notice can name what changed.
    `texts` are those that the code will be given, and may use as names, as in `globals()[text]`.
    """

    def __init__(
        self, roots: Mapping[Part, Any], places: Places | None = None, texts: Iterable[str] = ()
    ) -> None:
        self.definitions: dict[str, Any] = {}  # The user's classes and functions.
        self.modules: set[str] = set()  # Those that the code and the values come from.
        self.lists: list[Sequence[Any]] = []  # Whatever could be a list of files.
        self.unseen: list[Part] = []  # Those whose digests could miss a change.
        self._places, self._given_texts = places, list(texts)
        self._arrays: ArrayCache = {}
        self._taken: dict[tuple[str, int], Any] = {}
        self._detailed: dict[tuple[Part, int], Any] = {}
        self._texts: set[str] = set()
        self._reads_environment = False
        self.digests = self._digests_of(roots)
        del self._arrays, self._taken, self._detailed  # They hold copies, which may be large.

    def _digests_of(self, roots: Mapping[Part, Any]) -> dict[Part, str]:
        waiting = deque(roots.items())
        known: dict[tuple[Part, int], tuple[Any, str]] = {}  # The value keeps its id its own.
        found: dict[Part, list[str]] = {}
        while waiting:
            part, value = waiting.popleft()
            if (part, id(value)) not in known:
                # Each part has its own digester, so that a change of one shows in no other.
                is_table = part.kind is Kind.DATA and not is_stream(value)
                digester = Digester(None if is_table else self._places, self._arrays)
                known[part, id(value)] = value, digester.of(value)
                self.lists += [[value], *digester.lists]
                self.unseen += [] if digester.is_whole else [part]
                waiting += self._behind(part, digester.met, is_table)
            found.setdefault(part, []).append(known[part, id(value)][1])
        for name in sorted(self._texts & os.environ.keys()) if self._reads_environment else ():
            if name not in _MACHINE_VARIABLES and not name.startswith("_"):
                found[Part(Kind.ENVIRONMENT, name)] = [Digester(self._places).of(os.environ[name])]
        # A part may have several values: two closures may each have a variable of one name.
        return {
            part: each[0] if len(set(each)) == 1 else hash_of(*each) for part, each in found.items()
        }

    def _behind(self, part: Part, met: list[Any], is_table: bool) -> Iterator[Found]:
        """What the objects of a part depend on, beyond their digests."""
        for value in met:
            if isinstance(value, FunctionType | type):
                self.modules.add(str(value.__module__))
                if value.__name__.isidentifier() and is_users(value):
                    self.definitions.setdefault(value.__name__, value)
            if is_users_code(value):
                yield from self._read_by(value, part)
            elif isinstance(value, ModuleType):
                self.modules.add(value.__name__)
                if value.__name__ == "__main__":  # As a whole, it would be the whole notebook.
                    self.unseen.append(part)
                elif is_users(value):
                    for name in sorted(members_of(value)):
                        yield from self._of_variable(member_of(value, name))
        new = {(part, id(value)): value for value in met if (part, id(value)) not in self._detailed}
        self._detailed |= new  # The details of an object may lead back to it.
        if details := [detail for value in new.values() for detail in details_of(value)]:
            # Stored runs hold the digest of the data's values alone.
            yield (Part(Kind.INDEX, part.name) if is_table else part), details
        if weights := weights_in(met):
            yield (Part(Kind.WEIGHTS, part.name) if part.kind is Kind.VARIABLE else part), weights

    def _read_by(self, owner: FunctionType | GeneratorType, part: Part) -> Iterator[Found]:
        code, globals_ = code_and_globals(owner)
        names = bytecode.names(code)
        variables = [variable for variable in variables_of(owner) if variable.is_load]
        texts = bytecode.texts(code) + [one.value for one in variables if type(one.value) is str]
        self._texts.update(texts)
        self.lists += ([text] for text in texts)
        self.modules.update(module for module, _ in bytecode.imports(code))
        self._reads_environment |= bool(names & {"environ", "getenv"})
        texts += self._given_texts
        notebook = sys.modules["__main__"]
        if names & _LOOK_UPS:
            variables += _named_in(globals_, texts)
        if any(variable.value is notebook for variable in variables):
            variables += _named_in(vars(notebook), texts)
        if names & _IMPORTS:
            modules = filter(None, map(users_module, texts))
            variables += [Variable(module.__name__, module) for module in modules]
        self.unseen += [part] if names & (_LOOK_UPS | _IMPORTS) else []
        read = (found for variable in variables for found in self._of_variable(variable))
        yield from {(name, id(value)): (name, value) for name, value in read}.values()

    def _of_variable(self, variable: Variable) -> Iterator[Found]:
        """Its value, and any attribute that its digest may lack: `earlier_scan.best_params`."""
        owner, attribute = variable.value, "".join(variable.path[:1])
        if isinstance(owner, ModuleType):
            # The code itself says `layers`, which a library may move from one package to another.
            package, *inner = owner.__name__.split(".")
            is_named = inner[-1:] == [variable.name] and not is_users(owner)
            yield Part(Kind.VARIABLE, variable.name), sys.modules[package] if is_named else owner
            return
        yield Part(Kind.VARIABLE, variable.name), owner
        # Training sets the likes of `stop.stopped_epoch` and `optimizer.iterations`.
        is_trained = is_keras(owner, "callbacks.Callback") or is_keras(owner, "Optimizer")
        is_own = isinstance(owner, FunctionType) and attribute in vars(owner)
        if attribute and (is_own or not (callable(owner) or is_trained)):
            name = f"{variable.name}.{attribute}"
            with suppress(Exception):  # A property may raise anything.
                if (name, id(owner)) not in self._taken:  # It may give a new object each time.
                    self._taken[name, id(owner)] = getattr(owner, attribute)
                if not callable(taken := self._taken[name, id(owner)]):
                    yield Part(Kind.VARIABLE, name), taken


def _named_in(scope: dict[str, Any], texts: list[str]) -> list[Variable]:
    """The variables that code could look up with those texts."""
    words = set(re.findall(r"\b[^\W\d]\w*", " ".join(texts)))
    # Each of "build_" and "_net" may be half of a name.
    starts = tuple(word for word in words if word.endswith("_") and word.strip("_"))
    ends = tuple(word for word in words if word.startswith("_") and word.strip("_"))
    return [
        Variable(name, scope[name])
        for name in sorted(scope)
        if name[:1] != "_" and (name in words or name.startswith(starts) or name.endswith(ends))
    ]


def digest_of(value: Any) -> str:
    """One digest for a value and for whatever its code reads, as it was before any trial."""
    if type(value) in PLAIN:
        return hash_of(value)
    key = key_from(walk_of(value))
    return origins().get((id(value), key), key)


def walk_of(value: Any) -> Walk:
    return Walk({_VALUE: value})


def key_from(walk: Walk) -> str:
    others = sorted((part.name, digest) for part, digest in walk.digests.items() if part != _VALUE)
    return hash_of(walk.digests[_VALUE], *others) if others else walk.digests[_VALUE]


def origins() -> dict[tuple[Hashable, str], str]:
    """For a part, or a value's id, and a digest that trials left it with: its digest before them.

    After a restart the same cell makes the unchanged value again.
    """
    return process_state().setdefault("digests before trials", {})
