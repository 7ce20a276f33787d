"""The distinct values of each parameter, each with a label that no other value of it has."""

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tpu_magic.common.interval import Interval
from tpu_magic.explorer.labels import as_number, is_quantity, label, plain
from tpu_magic.explorer.python_text import source


class Level(NamedTuple):
    label: str
    source: str
    number: float | None
    exact: str | None = None
    """For a CSV file, where the label has fewer digits or quotes than the value."""
    runs: bool = True
    """Whether `source` makes the value again, and does not only describe it."""
    whole: str | None = None
    """Where the label leaves out the settings that the parameter's other objects have too."""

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

    def __init__(self, listed: Iterable[Any] = ()) -> None:
        """`listed` are the values of the search space, so that no label depends on the draw."""
        self._listed = listed
        self._by_identity: dict[str, Level] = {}
        self.labels: set[str] = set()

    def level_of(self, value: Any, key: str | None) -> Level:
        """For a finished trial's value."""
        value = plain(value)
        identity = repr(value) if _is_simple(value) else key or source(value)
        if identity not in self._by_identity:
            self._by_identity[identity] = self._told_apart(self.described(value))
        return self._by_identity[identity]

    def described(self, value: Any) -> Level:
        """An object has only what differs from others of its class: `Adam(..., amsgrad=True)`."""
        level = Level.of(value)
        if (call := _call_of(value)) is None:
            return level
        head, settings = call
        shared = self._shared.get(head)
        if not shared or not shared <= set(settings):
            return level
        own = ", ".join(["...", *(setting for setting in settings if setting not in shared)])
        return level._replace(label=f"{head}{own})", exact=level.label, whole=level.label)

    @cached_property
    def _shared(self) -> dict[str, set[str]]:
        alike: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        for head, settings in filter(None, map(_call_of, self._listed)):
            alike[head].add(settings)
        return {
            head: set.intersection(*map(set, forms))
            for head, forms in alike.items()
            if len(forms) > 1
        }

    def _told_apart(self, level: Level) -> Level:
        exact = [level.source] if level.source.startswith(("'", '"')) or level.number else []
        numbered = (f"{level.label} #{count}" for count in itertools.count(2))
        candidates = itertools.chain([level.label], exact, numbered)
        free = next(candidate for candidate in candidates if candidate not in self.labels)
        self.labels.add(free)
        return level._replace(label=free)


def levels_by_name(
    space: Iterable[Mapping[str, Sequence[Any] | Interval]],
) -> defaultdict[str, Levels]:
    listed = defaultdict[str, list[Any]](list)
    for branch in space:
        for name, values in branch.items():
            listed[name] += [] if isinstance(values, Interval) else values
    return defaultdict(Levels, {name: Levels(values) for name, values in listed.items()})


def _is_simple(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def _call_of(value: Any) -> tuple[str, tuple[str, ...]] | None:
    """A label's start and its named settings. From the text, which is all that a run stores."""
    if _is_simple(plain(value)):
        return None
    text = label(value)
    try:
        call = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(call, ast.Call):
        return None
    name, *given = (ast.get_source_segment(text, part) for part in (call.func, *call.args))
    settings = (str(ast.get_source_segment(text, word)) for word in call.keywords)
    return f"{name}({''.join(f'{item}, ' for item in given)}", tuple(settings)
