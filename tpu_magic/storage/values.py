"""Parameter values as strict JSON and back, and as text. Reading imports nothing that a file names.

None, booleans, finite numbers, text and lists are themselves. Any other value is an object
with one key, which gives its kind: `{"tuple": [64, 32]}`.
"""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np

_LONGEST = 1000
_DEEPEST = 6


@dataclass(frozen=True)
class StandIn:
    """Takes the place of a stored value that only the user's own code can make again."""

    label: str

    def __repr__(self) -> str:
        return self.label


def encode(value: Any) -> Any:
    if isinstance(value, Enum):
        return {"name": [type(value).__module__, f"{type(value).__qualname__}.{value.name}"]}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": with_named_floats(value)}
    if isinstance(value, list):
        return [encode(item) for item in value]
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return {kind.__name__: [encode(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= 1000:
        return {"array": [value.dtype.name, encode(value.tolist())]}
    if isinstance(value, np.ufunc) and getattr(np, ufunc := value.__name__, None) is value:
        return {"name": ["numpy", ufunc]}
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if isinstance(module, str) and isinstance(name, str) and not inspect.ismethod(value):
        return {"name": [module, name]}
    return {"object": label(value)}


def decode(stored: Any) -> Any:
    """The value that `encode` was given. Raises ValueError for what `encode` never writes."""
    if isinstance(stored, list):
        return [decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    try:
        ((kind, content),) = stored.items()
        return _DECODERS[kind](content)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{stored!r} is not a stored value") from error


def with_named_floats(value: Any) -> Any:
    """Metrics as strict JSON, which has no NaN or infinity: those become "nan", "inf", "-inf"."""
    if isinstance(value, dict):
        return {key: with_named_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_named_floats(item) for item in value]
    return repr(float(value)) if isinstance(value, float) and not math.isfinite(value) else value


def _look_up(module: str, name: str) -> Any:
    """A class, function or enum member of a module that is imported already, or of Keras."""
    if module.partition(".")[0] == "keras" and "keras" not in sys.modules:
        from tpu_magic.backends import choose_backend

        choose_backend()
        import keras  # noqa: F401

    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # A static look-up, because a module's `__getattr__` may import or run anything.
        found = inspect.getattr_static(found, part, None)
    if isinstance(found, staticmethod):
        found = found.__func__
    if callable(found) or isinstance(found, Enum):
        return found
    return StandIn(name.rpartition("<locals>.")[2])


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "path": Path,
    "object": StandIn,
    "tuple": lambda items: tuple(decode(items)),
    "set": lambda items: set(decode(items)),
    "frozenset": lambda items: frozenset(decode(items)),
    "dict": lambda pairs: dict(decode(pairs)),
    "range": lambda bounds: range(*bounds),
    "array": lambda content: np.array(decode(content[1]), dtype=content[0]),
    "name": lambda content: _look_up(*content),
}


def label(value: Any) -> str:
    """An object reads as a call of its class, without the settings that it would have anyway."""
    try:
        return _text(value, _DEEPEST)[:_LONGEST]
    except Exception:  # It runs the user's own code, and no result depends on a label.
        return f"{type(value).__name__}(...)"


def _text(value: Any, depth: int) -> str:
    if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
        return str(value.__name__)
    if depth < 0:
        return "..."
    kind, inner = type(value), partial(_text, depth=depth - 1)
    if isinstance(value, partial):
        named = (f"{name}={inner(item)}" for name, item in value.keywords.items())
        return f"partial({_joined(chain(map(inner, (value.func, *value.args)), named))})"
    if kind in (list, tuple):
        items = _joined(map(inner, value))
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if kind is dict:
        return "{" + _joined(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
    if hasattr(kind, "layers") and hasattr(kind, "fit"):  # A model's settings fill pages.
        return f"{kind.__name__}(name={value.name!r})"
    settings = _config_of(value)
    if settings is None and kind.__repr__ is not object.__repr__:
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    settings = _attributes_of(value) if settings is None else settings
    return f"{kind.__name__}({_joined(_arguments(kind, settings, depth))})"


def _joined(texts: Iterable[str]) -> str:
    """The texts with commas. No more of a large object is read than a label has room for."""
    joined = ""
    for text in texts:
        joined += f", {text}" if joined else text
        if len(joined) > _LONGEST:
            break
    return joined


def _config_of(value: Any) -> Mapping[Any, Any] | None:
    """Keras's `repr`s give the base class, or a name with a counter, and not the settings."""
    try:
        config = type(value).get_config(value)
    except (AttributeError, NotImplementedError, TypeError):
        return None
    return _chosen(config, type(value).__name__)


def _attributes_of(value: Any) -> Mapping[Any, Any]:
    """Where it keeps each argument under its own name, the others are only its working state."""
    attributes, arguments = getattr(value, "__dict__", {}), _defaults_of(type(value))
    if arguments and arguments.keys() <= attributes.keys():
        return {name: attributes[name] for name in arguments}
    return attributes


def _chosen(config: Mapping[Any, Any], class_name: str) -> Mapping[Any, Any]:
    """Without what Keras fills in by itself: float32, and a name such as `dense_3`."""
    chosen = dict(config)
    if isinstance(policy := chosen.get("dtype"), dict):
        chosen["dtype"] = policy.get("config", {}).get("name")
    if chosen.get("dtype") == "float32":
        del chosen["dtype"]
    if re.sub(r"_\d+$|_", "", str(chosen.get("name"))).lower() == class_name.lower():
        chosen.pop("name", None)
    return chosen


def _arguments(kind: Any, settings: Mapping[Any, Any], depth: int) -> Iterator[str]:
    defaults = _defaults_of(kind)
    for name, item in settings.items():
        if not str(name).startswith("_"):
            text = _setting(item, depth - 1)
            # People give the first number by position, and look for it: the rate, the penalty.
            is_main = type(item) in (int, float) and name == next(iter(defaults), None)
            if is_main or not _is_default(text, defaults.get(name)):
                yield f"{name}={text}"


def _setting(item: Any, depth: int) -> str:
    if isinstance(item, float) and abs(item) < 1e38 and float(np.float32(item)) == item:
        return repr(float(str(np.float32(item))))  # Keras gives 0.001 back as 0.0010000000475.
    if not (isinstance(item, dict) and {"class_name", "config"} <= item.keys()):
        return _text(item, depth)
    name, config = item["class_name"], item["config"]  # As Keras nests one object in another.
    if not isinstance(config, dict):
        return str(config)  # A function's name.
    kind = getattr(sys.modules.get(item.get("module", "")), name, None)
    return f"{name}({_joined(_arguments(kind, _chosen(config, name), depth))})"


def _is_default(text: str, default: Any) -> bool:
    if isinstance(default, str) and text.lower() == f"{default.replace('_', '')}()":
        return True  # "glorot_uniform" comes back as `GlorotUniform()`.
    return default is not inspect.Parameter.empty and text == _setting(default, 1)


def _defaults_of(kind: Any) -> dict[str, Any]:
    """The defaults of the constructor's arguments in their order, with those of its bases."""
    defaults: dict[str, Any] = {}
    for base in getattr(kind, "__mro__", ()):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            for argument in list(inspect.signature(constructor).parameters.values())[1:]:
                defaults.setdefault(argument.name, argument.default)
    return defaults
