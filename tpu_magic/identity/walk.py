"""The one walk from a function or a value to everything that it depends on."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from tpu_magic.data.kinds import is_stream
from tpu_magic.identity import bytecode
from tpu_magic.identity.bytecode import Use
from tpu_magic.identity.digester import ArrayCache, Digester, hash_of
from tpu_magic.identity.layers import weights_in
from tpu_magic.identity.objects import details_of
from tpu_magic.identity.parts import Kind, Part
from tpu_magic.identity.places import Places
from tpu_magic.identity.provenance import is_keras, is_users, is_users_code, members_of
from tpu_magic.identity.variables import (
    Variable,
    code_and_globals,
    member_of,
    users_module,
    variables_of,
)

Found = tuple[Part, Any]  # A kind and a name, and a value.

_LOOK_UPS = {"globals", "eval", "exec", "run_line_magic", "run_cell_magic", "__main__", "modules"}
_IMPORTS = {"import_module", "__import__", "modules"}
# These describe the machine or the process, as do those that begin with an underscore.
_MACHINE_VARIABLES = ("HOME", "TMPDIR", "PWD", "PATH")


class Walk:
    """Digests the roots, the variables that their code reads, their variables, and so on.

    With `RATE = 0.1` and `def model(...): return helper(RATE)`, `Walk({MODEL: model}).digests` has
    the parts "the model function", "`helper`" and "`RATE`", so that a notice can name what changed.
    """

    def __init__(self, roots: Mapping[Part, Any], places: Places | None = None) -> None:
        self.values: dict[Part, Any] = {}
        self.definitions: dict[str, Any] = {}  # The user's classes and functions.
        self.lists: list[Sequence[Any]] = []  # Whatever could be a list of files.
        self.unseen: list[Part] = []  # Those whose digests could miss a change.
        self._places = places
        self._arrays: ArrayCache = {}
        self._taken: dict[tuple[str, int], Any] = {}
        self._detailed: dict[tuple[Part, int], Any] = {}
        self._texts: set[str] = set()
        self._scopes: list[dict[str, Any]] = []  # In which some code looks up names.
        self._imports_by_name = self._reads_environment = False
        self.digests = self._digests_of(roots)
        del self._arrays, self._taken, self._detailed  # They hold copies, which may be large.

    def named_by(self, text: str) -> list[Variable]:
        """What the code could reach with `text`, if it has `globals()[text]` or the like."""
        words = re.findall(r"\b[^\W\d]\w*", text) if self._scopes else []
        # Each of "build_" and "_net" may be half of a name.
        starts = tuple(word for word in words if word.endswith("_") and word.strip("_"))
        ends = tuple(word for word in words if word.startswith("_") and word.strip("_"))
        found = [
            Variable(name, scope[name], Use(name), id(scope))
            for scope in self._scopes
            for name in sorted(scope)
            if name[:1] != "_" and (name in words or name.startswith(starts) or name.endswith(ends))
        ]
        is_module = self._imports_by_name and re.fullmatch(r"[\w.]+", text)
        if is_module and (module := users_module(text)):
            found.append(Variable(text, module, Use(text), id(module)))
        return found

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
                self.values.setdefault(part, value)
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
            is_named = isinstance(value, FunctionType) and value.__name__.isidentifier()
            if (is_named or isinstance(value, type)) and is_users(value):
                self.definitions.setdefault(value.__name__, value)
            if is_users_code(value):
                yield from self._read_by(value, part)
            elif isinstance(value, ModuleType) and value.__name__ == "__main__":
                self._looks_in(vars(value), part)  # As a whole, it would be the whole notebook.
            elif isinstance(value, ModuleType) and is_users(value):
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
        variables = [variable for variable in variables_of(owner) if variable.use.is_load]
        texts = bytecode.texts(code) + [one.value for one in variables if type(one.value) is str]
        self._texts.update(texts)
        self.lists += ([text] for text in texts)
        self._reads_environment |= bool(names & {"environ", "getenv"})
        self._imports_by_name |= bool(names & _IMPORTS)
        if names & (_LOOK_UPS | _IMPORTS):
            self._looks_in(globals_ if names & _LOOK_UPS else {}, part)
            variables += [variable for text in texts for variable in self.named_by(text)]
        read = (found for variable in variables for found in self._of_variable(variable))
        yield from {(name, id(value)): (name, value) for name, value in read}.values()

    def _looks_in(self, scope: dict[str, Any], part: Part) -> None:
        self.unseen.append(part)
        if not any(scope is known for known in self._scopes):
            self._scopes.append(scope)

    def _of_variable(self, variable: Variable) -> Iterator[Found]:
        name, value = variable.name, variable.value
        if not isinstance(value, ModuleType):
            yield Part(Kind.VARIABLE, name), value
            yield from self._taken_from(variable)
        elif module := variable.module_handed_on:
            yield Part(Kind.VARIABLE, name), module
        elif not is_users(value):  # Of the user's, each member that is used is a variable.
            # The code itself says `layers`, which a library may move from one package to another.
            package, *inner = value.__name__.split(".")
            yield Part(Kind.VARIABLE, name), sys.modules[package] if inner[-1:] == [name] else value
        else:
            yield Part(Kind.VARIABLE, name), value.__name__

    def _taken_from(self, variable: Variable) -> Iterator[Found]:
        """An attribute that its owner's digest may lack, such as `earlier_scan.best_params`."""
        owner, attribute = variable.value, "".join(variable.use.path[:1])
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
