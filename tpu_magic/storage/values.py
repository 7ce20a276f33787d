"""Parameter values as strict JSON and back, and as text. Reading imports nothing that a file names.

None, booleans, finite numbers, text and lists are themselves. Any other value is an object
with one key, which gives its kind: `{"tuple": [64, 32]}`.
"""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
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
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return repr(float(str(np.float32(value))))  # Keras gives 0.001 back as 0.0010000000475.
    if isinstance(value, partial):
        named = (f"{name}={inner(item)}" for name, item in value.keywords.items())
        return f"partial({_joined(chain(map(inner, (value.func, *value.args)), named))})"
    if kind in (list, tuple):
        items = _joined(map(inner, value))
        return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
    if kind is dict and {"class_name", "config"} <= value.keys():  # An object, as Keras nests it.
        name, config = value["class_name"], value["config"]
        kind = getattr(sys.modules.get(value.get("module", "")), name, object)
        return _call(name, kind, config, inner) if isinstance(config, dict) else str(config)
    if kind is dict:
        return "{" + _joined(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
    if hasattr(kind, "layers") and hasattr(kind, "fit"):  # A model's settings fill pages.
        return f"{kind.__name__}(name={value.name!r})"
    # Keras's `repr`s give the base class, or a name with a counter, and not the settings.
    with suppress(AttributeError, NotImplementedError, TypeError):
        return _call(kind.__name__, kind, kind.get_config(value), inner)
    if kind.__repr__ is not object.__repr__:
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    # Where it keeps each argument under its own name, the others are only its working state.
    settings, arguments = getattr(value, "__dict__", {}), defaults_of(kind.__mro__)
    if arguments and arguments.keys() <= settings.keys():
        settings = {name: settings[name] for name in arguments}
    return _call(kind.__name__, kind, settings, inner)


def _joined(texts: Iterable[str]) -> str:
    """The texts with commas. No more of a large object is read than a label has room for."""
    joined = ""
    for text in texts:
        joined += f", {text}" if joined else text
        if len(joined) > _LONGEST:
            break
    return joined


def _call(title: str, kind: type, settings: Mapping[str, Any], text_of: Callable[..., str]) -> str:
    """Without defaults, and what Keras fills in: float32, and a name such as `dense_3`."""
    defaults = defaults_of(kind.__mro__)

    def is_chosen(name: str, item: Any) -> bool:
        text, default = text_of(item), defaults.get(name)
        # People give the first number by position, and look for it: the rate, the penalty.
        if type(item) in (int, float) and name == next(iter(defaults), None):
            return True
        if text == _text(default, 1) or (name == "dtype" and "'float32'" in text):
            return False
        # "glorot_uniform" comes back as `GlorotUniform()`.
        filled_in = str(title if name == "name" else default).replace("_", "")
        return re.sub(r"(_\d+)?'|\(\)|_", "", text).lower() != filled_in.lower()

    public = (pair for pair in settings.items() if not pair[0].startswith("_"))
    chosen = (f"{name}={text_of(item)}" for name, item in public if is_chosen(name, item))
    return f"{title}({_joined(chosen)})"


def defaults_of(kinds: Iterable[type]) -> dict[str, Any]:
    """The defaults of their constructors' arguments, in order. An earlier class's come first."""
    defaults: dict[str, Any] = {}
    for kind in kinds:
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            for argument in list(inspect.signature(constructor).parameters.values())[1:]:
                defaults.setdefault(argument.name, argument.default)
    return defaults
