"""The distinct values of each parameter, each with a label that no other value of it has."""

import itertools
from typing import Any, NamedTuple

from tpu_magic.explorer.labels import as_number, is_quantity, label, plain
from tpu_magic.explorer.python_text import source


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
