"""Setting aside the connection code that old TPU notebooks open with.

Calls are replaced where they stand, so that the `try` and `if` around them keep working and every
other line keeps its number.
"""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

from tpu_magic.magics.names import NameResolver

_RESOLVERS = {"TPUClusterResolver", "TPUClusterResolver.connect"}
_STRATEGIES = {"TPUStrategy", "TPUStrategyV1", "TPUStrategyV2"}
_FALLBACKS = {"get_strategy", "MirroredStrategy", "OneDeviceStrategy"}
_CONNECTS = {
    "experimental_connect_to_cluster",
    "experimental_connect_to_host",
    "connect_to_cluster",
    "connect_to_remote_host",
}
_SET_UPS = {"initialize_tpu_system", "shutdown_tpu_system", "disable_eager_execution"}
_PLAIN_KEYWORDS = {"tpu_cluster_resolver", "steps_per_run"}
_ADDRESS = "COLAB_TPU_ADDR"

# These name nothing in the notebook, so they also work in a function that is sent to a worker.
_KERNEL_STRATEGY = "__import__('tpu_magic').connect().strategy"
_ANY_ADDRESS = f"__import__('os').environ.get('{_ADDRESS}', '(no address)')"
_STAND_IN = "__import__('tpu_magic.magics.stand_in', fromlist=['Resolver']).Resolver()"


def set_aside(tree: ast.Module, namespace: Mapping[str, Any]) -> str | None:
    """Rewrite `tree` in place, and return the notice that says what was set aside, if anything."""
    finder = _BoilerplateFinder(tree, namespace)
    if not finder.replacements or not finder.certain:
        return None
    notice = finder.notice()
    _Replacer(finder.replacements).visit(tree)
    return notice


class _BoilerplateFinder:
    """Finds the boilerplate of one cell, and the expression that replaces each piece."""

    def __init__(self, tree: ast.Module, namespace: Mapping[str, Any]) -> None:
        self._names = NameResolver(tree, namespace)
        self._nodes = list(ast.walk(tree))
        self._parents = {kid: node for node in self._nodes for kid in ast.iter_child_nodes(node)}
        self.replacements: dict[ast.expr, str] = {}
        self.certain = True
        # Variables that hold a resolver or a TPU's address, those of earlier cells included.
        self._tpu_variables = {
            name
            for name, value in namespace.items()
            if type(value).__name__ == "TPUClusterResolver"
            or type(value).__module__ == "tpu_magic.magics.stand_in"
        }
        addresses = self._find_addresses()
        self._find_resolvers()
        self._find_set_ups()
        self._find_strategies()
        if self.replacements:  # On its own, a look at the variable may well be deliberate.
            self.replacements |= addresses | self._find_guards()

    def notice(self) -> str:
        whole: set[int] = set()  # Lines that can go.
        advice = []
        for node, replacement in self.replacements.items():
            statement = self._statement(node)
            if any(parent in self.replacements for parent in self._ancestors(node)):
                continue
            if isinstance(statement, ast.If):
                needed = True
            elif replacement == _KERNEL_STRATEGY:
                needed = self._target(node) != "strategy"
            else:
                needed = replacement == _STAND_IN and self._target(node) is None
            if needed:
                advice.append(node.lineno)
            else:
                whole.update(range(statement.lineno, (statement.end_lineno or 0) + 1))
        sentences = ["Old TPU set-up code was set aside, because tpu_magic has already connected."]
        if whole:
            used = " and ".join(f"`{name}`" for name in self._still_used())
            also = f", with the code that uses {used}" if used else ""
            sentences.append(f"You can delete {line_numbers(whole)}{also}.")
        if advice:
            sentences.append(
                f"On {line_numbers(advice)}, the notebook's `strategy` is all you need."
            )
        return " ".join(sentences)

    def _find_addresses(self) -> dict[ast.expr, str]:
        found: dict[ast.expr, str] = {}
        for node in self._nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if self._is_address_text(value):
                    self._tpu_variables.add(name)
                    lookups = filter(self._is_address_lookup, ast.walk(value))
                    found |= {each: _ANY_ADDRESS for each in lookups if isinstance(each, ast.expr)}
                case ast.Assert(test) if self._with_an_address(test):
                    found[test] = "True"
        return found

    def _find_guards(self) -> dict[ast.expr, str]:
        """The tests for an address that would skip the boilerplate, and its strategy with it."""
        return {
            parent.test: str(outcome)
            for node in self.replacements
            for parent in self._ancestors(node)
            if isinstance(parent, ast.If)
            and (outcome := self._with_an_address(parent.test)) is not None
        }

    def _find_resolvers(self) -> None:
        for call in self._calls(_RESOLVERS):
            self.replacements[call] = _STAND_IN
            if name := self._target(call):
                self._tpu_variables.add(name)

    def _find_set_ups(self) -> None:
        connects = [call for call in self._calls(_CONNECTS) if self._mentions_tpu(call)]
        for call in [*connects, *self._calls(_SET_UPS)]:
            self.replacements[call] = "None"
            # Code that goes on to use the topology is more than boilerplate.
            name = self._target(call)
            unused = not self._reads(name) if name else isinstance(self._parents[call], ast.Expr)
            self.certain &= unused

    def _find_strategies(self) -> None:
        for call in self._calls(_STRATEGIES):
            # A device assignment asks for something that the kernel's strategy is not.
            keywords = {keyword.arg for keyword in call.keywords}
            self.certain &= len(call.args) <= 1 and keywords <= _PLAIN_KEYWORDS
            self.replacements[call] = _KERNEL_STRATEGY
            name, branches = self._target(call), self._branching(call)
            for other in self._calls(_FALLBACKS):
                if name and self._target(other) == name and branches & self._branching(other):
                    self.replacements[other] = _KERNEL_STRATEGY

    def _calls(self, wanted: set[str]) -> list[ast.Call]:
        endings = tuple(f".{name}" for name in wanted)
        return [
            node
            for node in self._nodes
            if isinstance(node, ast.Call)
            and (origin := self._names.origin(node.func)).startswith("tensorflow.")
            and origin.endswith(endings)
        ]

    def _is_address_lookup(self, node: ast.AST) -> bool:
        match node:
            case ast.Subscript(owner, ast.Constant(key), ast.Load()):
                return key == _ADDRESS and self._names.origin(owner) == "os.environ"
            case ast.Call(function, [ast.Constant(key)], []):
                getters = ("os.environ.get", "os.getenv")
                return key == _ADDRESS and self._names.origin(function) in getters
        return False

    def _is_address_text(self, node: ast.expr) -> bool:
        """Whether `node` only joins constants and the address, as in "grpc://" + address."""
        match node:
            case ast.BinOp(left, ast.Add() | ast.Mod(), right):
                parts = [left, right]
            case ast.JoinedStr(parts) | ast.Call(ast.Attribute(ast.Constant(), "format"), parts):
                pass
            case ast.FormattedValue(value):
                parts = [value]
            case _:
                return self._is_address_lookup(node)
        rest = [part for part in parts if not isinstance(part, ast.Constant)]
        return bool(rest) and all(map(self._is_address_text, rest))

    def _with_an_address(self, test: ast.expr) -> bool | None:
        """What `test` gives where the variable is set. None if it tests something else."""
        match test:
            case ast.Compare(ast.Constant(key), [ast.In() | ast.NotIn() as operator], [owner]):
                if key == _ADDRESS and self._names.origin(owner) == "os.environ":
                    return isinstance(operator, ast.In)
        return True if self._is_address_lookup(test) else None

    def _mentions_tpu(self, call: ast.Call) -> bool:
        """The same calls also connect to clusters that are no TPU."""
        variables = self._tpu_variables | {
            argument.id
            for other in self._calls(_RESOLVERS | _SET_UPS | _STRATEGIES)
            for argument in [*other.args, *(keyword.value for keyword in other.keywords)]
            if isinstance(argument, ast.Name)
        }
        return any(
            node in self.replacements
            or self._is_address_lookup(node)
            or (isinstance(node, ast.Name) and node.id in variables)
            for node in ast.walk(call)
        )

    def _still_used(self) -> list[str]:
        """The variables that a deletable line assigns and a remaining line reads."""
        return [
            name
            for name in sorted(self._tpu_variables)
            if any(
                not any(parent in self.replacements for parent in self._ancestors(read))
                for read in self._reads(name)
            )
        ]

    def _reads(self, name: str) -> list[ast.Name]:
        return [
            node
            for node in self._nodes
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
        ]

    def _target(self, node: ast.expr) -> str | None:
        match self._parents[node]:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                return name
            case ast.IfExp() as choice if node is not choice.test:
                return self._target(choice)
        return None

    def _branching(self, node: ast.AST) -> set[ast.AST]:
        kinds = ast.If | ast.IfExp | ast.Try
        return {parent for parent in self._ancestors(node) if isinstance(parent, kinds)}

    def _statement(self, node: ast.AST) -> ast.stmt:
        return next(parent for parent in self._ancestors(node) if isinstance(parent, ast.stmt))

    def _ancestors(self, node: ast.AST) -> Iterable[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node


class _Replacer(ast.NodeTransformer):
    def __init__(self, replacements: Mapping[Any, str]) -> None:
        self._replacements = replacements

    def visit(self, node: ast.AST) -> ast.AST:
        if node not in self._replacements:
            return self.generic_visit(node)
        replacement = ast.parse(self._replacements[node], mode="eval").body
        for part in ast.walk(replacement):
            ast.copy_location(part, node)
        return replacement


def line_numbers(numbers: Iterable[int]) -> str:
    """Such as "lines 2-4, 7"."""
    present = set(numbers)
    starts = sorted(number for number in present if number - 1 not in present)
    ends = sorted(number for number in present if number + 1 not in present)
    spans = [f"{a}-{b}" if b > a else f"{a}" for a, b in zip(starts, ends, strict=True)]
    return f"line{'s' * (len(present) > 1)} {', '.join(spans)}"
