"""What each line of a cell or a module names and passes, in the terms of the table of spellings."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tpu_magic.common.spellings import Use
from tpu_magic.magics.names import NameResolver

_TF_KERAS = re.compile(r"^(tensorflow\.(python\.)?keras|keras\._tf_keras\.keras)\b")
_KERAS_INSIDE = re.compile(r"^keras\.(src|api)\b")
_MOST_ALIASES = 5  # Also ends `x = layer(x)`.


@dataclass(frozen=True)
class Site:
    use: Use
    line: int
    expression: range  # The lines that a traceback may blame for it.
    through_tensorflow: bool  # It comes from `tf.keras`.
    spells_tensorflow: bool  # It imports TensorFlow, or is the `tf.keras` itself.


def public_name(origin: str) -> str:
    return _KERAS_INSIDE.sub("keras", _TF_KERAS.sub("keras", origin))


class Reader:
    """Reads one cell or module. `namespace` has the names that it takes from earlier cells."""

    def __init__(self, tree: ast.Module, namespace: Mapping[str, Any]) -> None:
        self._tree, self._names = tree, NameResolver(tree, namespace)
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        for node in ast.walk(tree):
            match node:
                case ast.Assign([ast.Name(name)], value):
                    self._values[name].append(value)

    def sites(self) -> Iterator[Site]:
        for node in ast.walk(self._tree):
            if isinstance(node, ast.stmt | ast.expr):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                for line, name, argument, text in self._uses(node):
                    is_bare = isinstance(node, ast.Name) or _KERAS_INSIDE.match(name) is not None
                    use = Use(public_name(name), argument, text, is_bare)
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        spells = name.partition(".")[0] == "tensorflow"
                    else:
                        spells = isinstance(node, ast.Attribute) and name == "tensorflow.keras"
                    yield Site(use, line, lines, _TF_KERAS.match(name) is not None, spells)

    def _uses(self, node: ast.stmt | ast.expr) -> Iterator[tuple[int, str, str | None, str]]:
        match node:
            case ast.Import(aliases):
                yield from ((alias.lineno, alias.name, None, "") for alias in aliases)
            case ast.ImportFrom(str(module), aliases, 0):
                for alias in aliases:
                    yield alias.lineno, f"{module}.{alias.name}".removesuffix(".*"), None, ""
            case ast.Name(ctx=ast.Load()):
                yield node.lineno, self._names.origin(node), None, ""
            case ast.Attribute() | ast.Subscript(ctx=ast.Load()):
                yield node.end_lineno or node.lineno, self._name(node), None, ""
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant):
                        for text in self._texts(value):
                            yield value.lineno, "dict", str(key.value), text
            case ast.Call(function):
                name = self._name(function).replace("?dict", "dict")
                for argument, value in self._arguments(node):
                    yield from ((value.lineno, name, argument, t) for t in self._texts(value))

    def _arguments(self, call: ast.Call) -> Iterator[tuple[str, ast.expr]]:
        given = [("", value) for value in call.args]
        for keyword in call.keywords:
            if keyword.arg:
                given.append((keyword.arg, keyword.value))
            elif isinstance(options := self._value(keyword.value), ast.Dict):
                pairs = zip(options.keys, options.values, strict=True)
                given += [(str(k.value), v) for k, v in pairs if isinstance(k, ast.Constant)]
        yield from given
        # This switch changes which endings the first argument may have.
        if "True" in self._texts(dict(given).get("save_weights_only")):
            yield "weights_filepath", dict(given).get("filepath", given[0][1])

    def _name(self, node: ast.expr, aliases: int = 0) -> str:
        if origin := self._names.origin(node):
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

    def _value(self, node: ast.expr | None) -> ast.expr | None:
        """What a variable holds, if it is assigned only once."""
        if isinstance(node, ast.Name) and len(values := self._values[node.id]) == 1:
            return values[0]
        return node

    def _texts(self, node: ast.expr | None, aliases: int = 0) -> list[str]:
        if aliases < _MOST_ALIASES:
            match self._value(node):
                case ast.Constant(value):
                    return [str(value)]
                case ast.List(items) | ast.Tuple(items) if items:
                    return [text for item in items for text in self._texts(item, aliases + 1)]
                case (
                    ast.JoinedStr([*_, end])
                    | ast.BinOp(_, ast.Add(), end)
                    | ast.BinOp(ast.Constant(str()) as end, ast.Mod())
                    | ast.Call(ast.Attribute(end, "format"))
                    | ast.Call(ast.Attribute(_, "join"), [*_, end])
                ):
                    return self._texts(end, aliases + 1)
        return [""]


def _says_more(meaning: str) -> bool:
    """Than the variable's own name. What the user's own function returns does not."""
    return meaning.endswith(("]", ".history")) or not meaning.startswith(("?", "__main__"))
