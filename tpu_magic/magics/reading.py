"""Reading a cell or a module: what its names stand for, and what each line uses."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

# Without TensorFlow the notebook's import has failed, but `tf` can mean nothing else.
_CONVENTIONS = {"tf": "tensorflow", "os": "os"}
_TF_KERAS = re.compile(r"^(tensorflow\.(python\.)?keras|keras\._tf_keras\.keras)\b")
_KERAS_INSIDE = re.compile(r"^keras\.(src|api)\b")
_MOST_ALIASES = 5  # Also ends `x = layer(x)`.


class Use(NamedTuple):
    """One thing that code does: it names something, or passes it one argument.

    `code` starts with the dotted origin, whatever the alias. An unknown start has a "?", and a
    call's result has "()". A value is a literal, or the known end of its text:

        model.compile(loss="mse")    keras.Sequential().compile(loss=mse)
        p["opt"](rate)               ?p['opt'](=)
    """

    code: str
    line: int
    expression: range  # The lines that a traceback may blame for it.
    is_import: bool
    is_bare: bool  # A variable alone, which spells no path.
    through_tensorflow: bool  # It comes from `tf.keras`.
    spells_tensorflow: bool  # It imports TensorFlow, or is the `tf.keras` itself.


def public_name(origin: str) -> str:
    return _KERAS_INSIDE.sub("keras", _TF_KERAS.sub("keras", origin))


class Reader:
    """Resolves names through the code's imports, then through the variables in `namespace`."""

    def __init__(self, tree: ast.Module, namespace: Mapping[str, Any]) -> None:
        self._tree, self._namespace = tree, namespace
        self._origins: dict[str, set[str]] = defaultdict(set)
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        for node in ast.walk(tree):
            for name, origin in _bindings(node):
                self._origins[name].add(origin)
            match node:
                case ast.Assign([ast.Name(name)], value):
                    self._values[name].append(value)

    def origin(self, node: ast.AST) -> str:
        """Such as "tensorflow.distribute.TPUStrategy". Empty if it is not certain."""
        match node:
            case ast.Attribute(value, attribute) if owner := self.origin(value):
                return f"{owner}.{attribute}"
            case ast.Name(name) if name in self._origins:
                origin, *others = self._origins[name]
                return "" if others else origin
            case ast.Name(name) if name in self._namespace:
                return origin_of(self._namespace[name])
            case ast.Name(name):
                return _CONVENTIONS.get(name, "")
        return ""

    def uses(self) -> Iterator[Use]:
        for node in ast.walk(self._tree):
            is_import = isinstance(node, ast.Import | ast.ImportFrom)
            for line, code in self._codes(node):
                is_bare = isinstance(node, ast.Name) or bool(_KERAS_INSIDE.match(code))
                spells = isinstance(node, ast.Attribute) and code == "tensorflow.keras"
                spells |= is_import and code.partition(".")[0] == "tensorflow"
                lines, through = lines_of(node), bool(_TF_KERAS.match(code))
                yield Use(public_name(code), line, lines, is_import, is_bare, through, spells)

    def _codes(self, node: ast.AST) -> Iterator[tuple[int, str]]:
        match node:
            case ast.Import(aliases):
                yield from ((alias.lineno, alias.name) for alias in aliases)
            case ast.ImportFrom(str(module), aliases, 0):
                for alias in aliases:
                    yield alias.lineno, f"{module}.{alias.name}".removesuffix(".*")
            case ast.Name(ctx=ast.Load()):
                yield node.lineno, self.origin(node)
            case ast.Attribute() | ast.Subscript(ctx=ast.Load()):
                yield node.end_lineno or node.lineno, self._name(node)
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant):
                        yield from self._passed("dict", str(key.value), value)
            case ast.Call(function, positional, keywords):
                name = self._name(function).replace("?dict", "dict")
                for value in positional:
                    yield from self._passed(name, "", value)
                for keyword in keywords:
                    yield from self._passed(name, keyword.arg or "**", keyword.value)

    def _passed(self, name: str, keyword: str, value: ast.expr) -> list[tuple[int, str]]:
        return [(value.lineno, f"{name}({keyword}={text})") for text in self._texts(value)]

    def _name(self, node: ast.expr, aliases: int = 0) -> str:
        if origin := self.origin(node):
            return origin
        match node:
            case ast.Attribute(owner, attribute):
                return f"{self._name(owner, aliases)}.{attribute}"
            case ast.Call(function):
                return f"{self._name(function, aliases)}()"
            case ast.Subscript(owner, ast.Constant(str(key))):
                return f"{self._name(owner, aliases)}[{key!r}]"
            case ast.Name(name):
                values = self._values[name] if aliases < _MOST_ALIASES else []
                meanings = {self._name(value, aliases + 1) for value in values[:2]}
                if len(meanings) == 1 and _says_more(meaning := meanings.pop()):
                    return meaning
                return f"?{name}"
        return "?"

    def _texts(self, node: ast.expr, aliases: int = 0) -> list[str]:
        match node:
            case ast.Constant(value):
                return [str(value)]
            case ast.Name(name) if len(self._values[name]) == 1 and aliases < _MOST_ALIASES:
                return self._texts(self._values[name][0], aliases + 1)
            case ast.List(items) | ast.Tuple(items) if items:
                return [text for item in items for text in self._texts(item, aliases)]
            case (
                ast.JoinedStr([*_, end])
                | ast.BinOp(_, ast.Add(), end)
                | ast.BinOp(ast.Constant(str()) as end, ast.Mod())
                | ast.Call(ast.Attribute(end, "format"))
                | ast.Call(ast.Attribute(_, "join"), [*_, end])
            ):
                return self._texts(end, aliases)
        return [""]


def origin_of(value: Any) -> str:
    # By `type`, because `isinstance` would wake a lazy proxy.
    if issubclass(type(value), ModuleType):
        return str(value.__name__)
    if issubclass(type(value), type | FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    return ""


def lines_of(node: Any) -> range:
    return range(node.lineno, node.end_lineno + 1)


def line_numbers(numbers: set[int]) -> str:
    """Such as "lines 2-4, 7"."""
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    spans = [f"{a}-{b}" if b > a else f"{a}" for a, b in zip(starts, ends, strict=True)]
    return f"line{'s' * (len(numbers) > 1)} {', '.join(spans)}"


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that `node` binds, with what it imports, or "" if it is no import."""
    match node:
        case ast.Import(aliases):
            for alias in aliases:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        case ast.ImportFrom(module, aliases, level):
            for alias in aliases:
                yield alias.asname or alias.name, "" if level else f"{module}.{alias.name}"
        case ast.Name(name, ast.Store()) | ast.arg(name):
            yield name, ""
        case ast.FunctionDef(name) | ast.ClassDef(name):
            yield name, ""


def _says_more(meaning: str) -> bool:
    """Whether it tells more than a variable's name. What the user's function returns does not."""
    return meaning.endswith(("]", ".history")) or not meaning.startswith(("?", "__main__"))
