"""Users' values and our measurements as short readable text, and as Python to paste in a cell."""

import itertools
import json
import math
import numbers
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from enum import Enum
from functools import partial, reduce
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tpu_magic.common.interval import Interval
from tpu_magic.storage.values import StandIn
from tpu_magic.storage.values import label as describe_object

FEWEST_DIGITS = 4
_FLOAT32_DIGITS, _FLOAT64_DIGITS = 7, 13  # Further digits of a mean are only rounding.
_SAMPLES = 64
_LARGEST_LISTED = 1000


def plain(value: Any) -> Any:
    """A NumPy scalar or array as Python's own type; anything else, or a large array, as it is."""
    if type(value).__module__ != "numpy" or not hasattr(value, "tolist"):
        return value
    # Exactly as a run stores it: float32(0.1) is not 0.1, and a copy of it must find its trials.
    return value if value.size > _LARGEST_LISTED else value.tolist()


def as_number(value: Any) -> float:
    """A metric as a float. What is not one number, such as a score for each class, is NaN."""
    if isinstance(value, str) or getattr(value, "ndim", 0) > 0:
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def is_quantity(value: Any) -> bool:
    """Whether a parameter's value has a place on a number line."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and math.isfinite(as_number(value))


def label(value: Any, digits: int = 6) -> str:
    """A parameter's value as people say it: `relu`, `0.001`, `None`, `Adam`, `[64, 32]`."""
    value = plain(value)
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(label, value))
        comma = "," if len(value) == 1 else ""
        return f"[{items}]" if isinstance(value, list) else f"({items}{comma})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{label(key)}: {label(item)}" for key, item in value.items()) + "}"
    return describe_object(value)


def digits_of_metric(
    values: Sequence[Any], parts: Sequence[Any], rivals: Iterable[Sequence[Any]]
) -> int:
    """Enough that no group of `rivals` or crowd of `values` reads as one, and only 1 reads as 1.

    `parts` are the scores that the values are means of. Keras's own are float32.
    """
    exact = [part for part in finite_values(parts) if abs(part) < 1e38]
    is_float32 = np.array(exact, "float32").tolist() == exact
    rising = finite_values(values)
    sample = rising[:: 1 + len(rising) // _SAMPLES]
    # Among many values, some two are always close. So it takes three to make a crowd.
    crowds = zip(sample, sample[2:], strict=False)
    nearly_one = [(value, 1.0) for value in rising if value < 1][-3:]
    most = _FLOAT32_DIGITS if is_float32 else _FLOAT64_DIGITS
    return digits_to_tell_apart(*crowds, *nearly_one, *rivals, most=most)


def digits_to_tell_apart(*groups: Iterable[Any], most: int = _FLOAT32_DIGITS) -> int:
    """The fewest significant digits at which the different scores of a group read differently."""
    pairs = [pair for each in groups for pair in itertools.combinations(finite_values(each), 2)]
    # Means of the same numbers in another order differ, but only by rounding.
    apart = [pair for pair in pairs if not math.isclose(*pair, rel_tol=5 / 10**most)]
    for digits in range(FEWEST_DIGITS, most):
        if all(f"{low:.{digits}g}" != f"{high:.{digits}g}" for low, high in apart):
            return digits
    return most


def finite_values(values: Iterable[Any]) -> list[float]:
    """The distinct ones, rising."""
    return sorted(set(filter(math.isfinite, map(as_number, values))))


def score_text(value: Any, digits: int) -> str:
    number = as_number(value)
    if math.isnan(number):
        return "NaN"
    return f"{number:.{digits if abs(number) < 1e3 else max(digits, 6)}g}"


def span_text(seconds: float) -> str:
    """A length of time: `0.25 s`, `12 s`, `3 min 05 s`, `2 h 10 min`."""
    if seconds < 9.95:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def moment_text(moment: datetime) -> str:
    return moment.astimezone().strftime("%H:%M:%S %Z on %Y-%m-%d")


def one_line(text: str, width: int = 400) -> str:
    """Text that can neither break a table's row nor steer a terminal.

    What is too long loses its middle, since long names and paths often differ only at the end.
    """
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"
    return "".join(character if character.isprintable() else " " for character in text)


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
