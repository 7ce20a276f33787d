"""Setting aside the connection code that old TPU notebooks open with.

Calls are replaced where they stand, so that the `try` and `if` around them keep working and every
other line keeps its number.
"""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_magic.connection import connect, describe_devices
from tpu_magic.magics.reading import Reader, line_numbers, lines_of

# How the calls end.
_RESOLVERS = (".TPUClusterResolver", ".TPUClusterResolver.connect")
_STRATEGIES = (".TPUStrategy", ".TPUStrategyV1", ".TPUStrategyV2")
_FALLBACKS = (".get_strategy", ".MirroredStrategy", ".OneDeviceStrategy")
_CONNECTS = ("connect_to_cluster", "connect_to_host", "connect_to_remote_host")
_SET_UPS = (".initialize_tpu_system", ".shutdown_tpu_system", ".disable_eager_execution")
_PLAIN_KEYWORDS = {"tpu_cluster_resolver", "steps_per_run"}
_ADDRESS = "COLAB_TPU_ADDR"

# These name nothing in the notebook, so they also work in a function that is sent to a worker.
_KERNEL_STRATEGY = "__import__('tpu_magic').connect().strategy"
_ANY_ADDRESS = f"__import__('os').environ.get('{_ADDRESS}', '(no address)')"
_STAND_IN = f"__import__('{__name__}', fromlist=['TPUClusterResolver']).TPUClusterResolver()"


class TPUClusterResolver:
    """Answers, truthfully, what old notebooks print about their TPU. It is also its own spec."""

    def master(self) -> str:
        runtime = connect()
        return f"({'no TPU: ' * (runtime.kind != 'tpu')}{describe_devices(runtime)})"

    get_master = __repr__ = master

    def cluster_spec(self) -> "TPUClusterResolver":
        return self

    def as_dict(self) -> dict[str, list[str]]:
        return {"worker": [self.master()]}

    def num_accelerators(self) -> dict[str, int]:
        runtime = connect()
        return {"TPU": runtime.replicas if runtime.kind == "tpu" else 0}


def set_aside(tree: ast.Module, namespace: Mapping[str, Any]) -> str | None:
    """Rewrite `tree` in place, and return the notice that says what was set aside, if anything."""
    if not (replacements := _Cell(tree, namespace).replacements()):
        return None
    lines = line_numbers({line for node in replacements for line in lines_of(node)})
    _Replacer(replacements).visit(tree)
    return (
        f"The old TPU set-up code on {lines} was set aside, because tpu_magic has already "
        "connected. You can delete it: what depends on it needs only the variable `strategy`."
    )


class _Cell:
    def __init__(self, tree: ast.Module, namespace: Mapping[str, Any]) -> None:
        self._reader, self._namespace = Reader(tree, namespace), namespace
        self._nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
        self._parents = {kid: node for node in ast.walk(tree) for kid in ast.iter_child_nodes(node)}

    def replacements(self) -> dict[ast.expr, str]:
        """Each piece of boilerplate and what replaces it. Nothing if the code does more."""
        strategies, set_ups = self._calls(_STRATEGIES), self._calls(_SET_UPS)
        found: dict[ast.expr, str] = dict.fromkeys(self._calls(_RESOLVERS), _STAND_IN)
        # The same calls also connect to clusters that are no TPU.
        if found or strategies or set_ups or any(map(self._names_a_tpu, self._nodes)):
            set_ups += self._calls(_CONNECTS)
        if any(map(self._is_result_used, set_ups)) or any(map(_assigns_devices, strategies)):
            return {}
        found |= dict.fromkeys(set_ups, "None")
        for call in strategies:
            found |= dict.fromkeys([call, *self._fallbacks_of(call)], _KERNEL_STRATEGY)
        # On its own, a look at the address may well be deliberate.
        return found and found | self._addresses(found)

    def _addresses(self, boilerplate: Mapping[ast.expr, str]) -> dict[ast.expr, str]:
        """The looks at the address that would raise, or that guard a `raise` or `boilerplate`."""
        guarded = [*boilerplate, *(node for node in self._parents if isinstance(node, ast.Raise))]
        guarding = {parent for node in guarded for parent in self._ancestors(node)}
        found = {}
        for node in self._nodes:
            if replacement := self._with_an_address(node):
                statement = next(up for up in self._ancestors(node) if isinstance(up, ast.stmt))
                is_read = isinstance(self._parents[node], ast.Assign | ast.BinOp)
                raises = isinstance(node, ast.Subscript) or isinstance(statement, ast.Assert)
                if is_read or raises or statement in guarding:
                    found[node] = replacement
        return found

    def _with_an_address(self, node: ast.expr) -> str | None:
        """What takes the place of a look at the address, as if it were set."""
        match node:
            case ast.Subscript(owner, key, ast.Load()) | ast.Call(owner, [key], []):
                replacement = _ANY_ADDRESS
            case ast.Compare(key, [ast.In() | ast.NotIn() as operator], [owner]):
                replacement = str(isinstance(operator, ast.In))
            case _:
                return None
        reads = self._reader.origin(owner) in ("os.environ", "os.environ.get", "os.getenv")
        return replacement if reads and getattr(key, "value", None) == _ADDRESS else None

    def _names_a_tpu(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Name):  # An earlier cell's resolver, or our stand-in for it.
            return type(self._namespace.get(node.id)).__name__ == "TPUClusterResolver"
        return self._with_an_address(node) is not None

    def _is_result_used(self, call: ast.Call) -> bool:
        """Code that goes on to use the topology is more than boilerplate."""
        if (name := self._target(call)) is None:
            return not isinstance(self._parents[call], ast.Expr)
        variables = (node for node in self._nodes if isinstance(node, ast.Name))
        return any(each.id == name and isinstance(each.ctx, ast.Load) for each in variables)

    def _fallbacks_of(self, call: ast.Call) -> Iterator[ast.Call]:
        """The strategies that another branch assigns to the same variable."""
        kinds, name = ast.If | ast.IfExp | ast.Try, self._target(call)
        branching = {parent for parent in self._ancestors(call) if isinstance(parent, kinds)}
        for other in self._calls(_FALLBACKS):
            if name and self._target(other) == name and branching & set(self._ancestors(other)):
                yield other

    def _calls(self, endings: tuple[str, ...]) -> list[ast.Call]:
        return [
            node
            for node in self._nodes
            if isinstance(node, ast.Call)
            and (origin := self._reader.origin(node.func)).startswith("tensorflow.")
            and origin.endswith(endings)
        ]

    def _target(self, node: ast.expr) -> str | None:
        match self._parents[node]:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                return name
            case ast.IfExp() as choice if node is not choice.test:
                return self._target(choice)
        return None

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node


def _assigns_devices(strategy: ast.Call) -> bool:
    """A device assignment asks for something that the kernel's strategy is not."""
    return len(strategy.args) > 1 or any(k.arg not in _PLAIN_KEYWORDS for k in strategy.keywords)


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
