"""What the dotted names of a cell stand for, where that is certain."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

# Without TensorFlow the notebook's import has failed, but `tf` can mean nothing else.
_CONVENTIONS = {"tf": "tensorflow", "os": "os"}


class NameResolver:
    """Resolves names through the cell's imports, then through the notebook's variables."""

    def __init__(self, tree: ast.AST, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._bindings: dict[str, set[str | None]] = defaultdict(set)
        for node in ast.walk(tree):
            for name, origin in _bindings(node):
                self._bindings[name].add(origin)

    def origin(self, node: ast.AST) -> str:
        """Such as "tensorflow.distribute.TPUStrategy". Empty if it is not certain."""
        match node:
            case ast.Attribute(value, attribute):
                owner = self.origin(value)
                return f"{owner}.{attribute}" if owner else ""
            case ast.Name(name) if name in self._bindings:
                origin, *others = self._bindings[name]
                return "" if others else origin or ""
            case ast.Name(name) if name in self._namespace:
                return _origin_of(self._namespace[name])
            case ast.Name(name):
                return _CONVENTIONS.get(name, "")
        return ""


def _bindings(node: ast.AST) -> Iterator[tuple[str, str | None]]:
    """Each name that `node` binds, with what it imports, or None if it is no import."""
    match node:
        case ast.Import(aliases):
            for alias in aliases:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        case ast.ImportFrom(module, aliases, level):
            for alias in aliases:
                yield alias.asname or alias.name, None if level else f"{module}.{alias.name}"
        case (
            ast.Name(name, ast.Store())
            | ast.arg(name)
            | ast.FunctionDef(name)
            | ast.AsyncFunctionDef(name)
            | ast.ClassDef(name)
            | ast.ExceptHandler(name=str(name))
            | ast.MatchAs(name=str(name))
        ):
            yield name, None


def _origin_of(value: Any) -> str:
    # By `type`, because `isinstance` would wake a lazy proxy.
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    if issubclass(type(value), type | FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return ""
