"""The one walk from a function or a value to all that it depends on, and the key of a value."""

import os
import re
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from tpu_magic.common.process import process_state
from tpu_magic.data.arrays import is_stream
from tpu_magic.identity import bytecode
from tpu_magic.identity.digester import ArrayCache, Digester, hash_of
from tpu_magic.identity.objects import details_of, weights_in
from tpu_magic.identity.parts import Kind, Part
from tpu_magic.identity.places import Places
from tpu_magic.identity.reach import (
    PLAIN,
    Variable,
    code_and_globals,
    is_keras,
    is_users,
    is_users_code,
    member_of,
    members_of,
    users_module,
    variables_of,
)

Found = tuple[Part, Any]  # A kind and a name, and a value.

_LOOK_UPS = {"globals", "eval", "exec", "run_line_magic", "run_cell_magic", "__main__", "modules"}
_IMPORTS = {"import_module", "__import__", "modules"}
# These describe the machine or the process, as do those that begin with an underscore.
_MACHINE_VARIABLES = ("HOME", "TMPDIR", "PWD", "PATH")
_VALUE = Part(Kind.CODE, "a value of `params`")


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
