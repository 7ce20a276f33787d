"""Parameter values as strict JSON and back. Reading imports nothing that a file names.

None, booleans, finite numbers, text and lists are themselves. Any other value is an object
with one key, which gives its kind: `{"tuple": [64, 32]}`.
"""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tpu_magic.storage.naming import label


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
