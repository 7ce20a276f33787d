"""The digests that a run is known by. They see more than the keys of `fingerprint` do."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.scanning.identity import bytecode, datasets, layers, objects, provenance
from tpu_magic.scanning.identity.fingerprint import DEEPEST, Fingerprints, hash_of
from tpu_magic.scanning.identity.provenance import PLAIN, is_users
from tpu_magic.scanning.identity.uses import Use
from tpu_magic.scanning.identity.variables import (
    Variable,
    code_and_globals,
    enclosed_by,
    imports_of,
    member_of,
    users_module,
    variables_of,
)
from tpu_magic.upstream.tf_data_steps import generator_in

_LOOK_UPS = {"globals", "eval", "exec", "run_line_magic", "run_cell_magic", "__main__", "modules"}
_IMPORTS = {"import_module", "__import__", "modules"}
_READERS = re.compile(
    r"read_(csv|parquet|json|excel|pickle|feather|hdf|text|bytes|file)|load(txt|_model|_weights|_img)?"
    r"|genfromtxt|imread|.*_from_directory"
)
_KNOWN_BY_REPR = ("DType", "TensorShape", "TensorSpec")
# Packages whose objects hold nothing that a score depends on.
_HARMLESS = (
    *("logging", "threading", "_thread", "_abc", "typing", "types", "dataclasses", "contextvars"),
    *("_contextvars", "tqdm", "matplotlib", "ipykernel", "ipywidgets", "IPython", "tpu_magic"),
)


class RunFingerprints(Fingerprints):
    """Digests values, and notes what it met on the way under the name of the part that held it."""

    def __init__(self) -> None:
        super().__init__()
        self.owners: dict[str, Any] = {}  # The object behind each of `variables`.
        self.changed: set[str] = set()  # Variables that the code assigns or writes into.
        self.assigned: set[str] = set()
        self.learners: list[tuple[str, Any]] = []  # Keras layers and fitted estimators.
        self.unseen: list[str] = []  # In words for the user.
        self.beyond_keys: list[str] = []  # Parts in which `Fingerprints` would miss an edit.
        self._name_scopes: list[dict[str, Any] | None] = []  # None stands for the user's modules.
        self._scopes: dict[str, list[int]] = {}
        self._part = ""
        self._in_layer = False

    def of_part(self, name: str, value: Any) -> str:
        with self._within(name):
            return self.of(value)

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
        if isinstance(value, ModuleType):
            self._follow_whole(value)
            return _module_name(value)
        if isinstance(value, pd.DataFrame | pd.Series) and not _has_plain_index(value):
            return [*super()._describe(value), self.of(value.index)]
        if isinstance(value, FunctionType) and is_users(value):
            # Which of several variables of one name it reads.
            numbered = [label for label in self._follow_code(value) if "#" in label]
            return [*super()._describe(value), numbered]
        return super()._describe(value)

    def _instance(self, value: Any) -> list[Any]:
        if isinstance(value, FunctionType) and not hasattr(value, "__wrapped__"):
            # Each of Keras's applications has a `preprocess_input` of its own.
            application = str(value.__module__).partition(".applications.")[2]
            return [provenance.library_name(value), application, self.of(_given_to_factory(value))]
        try:
            return self._library_kind(value) or self._object(value)
        except Exception:  # Arbitrary objects: a property of theirs may raise anything.
            self.unseen.append(self._part)
            return ["object", self.of(type(value))]

    def _library_kind(self, value: Any) -> list[Any] | None:
        if isinstance(value, type):
            return super()._instance(value)
        if type(value).__name__ in _KNOWN_BY_REPR:
            return [repr(value)]
        if objects.is_keras(value, "layers.Layer"):
            return self._layer(value)
        if self._in_layer and objects.is_keras(value, "Variable"):
            return ["weight", tuple(value.shape)]
        if is_tf_dataset(value):
            self.beyond_keys.append(self._part)
            pipeline = datasets.Pipeline(value)
            if pipeline.reads_files:
                self.unseen.append(f"the files that {self._part} reads")
            return ["dataset", self.of(pipeline.description)]
        if provenance.is_on_disk(value) and (rows := datasets.sample_of(value)):
            self.unseen.append(f"most rows of the file that {self._part} reads")
            sample = [self._array(np.asarray(value[row : row + 1])) for row in rows]
            return ["sample", value.shape, sample]
        is_array = hasattr(value, "__array__") and not is_users(type(value))
        is_code = hasattr(value, "__wrapped__") or provenance.is_routine(value)
        return super()._instance(value) if is_array or is_code or hasattr(value, "tocoo") else None

    def _layer(self, layer: Any) -> list[Any]:
        self.beyond_keys.append(self._part)
        if not self._in_layer or objects.is_keras(layer, "Model"):
            self.learners.append((self._part, layer))
        structure, is_seen = layers.structure_of(layer)
        if not is_seen:
            self.unseen.append(f"the wiring of {self._part}")
        was_in_layer, self._in_layer = self._in_layer, True
        try:
            return ["layer", self.of(type(layer)), self.of(structure)]
        finally:
            self._in_layer = was_in_layer

    def _object(self, value: Any) -> list[Any]:
        kind = type(value)
        attributes = objects.made_from(value)
        if provenance.has_users_state(value):
            if not attributes.keys() <= provenance.attributes_that_matter(value).keys():
                self.beyond_keys.append(self._part)
        elif isinstance(value, Mapping) and value is not os.environ:
            # One at a time, because a file of arrays reads each when it is asked for.
            attributes = {key: Fingerprints().of(value[key]) for key in value}
            self.beyond_keys.append(self._part)
        elif not hasattr(value, "get_params") and not _is_transparent(value):
            self.unseen.append(self._part)
        if hasattr(value, "get_params"):
            self.learners.append((self._part, value))
        is_dataset = objects.is_keras(value, "utils.PyDataset") or hasattr(value, "batch_sampler")
        length = None
        with suppress(TypeError, NotImplementedError):  # It is endless.
            length = len(value) if is_dataset else None
        was_in_layer = self._in_layer
        self._in_layer |= objects.is_keras(value, "metrics.Metric")
        try:
            return ["object", self.of(kind), self.of(attributes), length]
        finally:
            self._in_layer = was_in_layer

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
        is_own_attribute = isinstance(value, FunctionType) and attribute in vars(value)
        if attribute and (is_own_attribute or not callable(value)):
            with suppress(Exception):  # Such as `earlier_scan.best_params`.
                if not callable(taken := getattr(value, attribute)):
                    self._add(f"`{name}.{attribute}`{number}", taken, value)
        return label

    def _add(self, label: str, value: Any, owner: Any) -> None:
        if label in self.owners:
            return
        self.owners[label] = owner
        self.variables[label] = self.of_part(label, value)
        if isinstance(value, type | FunctionType) and is_users(value):
            self.definitions[value.__name__] = value

    @contextmanager
    def _within(self, part: str) -> Iterator[None]:
        outer = self._part, self._in_layer
        self._part, self._in_layer = part, False
        try:
            yield
        finally:
            self._part, self._in_layer = outer


def _module_name(module: ModuleType) -> list[str]:
    """Without the inner packages, which libraries rearrange."""
    names = module.__name__.split(".")
    return ["module", names[0], names[-1]]


def _has_plain_index(table: pd.DataFrame | pd.Series) -> bool:
    return table.index.equals(pd.RangeIndex(len(table)))


def _is_transparent(value: Any) -> bool:
    """Whether a library's object holds nothing that matters, beyond its arguments."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in _HARMLESS or hasattr(kind, "__get__") or kind is object:
        return True
    is_output = hasattr(value, "writable") and (value.closed or value.writable())
    return (
        is_output or hasattr(value, "get_config") or objects.is_keras(value, "callbacks.Callback")
    )


def _given_to_factory(function: FunctionType) -> dict[str, Any]:
    """What a library's inner function was made with, such as the size that it gives to images."""
    given = {}
    for name, value in enclosed_by(function).items():
        value = generator_in(value) or value
        is_plain = isinstance(value, (*PLAIN, tuple, FunctionType)) or hasattr(value, "__array__")
        if is_plain or callable(value) or provenance.has_users_state(value):
            given[name] = value
    return given
