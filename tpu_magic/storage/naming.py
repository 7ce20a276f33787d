"""A text for any value, the same in every process: `Adam(learning_rate=0.01, amsgrad=True)`."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

_LONGEST = 1000
_DEEPEST = 6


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
