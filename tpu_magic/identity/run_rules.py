"""The digests that a run is known by. They see more than keys do, and say where they cannot.

Each variable that the code reads is a part of its own, so that a notice can name what changed.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.identity import bytecode, datasets, layers, objects
from tpu_magic.identity.bytecode import Use
from tpu_magic.identity.fingerprint import before_trials, digest_of_data, from_outside
from tpu_magic.identity.objects import is_keras
from tpu_magic.identity.parts import ABSENT
from tpu_magic.identity.provenance import (
    has_users_state,
    is_routine,
    is_users,
    is_users_code,
    library_name,
    members_of,
)
from tpu_magic.identity.variables import (
    Variable,
    code_and_globals,
    imports_of,
    member_of,
    users_module,
    variables_of,
)
from tpu_magic.identity.walker import Description, Walker, hash_of
from tpu_magic.upstream import grain_steps

_LOOK_UPS = {"globals", "eval", "exec", "run_line_magic", "run_cell_magic", "__main__", "modules"}
_IMPORTS = {"import_module", "__import__", "modules"}
_READERS = re.compile(
    r"read_(csv|parquet|json|excel|pickle|feather|hdf|text|bytes|file)|load(txt|_model|_weights|_img)?"
    r"|genfromtxt|imread|.*_from_directory"
)
_KNOWN_BY_REPR = ("DType", "TensorShape", "TensorSpec", "itemgetter", "attrgetter", "time")
_MOST_SETTINGS = 1000


class RunRules:
    """Walks through the named `roots` as it is made, and holds what it found."""

    def __init__(self, roots: Mapping[str, Any], *, opens_grain: bool = False) -> None:
        self.walker = Walker(self._describe)
        self.variables: dict[str, str] = {}  # The digest of each that the code reads, by label.
        self.owners: dict[str, Any] = dict(roots)  # The object behind each root and variable.
        self.items: dict[str, tuple[Any, str]] = {}  # The owner and digest of each setting.
        self.changed: set[str] = set()  # Variables that the code assigns or writes into.
        self.assigned: set[str] = set()
        self.definitions: dict[str, Any] = {}  # The user's classes and functions.
        self.learners: list[tuple[str, Any]] = []  # Keras's layers, and estimators, by part.
        self._opens_grain = opens_grain
        self._name_scopes: list[dict[str, Any] | None] = []  # None stands for the user's modules.
        self._scopes: dict[str, list[int]] = {}
        self._parts_in_layers: list[str] = []  # The part of each layer or metric being read.
        self.roots = {name: self.walker.of_part(name, value) for name, value in roots.items()}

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

    def _describe(self, value: Any) -> Description:
        is_named = isinstance(value, FunctionType) and value.__qualname__.isidentifier()
        if (is_named or isinstance(value, type)) and is_users(value):
            self.definitions.setdefault(value.__name__, value)  # Such as a layer inside a base.
        if isinstance(value, ModuleType):
            self._follow_whole(value)
            return _module_name(value)
        labels = self._follow_code(value) if is_users_code(value) else None
        described = self.walker.contents(value) or self._instance(value)
        if labels is not None and isinstance(value, FunctionType):
            # Which of several variables of one name it reads.
            described.append([label for label in labels if "#" in label])
        elif beside := objects.beside_the_items(value):
            described.append(self.walker.of(beside))
        return described

    def _cannot_see(self, what: str = "{}") -> None:
        self.walker.unseen.append(what.format(self.walker.part))

    # The variables that code reads.

    def _follow_code(self, owner: Any) -> list[str]:
        code, globals_ = code_and_globals(owner)
        variables, names = [*variables_of(owner), *imports_of(owner)], bytecode.names(code)
        if names & _LOOK_UPS:
            self._name_scopes.append(globals_)
        if names & _IMPORTS:
            self._name_scopes.append(None)
        if names & (_LOOK_UPS | _IMPORTS):
            self._cannot_see("what {} looks up by name")
            variables += [found for text in bytecode.texts(code) for found in self.named_by(text)]
        if any(map(_READERS.fullmatch, names)):
            self._cannot_see("the files that {} reads")
        if names & {"environ", "getenv"}:
            self._cannot_see("the environment variables that {} reads")
        return [self._follow_variable(variable) for variable in variables]

    def _follow_whole(self, module: ModuleType) -> None:
        if module.__name__ == "__main__":  # That would be the whole notebook.
            self._name_scopes.append(vars(module))
            self._cannot_see("what {} looks up by name")
        elif is_users(module):
            for name in sorted(members_of(module)):
                self._follow_variable(member_of(module, name))

    def _follow_variable(self, variable: Variable) -> str:
        """Gives the variable's label, which has a number if its name is taken."""
        name, value, attribute = variable.name, variable.value, variable.use.attribute
        if isinstance(value, ModuleType) and variable.use.is_load:
            if module := variable.module_handed_on:
                self.walker.of(module)
            self.variables[f"`{name}`"] = hash_of(*_module_name(value))
            return name
        scopes = self._scopes.setdefault(name, [])
        if variable.scope not in scopes:
            scopes.append(variable.scope)
        position = scopes.index(variable.scope)
        number = f" #{position + 1}" if position else ""
        label = f"`{name}`{number}"
        if variable.is_changed:
            self.changed.add(label)
        if not variable.use.is_load:
            self.assigned.add(label)
        if variable.only_writes:
            return label
        self._add(label, value, value)
        if attribute and objects.counts_by_itself(value, attribute):
            with suppress(Exception):  # Such as `earlier_scan.best_params`.
                if not callable(taken := getattr(value, attribute)):
                    self._add(f"`{name}.{attribute}`{number}", taken, value)
        return label

    def _add(self, label: str, value: Any, owner: Any) -> None:
        if label in self.owners:
            return
        self.owners[label] = owner
        self.variables[label] = self._of_variable(label, value)
        if isinstance(value, type | FunctionType) and is_users(value):
            self.definitions[value.__name__] = value

    def _of_variable(self, label: str, value: Any) -> str:
        """Settings count one by one, because the trials may set one and the user another."""
        items = objects.settings_in(value)
        if items is None or len(items) > _MOST_SETTINGS:
            return self.walker.of_part(label, value)
        original = {}
        for key, item in items.items():
            name, digest = f"{label}[{key!r}]", self.walker.of_part(label, item)
            self.items[name] = value, digest
            if (digest := before_trials(name, value, digest)) != ABSENT:
                original[key] = digest
        if type(value) is dict:
            return self.walker.of(original)
        kind = (value.__name__, value.__bases__) if isinstance(value, type) else type(value)
        return hash_of(self.walker.of_part(label, kind), original)

    # Objects.

    def _instance(self, value: Any) -> Description:
        if isinstance(value, FunctionType) and not hasattr(value, "__wrapped__"):
            # Each of Keras's applications has a `preprocess_input` of its own.
            application = str(value.__module__).partition(".applications.")[2]
            given = objects.given_to_factory(value)
            return [library_name(value), application, self.walker.of(given)]
        try:
            return self._library_kind(value) or self._object(value)
        except Exception:  # Arbitrary objects: a property of theirs may raise anything.
            self._cannot_see()
            return ["object", self.walker.of(type(value))]

    def _library_kind(self, value: Any) -> Description | None:
        walker = self.walker
        if isinstance(value, type):
            return [library_name(value)]
        if type(value).__name__ in _KNOWN_BY_REPR:
            return [repr(value)]
        if is_keras(value, "layers.Layer"):
            return self._layer(value)
        if self._is_in_layer and is_keras(value, "Variable"):
            return ["weight", tuple(value.shape)]
        if is_keras(value, "KerasTensor"):
            self._cannot_see("the layers that lead to {}")
        if is_tf_dataset(value):
            pipeline = datasets.Pipeline(value)
            if pipeline.reads_files:
                self._cannot_see("the files that {} reads")
            return ["dataset", walker.of(pipeline.description)]
        if self._opens_grain and grain_steps.is_step(value):
            if grain_steps.reads_files(value):
                self._cannot_see("the files that {} reads")
            return ["grain", walker.of(type(value)), walker.of(grain_steps.arguments(value))]
        if objects.is_on_disk(value) and (rows := datasets.sample_of(value)):
            self._cannot_see("most rows of the file that {} reads")
            sample = [walker.array(np.asarray(value[row : row + 1])) for row in rows]
            return ["sample", value.shape, sample]
        is_array = hasattr(value, "__array__") and not is_users(type(value))
        is_code = hasattr(value, "__wrapped__") or is_routine(value)
        is_sparse = hasattr(value, "tocoo")
        return from_outside(walker, value) if is_array or is_code or is_sparse else None

    def _layer(self, layer: Any) -> Description:
        if not self._is_in_layer or is_keras(layer, "Model"):
            self.learners.append((self.walker.part, layer))
        structure, is_seen = layers.structure_of(layer)
        if not is_seen:
            self._cannot_see("the wiring of {}")
        return ["layer", self.walker.of(type(layer)), self._without_weights(structure)]

    def _object(self, value: Any) -> Description:
        attributes = objects.made_from(value)
        if hasattr(value, "get_params"):
            self.learners.append((self.walker.part, value))
        if not has_users_state(value):
            if isinstance(value, Mapping) and value is not os.environ:
                # One at a time, because a file of arrays reads each when it is asked for.
                attributes = {key: digest_of_data(value[key]) for key in value}
            elif not hasattr(value, "get_params") and not objects.is_transparent(value):
                self._cannot_see()
        length = datasets.length_of(value)
        digest = self._without_weights if is_keras(value, "metrics.Metric") else self.walker.of
        return ["object", self.walker.of(type(value)), digest(attributes), length]

    @property
    def _is_in_layer(self) -> bool:
        return self._parts_in_layers[-1:] == [self.walker.part]

    def _without_weights(self, attributes: dict[str, Any]) -> str:
        """The digest of a layer's or a metric's attributes, with only the shapes of its weights."""
        self._parts_in_layers.append(self.walker.part)
        try:
            return self.walker.of(attributes)
        finally:
            self._parts_in_layers.pop()


def _module_name(module: ModuleType) -> Description:
    """Without the inner packages, which libraries rearrange."""
    names = module.__name__.split(".")
    return ["module", names[0], names[-1]]
