"""Digests of the user's code, with each variable that it reads as a part of its own."""

import re
from contextlib import suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from tpu_magic.identity import bytecode, origins, provenance
from tpu_magic.identity.fingerprint import DEEPEST, Fingerprints, hash_of
from tpu_magic.identity.objects import is_keras, settings_in
from tpu_magic.identity.parts import ABSENT
from tpu_magic.identity.provenance import is_users
from tpu_magic.identity.uses import Use
from tpu_magic.identity.variables import (
    Variable,
    code_and_globals,
    imports_of,
    member_of,
    users_module,
    variables_of,
)

_LOOK_UPS = {"globals", "eval", "exec", "run_line_magic", "run_cell_magic", "__main__", "modules"}
_MOST_SETTINGS = 1000
_IMPORTS = {"import_module", "__import__", "modules"}
_READERS = re.compile(
    r"read_(csv|parquet|json|excel|pickle|feather|hdf|text|bytes|file)|load(txt|_model|_weights|_img)?"
    r"|genfromtxt|imread|.*_from_directory"
)


class CodeFingerprints(Fingerprints):
    """Digests values, and notes what it met on the way under the name of the part that held it."""

    def __init__(self) -> None:
        super().__init__()
        self.owners: dict[str, Any] = {}  # The object behind each of `variables`.
        self.items: dict[str, tuple[Any, str]] = {}  # The owner and digest of each setting.
        self.changed: set[str] = set()  # Variables that the code assigns or writes into.
        self.assigned: set[str] = set()
        self.unseen: list[str] = []  # In words for the user.
        self.beyond_keys: list[str] = []  # Parts in which `Fingerprints` would miss an edit.
        self._name_scopes: list[dict[str, Any] | None] = []  # None stands for the user's modules.
        self._scopes: dict[str, list[int]] = {}
        self._part = ""

    def of_part(self, name: str, value: Any) -> str:
        outer, self._part = self._part, name
        digest = self.of(value)
        self._part = outer
        return digest

    def named_by(self, text: str) -> list[Variable]:
        """What the code could reach with `text`, if it has `globals()[text]` or the like."""
        found = []
        for scope in self._name_scopes:
            if scope is None:
                if re.fullmatch(r"[\w.]+", text) and (module := users_module(text)):
                    found.append(Variable(text, module, Use(text), id(module)))
            else:
                names = [name for name in re.findall(r"\b[^\W\d_]\w*", text) if name in scope]
                found += [Variable(name, scope[name], Use(name), id(scope)) for name in names]
        return found

    def of(self, value: Any) -> str:
        if self._depth >= DEEPEST:
            self.unseen.append(self._part)
        return super().of(value)

    def _describe(self, value: Any) -> list[Any]:
        is_named = isinstance(value, FunctionType) and value.__qualname__.isidentifier()
        if (is_named or isinstance(value, type)) and is_users(value):
            self.definitions.setdefault(value.__name__, value)  # Such as a layer inside a base.
        if isinstance(value, ModuleType):
            self._follow_whole(value)
            return _module_name(value)
        if isinstance(value, FunctionType) and is_users(value):
            # Which of several variables of one name it reads.
            numbered = [label for label in self._follow_code(value) if "#" in label]
            return [*super()._describe(value), numbered]
        return super()._describe(value)

    def _follow_reads(self, owner: FunctionType | GeneratorType) -> None:
        if isinstance(owner, GeneratorType):  # A function's are followed by `_describe`.
            self._follow_code(owner)

    def _follow_code(self, owner: FunctionType | GeneratorType) -> list[str]:
        code, globals_ = code_and_globals(owner)
        variables, names = [*variables_of(owner), *imports_of(owner)], bytecode.names(code)
        scopes = [globals_] if names & _LOOK_UPS else []
        for scope in [*scopes, None] if names & _IMPORTS else scopes:
            self._name_scopes.append(scope)
            self.unseen.append(f"what {self._part} looks up by name")
        if names & (_LOOK_UPS | _IMPORTS):
            variables += [found for text in bytecode.texts(code) for found in self.named_by(text)]
        if any(map(_READERS.fullmatch, names)):
            self.unseen.append(f"the files that {self._part} reads")
        if names & {"environ", "getenv"}:
            self.unseen.append(f"the environment variables that {self._part} reads")
        return [self._follow_variable(variable) for variable in variables]

    def _follow_whole(self, module: ModuleType) -> None:
        if not is_users(module):
            return
        self.beyond_keys.append(f"`{module.__name__}`")
        if module.__name__ == "__main__":  # That would be the whole notebook.
            self._name_scopes.append(vars(module))
            self.unseen.append(f"what {self._part} looks up by name")
            return
        for name in sorted(provenance.members_of(module)):
            self._follow_variable(member_of(module, name))

    def _follow_variable(self, variable: Variable) -> str:
        """Gives the variable's label, which has a number if its name is taken."""
        name, value, attribute = variable.name, variable.value, variable.use.attribute
        if isinstance(value, ModuleType) and variable.use.is_load:
            if module := variable.module_handed_on:
                self.of(module)
            self.variables[f"`{name}`"] = hash_of(*_module_name(value))
            return name
        scopes = self._scopes.setdefault(name, [])
        if variable.scope not in scopes:
            scopes.append(variable.scope)
        position = scopes.index(variable.scope)
        number = f" #{position + 1}" if position else ""
        label = f"`{name}`{number}"
        if position > 1:
            self.beyond_keys.append(label)
        if variable.is_changed:
            self.changed.add(label)
        if not variable.use.is_load:
            self.assigned.add(label)
        if variable.only_writes:
            return label
        self._add(label, value, value)
        if attribute and _counts_by_itself(value, attribute):
            with suppress(Exception):  # Such as `earlier_scan.best_params`.
                if not callable(taken := getattr(value, attribute)):
                    self._add(f"`{name}.{attribute}`{number}", taken, value)
        return label

    def _of_variable(self, label: str, value: Any) -> str:
        """Settings count one by one, because the trials may set one and the user another."""
        items = settings_in(value)
        if items is None or len(items) > _MOST_SETTINGS:
            return self.of_part(label, value)
        if hasattr(type(value), "__slots__"):
            self.beyond_keys.append(label)
        original = {}
        for key, item in items.items():
            name, digest = f"{label}[{key!r}]", self.of_part(label, item)
            self.items[name] = value, digest
            if (digest := origins.before_trials(name, value, digest)) != ABSENT:
                original[key] = digest
        if type(value) is dict:
            return self.of(original)
        kind = (value.__name__, value.__bases__) if isinstance(value, type) else type(value)
        return hash_of(self.of_part(label, kind), original)

    def _add(self, label: str, value: Any, owner: Any) -> None:
        if label in self.owners:
            return
        self.owners[label] = owner
        self.variables[label] = self._of_variable(label, value)
        if isinstance(value, type | FunctionType) and is_users(value):
            self.definitions[value.__name__] = value


def _counts_by_itself(owner: Any, attribute: str) -> bool:
    """Whether an attribute that the code takes may hold something that its owner's digest lacks."""
    if isinstance(owner, FunctionType):
        return attribute in vars(owner)
    # Such as `stop.stopped_epoch` or `optimizer.iterations`, which training sets.
    is_trained = is_keras(owner, "callbacks.Callback") or is_keras(owner, "Optimizer")
    return not callable(owner) and not is_trained


def _module_name(module: ModuleType) -> list[str]:
    """Without the inner packages, which libraries rearrange."""
    names = module.__name__.split(".")
    return ["module", names[0], names[-1]]
