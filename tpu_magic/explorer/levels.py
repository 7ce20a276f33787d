"""The values of parameters: each with a label of its own, and as Python to paste into a cell."""

import itertools
import json
import math
import sys
from collections.abc import Mapping
from enum import Enum
from functools import partial, reduce
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple

from tpu_magic.common.interval import Interval
from tpu_magic.explorer.labels import as_number, is_quantity, label, plain
from tpu_magic.storage.values import StandIn
from tpu_magic.storage.values import label as describe_object


class Level(NamedTuple):
    label: str
    source: str = ""
    number: float | None = None
    exact: str | None = None
    """For a CSV file, where the label has fewer digits or quotes than the value."""
    runs: bool = True
    """Whether `source` makes the value again, and does not only describe it."""

    @classmethod
    def of(cls, value: Any) -> "Level":
        value = plain(value)
        number = as_number(value) if is_quantity(value) else None
        gaps: list[str] = []
        text = source(value, gaps)
        exact = text if isinstance(value, list | tuple | dict) else None
        if isinstance(value, str):
            exact = value
        return cls(label(value) or '""', text, number, exact, not gaps)


class Levels:
    """One parameter's values. `1` and `"1"` read alike, as do two lambdas, but must not merge."""

    def __init__(self) -> None:
        self._by_identity: dict[str, Level] = {}
        self.labels: set[str] = set()

    def level_of(self, value: Any, key: str | None) -> Level:
        """For a finished trial's value."""
        value = plain(value)
        is_simple = value is None or isinstance(value, str | int | float)
        identity = repr(value) if is_simple else key or source(value)
        if identity not in self._by_identity:
            level = Level.of(value)
            exact = [level.source] if isinstance(value, str) or level.number else []
            numbered = (f"{level.label} #{count}" for count in itertools.count(2))
            candidates = itertools.chain([level.label], exact, numbered)
            free = next(candidate for candidate in candidates if candidate not in self.labels)
            self.labels.add(free)
            self._by_identity[identity] = level._replace(label=free)
        return self._by_identity[identity]


def source(value: Any, gaps: list[str] | None = None) -> str:
    """A part that no text can make again, such as a lambda, is described and added to `gaps`."""
    value = plain(value)
    if isinstance(value, Interval):
        return _distribution(value)
    if isinstance(value, Mapping):
        pairs = (f"{source(key, gaps)}: {source(item, gaps)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple | set | frozenset):
        items = ", ".join(source(item, gaps) for item in value)
        if isinstance(value, tuple):
            return f"({items}{',' * (len(value) == 1)})"
        return f"[{items}]" if isinstance(value, list) else f"{type(value).__name__}([{items}])"
    if text := _literal(value) or _reference(value) or _construction(value):
        return text
    if gaps is not None:
        gaps.append(describe_object(value))
    return describe_object(value)


def params_source(params: Any, gaps: list[str]) -> str:
    """A dict with a line for each parameter, or a list of such dicts."""
    if isinstance(params, Mapping):
        lines = [
            f"{json.dumps(name, ensure_ascii=False)}: {source(values, gaps)},"
            for name, values in params.items()
        ]
        return "\n    ".join(["{", *lines]) + "\n}"
    branches = "\n".join(f"{params_source(branch, gaps)}," for branch in params)
    return "\n    ".join(["[", *branches.split("\n")]) + "\n]"


def distribution_class(bounds: Interval) -> str:
    kind = "Int" if bounds.is_whole else "Float"
    return _spelled("optuna", f"distributions.{kind}Distribution")


def _distribution(bounds: Interval) -> str:
    arguments = [repr(bounds.low), repr(bounds.high)]
    if bounds.log:
        arguments.append("log=True")
    if bounds.step and not (bounds.is_whole and bounds.step == 1):
        arguments.append(f"step={bounds.step!r}")
    return f"{distribution_class(bounds)}({', '.join(arguments)})"


def _literal(value: Any) -> str | None:
    if isinstance(value, Enum):
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    is_literal = value is None or isinstance(value, str | bytes | int | float | complex | range)
    return repr(value) if is_literal else None


def _reference(value: Any) -> str | None:
    """The name of a class, a function, or anything else that a global variable holds."""
    if isinstance(value, StandIn):
        return value.label if value.label in _user_globals() else None
    if isinstance(value, Enum):
        owner = _reference(type(value))
        return owner and f"{owner}.{value.name}"
    if path := _path_in_keras(value):
        return _spelled("keras", path)
    module = getattr(value, "__module__", None) or type(value).__module__
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if module != "__main__" and isinstance(name, str) and _look_up(module, name) is value:
        return name if module == "builtins" else _spelled(module, name)
    return _global_name(value)


def _construction(value: Any) -> str | None:
    if isinstance(value, PurePath):
        return f"{_spelled('pathlib', 'Path')}({str(value)!r})"
    gaps: list[str] = []
    if type(value) is partial:
        given = [source(item, gaps) for item in (value.func, *value.args)]
        given += [f"{name}={source(item, gaps)}" for name, item in value.keywords.items()]
        return None if gaps else f"{_spelled('functools', 'partial')}({', '.join(given)})"
    path = _path_in_keras(type(value))
    # A model's configuration leaves out its weights.
    if not path or not hasattr(value, "from_config") or hasattr(value, "weights"):
        return None
    config = source(value.get_config(), gaps)
    return None if gaps else f"{_spelled('keras', path)}.from_config({config})"


def _path_in_keras(value: Any) -> str | None:
    """Keras defines its classes and functions in other modules than those that users import."""
    name = getattr(value, "__name__", None)
    if not isinstance(name, str) or not str(getattr(value, "__module__", "")).startswith("keras."):
        return None
    members = vars(sys.modules["keras"]).items()
    public = [part for part, member in members if isinstance(member, ModuleType) and part != "src"]
    paths = [f"{part}.{name}" for part in [*sorted(public), "optimizers.schedules"]]
    return next((path for path in paths if _look_up("keras", path) is value), None)


def _spelled(module: str, name: str) -> str:
    """`module.name` by way of what the user has imported, or else with an import of its own."""
    root, *parts = f"{module}.{name}".split(".")
    for depth in range(len(parts) + 1):
        if known := _global_name(_look_up(root, ".".join(parts[:depth]))):
            return ".".join([known, *parts[depth:]])
    return ".".join([f'__import__("{module}")', *parts])


def _look_up(module: str, name: str) -> Any:
    parts = filter(None, name.split("."))
    return reduce(lambda owner, part: getattr(owner, part, None), parts, sys.modules.get(module))


def _global_name(value: Any) -> str | None:
    if value is None:
        return None
    names = [name for name, held in _user_globals().items() if held is value and name[:1] != "_"]
    own = getattr(value, "__name__", None)
    return own if own in names else next(iter(names), None)


def _user_globals() -> dict[str, Any]:
    return dict(vars(sys.modules["__main__"]))
