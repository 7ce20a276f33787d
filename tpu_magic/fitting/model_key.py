"""A key for everything that tracing a model could read, where that can be known without tracing.

Tracing is most of a small trial. A model made only of the classes and functions of Keras and
KerasHub traces to the same computation whenever all of its objects hold the same values, so those
values can stand in for the trace. Unlike `get_config()`, the walk below reads every attribute, and
it gives up at the first thing that it cannot see into: a subclass, a closure, a patched method.
"""

import enum
import os
import re
import sys
import types
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np

from tpu_magic.common.notices import inform, notify_once_per_process
from tpu_magic.upstream.keras_variables import serial_name, values_of
from tpu_magic.upstream.names import installed, is_tested, tested

# Keras's classes also get methods from its dependencies, from Python and from us.
_LIBRARY_CODE = (
    os.path.dirname(os.path.dirname(keras.__file__)) + os.sep,
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)
_PLAIN = frozenset({type(None), type(...), bool, int, str, bytes})
# Where the base classes of Keras's objects and containers come from.
_BASES = frozenset({"builtins", "collections", "abc", "typing", "tensorflow", "wrapt", "_wrappers"})
_MAX_CONSTANT_SIZE = 1 << 16
_NUMBERED = re.compile(r"(.+?)(?:_(\d+))?")

# Attributes that no step reads, and that would differ between equal models.
_UNREAD = frozenset(
    {
        *("_value", "_initializer"),  # A variable's value is an input of the program.
        *("history", "_compile_config", "_auto_config", "_call_signature"),
        *("train_function", "test_function", "predict_function"),
        *("stop_training", "stop_evaluating", "stop_predicting"),
        *("_tracker", "_nodes", "_operation_keys"),  # Ids inside text.
        # A layer's calls in any model. The model's own list of nodes has its wiring.
        *("_inbound_nodes", "_outbound_nodes", "_keras_history"),
        *("_distribute_strategy", "_distribution_strategy", "_layout"),  # The caller keys on them.
        *("_path", "_parent_path"),  # They repeat the names of layers.
        *("build", "quantize"),  # Keras wraps these methods for each instance. They only build.
    }
)
# Only these few classes of Keras's read paths, or the names that Keras has made up.
_GO_BY_PATHS = frozenset({"Muon", "MultiOptimizer", "OptimizerMap", "DTypePolicyMap"})

# Copies of Keras's modules as they were when last checked. Comparing is far quicker than checking.
_checked_modules: list[dict[str, Any]] = []


class _Opaque(Exception):
    """The walk met something whose behaviour it cannot know."""


def model_key(model: keras.Model, variables: Sequence[Any]) -> Hashable | None:
    """Equal for models that trace alike; None if only a trace can tell.

    `variables` are all of those that the step takes as inputs, in the step's order.
    """
    if not is_tested("keras"):  # Its steps may read what the walk leaves out.
        notify_once_per_process(
            f"tpu_magic is tested with {tested('keras')}. With {installed('keras')} it traces "
            "each model anew, so small trials take longer.",
            inform,
        )
        return None
    walk = _Walk(variables)
    try:
        _check_modules()
        walk.visit(model)
    except Exception:  # Mostly `_Opaque`. Whatever else stops the walk, a trace can tell.
        return None
    settings = (
        keras.config.floatx(),
        keras.config.epsilon(),
        keras.config.image_data_format(),
        keras.config.is_flash_attention_enabled(),
        keras.config.dtype_policy().name,
    )
    return walk.finished(), settings


class _Walk:
    def __init__(self, variables: Sequence[Any]) -> None:
        self._places = {id(variable): place for place, variable in enumerate(variables)}
        self._serial_names: dict[Any, int] = {}
        if keras.config.backend() == "tensorflow":
            names = map(serial_name, values_of(variables))
            self._serial_names = {name: place for place, name in enumerate(names) if name}
        hub = sys.modules.get("keras_hub")
        libraries = [keras, hub] if hub and is_tested("keras_hub") else [keras]
        self._modules = tuple(f"{library.__name__}." for library in libraries)
        # Code is known by its file, because functools.wraps copies a function's module.
        self._files = tuple(library.__path__[0] + os.sep for library in libraries)
        self._tokenizer = hub.tokenizers.Tokenizer if hub and hub in libraries else ()
        self._seen: dict[int, int] = {}
        self._classes: set[type] = set()
        self._tokens: list[Any] = []
        self._keys: set[Any] = set()  # Of dicts.
        self._numbered: dict[str, tuple[str, int]] = {}  # Such as "dense_7": ("dense", 7).

    def finished(self) -> tuple[Any, ...]:
        # Keras refers to tensors and variables by id, or on TensorFlow by a name with a serial
        # number. Between models, only their places can be compared.
        places: dict[Any, Any] = {**self._seen, **self._serial_names}
        # Of the names that Keras has made up, only the order can matter. But the keys of a dict,
        # such as a model's outputs, become part of the program.
        in_order = sorted(self._numbered.keys() - self._keys, key=self._numbered.__getitem__)
        places |= {name: ("name", place) for place, name in enumerate(in_order)}

        def placed(token: Any) -> Any:
            if type(token) is frozenset:  # Such as the variables without weight decay.
                return frozenset(map(placed, token))
            is_known = type(token) in (int, str) and token in places
            return ("place", places[token]) if is_known else token

        return tuple(map(placed, self._tokens))

    def visit(self, value: Any) -> None:
        kind, emit = type(value), self._tokens.append
        emit(kind)
        if kind in _PLAIN:
            emit(value)
            if kind is str and value.startswith("keras_tensor"):
                self._note_name(value, keras.KerasTensor)
        elif kind is float:
            emit(value.hex())
        elif isinstance(value, list | tuple):
            self._check_class(kind)
            emit(len(value))
            for item in value:
                self.visit(item)
        elif isinstance(value, dict):
            self._check_class(kind)
            emit(len(value))
            self._keys.update(value)
            for key, item in value.items():
                self.visit(key)
                self.visit(item)
        elif isinstance(value, set | frozenset):
            if not all(type(item) in _PLAIN for item in value):
                raise _Opaque
            emit(frozenset(value))
        elif kind is types.FunctionType:
            if not value.__code__.co_filename.startswith(self._files):
                raise _Opaque
            emit(value.__code__)
            self.visit([cell.cell_contents for cell in value.__closure__ or ()])
        elif kind is slice:
            self.visit((value.start, value.stop, value.step))
        elif kind is types.MethodType:
            self.visit((value.__func__, value.__self__))
        elif isinstance(value, type):
            self._check_class(value)
            emit(value)
        elif isinstance(value, enum.Enum) or _is_keras_module(value):
            emit(value)
        elif kind.__module__.startswith(self._modules):
            self._visit_object(value)
        else:
            emit(_constant(value))

    def _visit_object(self, value: Any) -> None:
        emit = self._tokens.append
        if id(value) in self._seen:
            emit(("seen", self._seen[id(value)]))
            return
        self._seen[id(value)] = len(self._seen)
        self._check_class(type(value))
        if isinstance(value, keras.Initializer):
            return  # The weights exist already, and each initialiser has a seed of its own.
        is_variable = isinstance(value, keras.Variable)
        if is_variable:
            if id(value) not in self._places:
                raise _Opaque
            emit(("input", self._places[id(value)]))
        elif not isinstance(value, keras.Metric):  # A metric's name is a key of the logs.
            self._note_name(vars(value).get("name"), type(value))
        if isinstance(value, self._tokenizer):
            emit(_settings_of(value))
            return
        for name, attribute in vars(value).items():
            # An optimizer names its variables after the paths of the model's.
            is_unread = name in _UNREAD or (is_variable and name == "_name")
            if not (is_unread or name.startswith("_self_")):
                emit((name,))  # Not to be taken for the name of a layer.
                self.visit(attribute)
        emit(("end",))

    def _note_name(self, name: Any, kind: type) -> None:
        if type(name) is str and (parts := _NUMBERED.fullmatch(name)):
            base, number = parts.groups("0")
            if base.replace("_", "") == kind.__name__.lower():
                self._numbered[name] = base, int(number)

    def _check_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base in self._classes:
                continue
            self._classes.add(base)
            if base.__module__.startswith(self._modules):
                patches = (_is_patch(*member, self._files) for member in vars(base).items())
                if base.__name__ in _GO_BY_PATHS or any(patches):
                    raise _Opaque
            elif base.__module__.partition(".")[0] not in _BASES:
                raise _Opaque


def _settings_of(tokenizer: Any) -> Hashable:
    """What a step on JAX could read, such as the padding token: it cannot call a tokenizer."""
    if keras.config.backend() != "jax":
        raise _Opaque
    plain = {name: v for name, v in vars(tokenizer).items() if type(v) in _PLAIN}
    return tuple(item for item in plain.items() if item[0] != "name" and item[0] not in _UNREAD)


def _is_keras_module(value: Any) -> bool:
    return type(value) is types.ModuleType and value.__name__.startswith("keras.")


def _check_modules() -> None:
    """Give up if a function in one of Keras's modules has been replaced with the user's own."""
    modules = [vars(each) for name, each in sys.modules.copy().items() if name.startswith("keras.")]
    if modules == _checked_modules:
        return
    members = (member for module in modules for member in module.values())
    files = {m.__code__.co_filename for m in members if type(m) is types.FunctionType}
    if not all(file.startswith(_LIBRARY_CODE) or "-packages" in file for file in files):
        raise _Opaque
    _checked_modules[:] = map(dict, modules)


def _is_patch(name: str, member: Any, files: tuple[str, ...]) -> bool:
    if type(member) is not types.FunctionType:
        return False
    file = member.__code__.co_filename
    generated = file == "<string>" and name in ("__init__", "__eq__", "__repr__")
    return not (generated or file.startswith(_LIBRARY_CODE + files))


def _constant(value: Any) -> Hashable:
    if isinstance(value, np.dtype):
        return value
    if type(value).__name__ == "TensorShape":
        return repr(value)
    is_array = isinstance(value, np.ndarray | np.generic) or keras.ops.is_tensor(value)
    if not is_array or hasattr(value, "assign") or np.prod(value.shape) > _MAX_CONSTANT_SIZE:
        raise _Opaque
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise _Opaque
    return array.dtype, array.shape, array.tobytes()
