"""A step as a pure computation that no longer refers to its model, with a key that identifies it.

Float literals are lifted out and become an input. Steps that differ only in a dropout rate or an
L2 factor therefore have one key, and share one compiled program.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import export
from jax.extend import core

from tpu_magic.common.process import cache
from tpu_magic.fitting.engine import Untraceable
from tpu_magic.upstream.names import is_tested

T = TypeVar("T")

# Under a `jax.named_scope` of this name, equal literals are one input. Elsewhere they stay apart,
# since a key must not depend on whether two tuned values happen to be equal.
SAME_LITERALS = "same_literals"
# Derivative rules. The step has been differentiated already, and they would hold on to the model.
_DERIVATIVE_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})


class Key:
    """A large tuple, hashed once."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: Hashable) -> None:
        self._parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Key) and self._parts == other._parts)


class Inputs(NamedTuple):
    """What a step takes beside its constants."""

    frozen: list[Any]  # The weights that it only reads.
    weights: list[Any]  # The other variables of the model and its optimizer.
    metrics: list[Any]
    batch: Any


class Results(NamedTuple):
    logs: Any  # Or the outputs of a prediction.
    weights: list[Any]
    metrics: list[Any]


class Constants(NamedTuple):
    captured: list[Any]  # Arrays.
    literals: Any  # One vector of floats.


@dataclass(frozen=True, eq=False)
class Computation:
    """Everything about a step but the values of its constants."""

    key: Key
    jaxpr: Any
    # The jaxpr's variables:
    captured: list[Any]
    literals: list[Any]
    inputs: Inputs
    results: Results

    def __call__(self, constants: Constants, inputs: Inputs) -> Results:
        literals = [
            jax.lax.index_in_dim(constants.literals, place, keepdims=False).astype(each.aval.dtype)
            for place, each in enumerate(self.literals)
        ]
        function = core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, []))
        results = function(*constants.captured, *literals, *jax.tree.leaves(inputs))
        return nested_as(self.results, results)

    @cached_property
    def shapes(self) -> tuple[Constants, Inputs]:
        """The shapes and types of its arguments."""
        is_wide = any(each.aval.dtype == np.float64 for each in self.literals)
        literals = jax.ShapeDtypeStruct((len(self.literals),), "float64" if is_wide else "float32")
        return Constants(shapes_of(self.captured), literals), shapes_of(self.inputs)

    @cached_property
    def is_padded(self) -> bool:
        """Whether its batch ends with the number of rows that count. See padding.py."""
        return not jax.tree.leaves(self.inputs.batch)[-1].aval.shape

    @cached_property
    def elements(self) -> float:
        """A rough measure of the work. A loop of unknown length may run for any time."""
        return math.inf if self.uses("while") else _elements(self.jaxpr)

    @cached_property
    def size(self) -> int:
        """The sizes of all operations, summed, with those of a loop counted once."""
        return sum(map(_size, equations(self.jaxpr)))

    def uses(self, primitive: str) -> bool:
        return primitive in self._primitives

    @cached_property
    def generators(self) -> set[str]:
        """The kinds of random key that it uses, such as "key<fry>"."""
        kinds = (getattr(v.aval, "dtype", None) for e in equations(self.jaxpr) for v in e.outvars)
        return {name for name in map(str, set(kinds)) if name.startswith("key<")}

    @cached_property
    def _primitives(self) -> set[str]:
        return {eqn.primitive.name for eqn in equations(self.jaxpr)}


def trace(function: Callable[[Inputs], Results], shapes: Inputs) -> tuple[Computation, Constants]:
    """Raises `Untraceable`, unless the fault is known to be the model's own."""
    try:
        closed, results = jax.make_jaxpr(function, return_shape=True)(shapes)
    except Exception as error:
        if is_tested("keras") and is_tested("jax"):
            raise
        raise Untraceable from error  # Only Keras's own step can tell whose fault it is.
    try:
        return _lifted(closed, shapes, results)
    except Exception as error:
        raise Untraceable from error


def _lifted(closed: Any, inputs: Inputs, results: Results) -> tuple[Computation, Constants]:
    source = closed.jaxpr
    known: dict[Hashable, tuple[Any, Any]] = {}

    def lift(atom: Any, eqn: Any) -> Any:
        if not _is_liftable(atom):
            return atom
        is_shared = SAME_LITERALS in str(eqn.source_info.name_stack)
        key = (atom.aval, float(atom.val)) if is_shared else len(known)
        return known.setdefault(key, (core.Var(atom.aval), atom.val))[0]

    eqns = [eqn.replace(invars=[lift(atom, eqn) for atom in eqn.invars]) for eqn in source.eqns]
    literals = [variable for variable, _ in known.values()]
    inputs, results = nested_as(inputs, source.invars), nested_as(results, source.outvars)
    computation = computation_of(source, eqns, source.constvars, literals, inputs, results)
    floats = [float(value) for _, value in known.values()]
    # Copies, because the user may change a captured array while the cache still holds the step.
    pairs = zip(closed.consts, source.constvars, strict=True)
    captured = [np.array(c, v.aval.dtype) if isinstance(c, np.ndarray) else c for c, v in pairs]
    return computation, Constants(captured, np.array(floats, computation.shapes[0].literals.dtype))


def computation_of(
    source: Any,
    eqns: list[Any],
    captured: list[Any],
    literals: list[Any],
    inputs: Inputs,
    results: Results,
) -> Computation:
    """From equations of the jaxpr `source`. Equal ones are one object, which compares quickly."""
    invars, outvars = jax.tree.leaves((captured, literals, inputs)), jax.tree.leaves(results)
    names = {"arg_names": ("",) * len(invars), "result_paths": ("",) * len(outvars)}
    effects = {effect for eqn in eqns for effect in eqn.effects}
    jaxpr = core.Jaxpr([], invars, outvars, eqns, effects, source.debug_info._replace(**names))
    key = Key(_describe(jaxpr), jax.tree.structure((inputs, results)), len(literals))
    known = cache("JAX computations")
    if key not in known:
        computation = Computation(key, jaxpr, captured, literals, inputs, results)
        sizes = (size for variable in invars for size in variable.aval.shape)
        if not (is_tested("jax") or any(map(export.is_symbolic_dim, sizes))):
            # Later, a failure would come in the middle of a pass.
            jax.jit(lambda *arguments: computation(*arguments)).lower(*computation.shapes)
        known[key] = computation
    return known[key]


def nested_as(like: T, leaves: Iterable[Any]) -> T:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def shapes_of(variables: T) -> T:
    """The shapes and types of a nest of a jaxpr's variables."""
    return jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype), variables)


def equations(jaxpr: Any) -> Iterator[Any]:
    """All of a jaxpr's equations, those inside calls, conditions and loops included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def inner_jaxprs(eqn: Any) -> Iterator[Any]:
    for param in jax.tree.leaves(list(eqn.params.values())):
        inner = param.jaxpr if isinstance(param, core.ClosedJaxpr) else param
        if isinstance(inner, core.Jaxpr):
            yield inner


def shapes_in(eqn: Any) -> list[tuple[Any, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)]


def _elements(jaxpr: Any) -> int:
    return sum(
        _size(eqn) + eqn.params.get("length", 1) * sum(map(_elements, inner_jaxprs(eqn)))
        for eqn in jaxpr.eqns
    )


def _size(eqn: Any) -> int:
    return max(map(math.prod, shapes_in(eqn)), default=0)


def _is_liftable(atom: Any) -> bool:
    aval = atom.aval
    is_number = isinstance(atom, core.Literal) and not aval.shape
    if not (is_number and jax.dtypes.issubdtype(aval.dtype, np.floating)):
        return False
    # The compiler simplifies around these, and nobody tunes them.
    return math.isfinite(value := float(atom.val)) and abs(value) not in (0.0, 1.0)


def _describe(jaxpr: Any) -> Hashable:
    """Equal only for equal computations. The printed form is not: it abbreviates arrays."""
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def use(atoms: Any) -> Hashable:
        return tuple(
            (atom.aval, _hashable(np.asarray(atom.val)))
            if isinstance(atom, core.Literal)
            else numbers[atom]
            for atom in atoms
        )

    parts = [define(jaxpr.constvars), define(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        params = _hashable({k: v for k, v in eqn.params.items() if k not in _DERIVATIVE_RULES})
        parts.append((eqn.primitive, eqn.ctx, params, use(eqn.invars), define(eqn.outvars)))
    return (*parts, use(jaxpr.outvars))


def _hashable(value: Any) -> Any:
    """Equal only for equal values."""
    if isinstance(value, core.ClosedJaxpr):
        return _describe(value.jaxpr), _hashable(list(value.consts))
    if isinstance(value, core.Jaxpr):
        return _describe(value)
    if isinstance(value, dict):
        return tuple((name, _hashable(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_hashable, value))
    if isinstance(value, bool | int | float | complex):
        return repr(value)  # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    try:
        if hasattr(value, "__array__") and not isinstance(value, type):
            array = np.asarray(value)
            return array.dtype, array.shape, array.tobytes()
        hash(value)
    except TypeError:
        return object()  # Equal to nothing, so this computation is never taken for another.
    return type(value), value
