"""The digests that a run is known by. They see more than the keys of `fingerprint` do."""

import os
from collections import UserDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd

from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.identity import datasets, layers, objects, provenance
from tpu_magic.identity.code_fingerprint import CodeFingerprints
from tpu_magic.identity.fingerprint import Fingerprints
from tpu_magic.identity.provenance import PLAIN, is_users
from tpu_magic.identity.variables import enclosed_by
from tpu_magic.upstream.tf_data_steps import generator_in

_KNOWN_BY_REPR = ("DType", "TensorShape", "TensorSpec", "itemgetter", "attrgetter", "time")
# Packages whose objects hold nothing that a score depends on.
_HARMLESS = (
    *("logging", "threading", "_thread", "_abc", "typing", "types", "dataclasses", "contextvars"),
    *("_contextvars", "tqdm", "matplotlib", "ipykernel", "ipywidgets", "IPython", "tpu_magic"),
)


class RunFingerprints(CodeFingerprints):
    """Looks into Keras's layers, datasets and other objects, and says where it cannot."""

    def __init__(self) -> None:
        super().__init__()
        self.learners: list[tuple[str, Any]] = []  # Keras's layers, and estimators, by part.
        self._owners_of_weights: list[str] = []  # The part of each layer or metric being read.

    @property
    def _in_layer(self) -> bool:
        return self._owners_of_weights[-1:] == [self._part]

    def _inside(self, attributes: dict[str, Any]) -> str:
        """The digest of a layer's or a metric's attributes, without the values of its weights."""
        self._owners_of_weights.append(self._part)
        try:
            return self.of(attributes)
        finally:
            self._owners_of_weights.pop()

    def _describe(self, value: Any) -> list[Any]:
        described = super()._describe(value)
        if beside := _beside_the_items(value):
            self.beyond_keys.append(self._part)
            return [*described, self.of(beside)]
        return described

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
        if objects.is_keras(value, "KerasTensor"):
            self.unseen.append(f"the layers that lead to {self._part}")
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
        return ["layer", self.of(type(layer)), self._inside(structure)]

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
        digest = self._inside if objects.is_keras(value, "metrics.Metric") else self.of
        return ["object", self.of(kind), digest(attributes), length]


def _beside_the_items(value: Any) -> list[Any]:
    """What a table or a container has that its values do not show."""
    found: list[Any] = []
    if isinstance(value, pd.DataFrame | pd.Series):
        if not value.index.equals(pd.RangeIndex(len(value))):
            found.append(value.index)
        if isinstance(value.dtypes, pd.CategoricalDtype):  # Their order gives the codes.
            found.append(value.dtypes.categories)
    elif isinstance(value, np.ma.MaskedArray):
        found.append(np.ma.getmaskarray(value))
    elif isinstance(value, dict | list | tuple | set | UserDict):
        if isinstance(value, defaultdict):
            found.append(value.default_factory)
        if type(value).__module__ != "builtins" and is_users(type(value)):
            found += [type(value), provenance.state_of(value)]
    return found


def _is_transparent(value: Any) -> bool:
    """Whether a library's object holds nothing that matters, beyond its arguments."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in _HARMLESS or hasattr(kind, "__get__") or kind is object:
        return True
    is_output = hasattr(value, "writable") and (value.closed or value.writable())
    is_strategy = hasattr(value, "num_replicas_in_sync")  # The devices are no part of a run.
    state = getattr(value, "__dict__", {})
    has_only_arguments = bool(state) and state.keys() <= objects.defaults_of(kind).keys()
    is_described = hasattr(value, "get_config") or objects.is_keras(value, "callbacks.Callback")
    return is_output or is_strategy or has_only_arguments or is_described


def _given_to_factory(function: FunctionType) -> dict[str, Any]:
    """What a library's inner function was made with, such as the size that it gives to images."""
    given = {}
    for name, value in enclosed_by(function).items():
        value = generator_in(value) or value
        is_plain = isinstance(value, (*PLAIN, tuple)) or hasattr(type(value), "__array__")
        if is_plain or callable(value) or provenance.has_users_state(value):
            given[name] = value
    return given
