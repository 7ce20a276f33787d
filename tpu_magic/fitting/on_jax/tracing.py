"""A step as a pure computation that no longer refers to its model, with a key that identifies it.

Float literals are lifted out and become an input. Steps that differ only in a dropout rate or an
L2 factor therefore have one key, and share one compiled program.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tpu_magic.common.process import cache
from tpu_magic.fitting.engine import Untraceable
from tpu_magic.upstream.names import is_tested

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


@dataclass(frozen=True)
class Computation:
    """Everything about a step but its constants."""

    key: Key
    jaxpr: Any
    literal_types: tuple[Any, ...]
    arguments: Any  # Shapes and types, nested as the step takes them.
    outputs: Any

    def __call__(self, constants: Any, *arguments: Any) -> Any:
        captured, packed = constants
        literals = [
            jax.lax.index_in_dim(packed, place, keepdims=False).astype(dtype)
            for place, dtype in enumerate(self.literal_types)
        ]
        function = core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, []))
        results = function(*captured, *literals, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)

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


@dataclass(frozen=True)
class Step:
    computation: Computation
    constants: Any  # The arrays that the step captured, and its float literals as one vector.


def trace(function: Callable[..., Any], *arguments: Any) -> Step:
    """Raises `Untraceable`, unless the fault is known to be the model's own."""
    try:
        closed, outputs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    except Exception as error:
        if is_tested("keras") and is_tested("jax"):
            raise
        raise Untraceable from error  # Only Keras's own step can tell whose fault it is.
    try:
        step = _as_step(closed, arguments, outputs)
        if not is_tested("jax"):  # Later, a failure would come in the middle of a pass.
            jax.jit(lambda *inputs: step.computation(*inputs)).lower(step.constants, *arguments)
    except Exception as error:
        raise Untraceable from error
    return step


def _as_step(closed: Any, arguments: Any, outputs: Any) -> Step:
    source = closed.jaxpr
    known: dict[Hashable, tuple[Any, Any]] = {}

    def lift(atom: Any, eqn: Any) -> Any:
        if not _is_liftable(atom):
            return atom
        is_shared = SAME_LITERALS in str(eqn.source_info.name_stack)
        key = (atom.aval, float(atom.val)) if is_shared else len(known)
        return known.setdefault(key, (core.Var(atom.aval), atom.val))[0]

    eqns = [eqn.replace(invars=[lift(atom, eqn) for atom in eqn.invars]) for eqn in source.eqns]
    lifted = known.values()
    inputs = [*source.constvars, *(variable for variable, _ in lifted), *source.invars]
    jaxpr = jaxpr_of(source, inputs, source.outvars, eqns)
    literal_types = tuple(variable.aval.dtype for variable, _ in lifted)
    computation = computation_of(jaxpr, literal_types, arguments, outputs)
    packed = np.array([float(value) for _, value in lifted], jax.dtypes.canonicalize_dtype(float))
    # Copies, because the user may change a captured array while the cache still holds the step.
    pairs = zip(closed.consts, source.constvars, strict=True)
    captured = [np.array(c, v.aval.dtype) if isinstance(c, np.ndarray) else c for c, v in pairs]
    return Step(computation, (captured, packed))


def computation_of(
    jaxpr: Any, literal_types: tuple[Any, ...], arguments: Any, outputs: Any
) -> Computation:
    """One object for equal computations, whose keys then compare at a glance."""
    structures = jax.tree.structure(arguments), jax.tree.structure(outputs)
    key = Key(describe(jaxpr), structures, len(literal_types))
    computation = Computation(key, jaxpr, literal_types, arguments, outputs)
    return cache("JAX computations").setdefault(key, computation)


def jaxpr_of(source: Any, inputs: list[Any], outputs: list[Any], eqns: list[Any]) -> Any:
    """Another jaxpr, from equations of `source`."""
    names = {"arg_names": ("",) * len(inputs), "result_paths": ("",) * len(outputs)}
    effects = {effect for eqn in eqns for effect in eqn.effects}
    return core.Jaxpr([], inputs, outputs, eqns, effects, source.debug_info._replace(**names))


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


def parameters(eqn: Any) -> dict[str, Any]:
    """Those that decide what it computes."""
    return {name: value for name, value in eqn.params.items() if name not in _DERIVATIVE_RULES}


def _elements(jaxpr: Any) -> int:
    return sum(
        _size(eqn) + eqn.params.get("length", 1) * sum(map(_elements, inner_jaxprs(eqn)))
        for eqn in jaxpr.eqns
    )


def _size(eqn: Any) -> int:
    shapes = (getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars))
    return max(map(math.prod, shapes), default=0)


def _is_liftable(atom: Any) -> bool:
    aval = atom.aval
    if not isinstance(atom, core.Literal) or aval.shape:
        return False
    if not jax.dtypes.issubdtype(aval.dtype, np.floating):
        return False
    # The compiler simplifies around these, and nobody tunes them.
    return math.isfinite(value := float(atom.val)) and abs(value) not in (0.0, 1.0)


def describe(jaxpr: Any) -> Hashable:
    """Equal only for equal computations. The printed form is not: it abbreviates arrays."""
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def use(atoms: Any) -> Hashable:
        return tuple(
            (atom.aval, hashable(np.asarray(atom.val)))
            if isinstance(atom, core.Literal)
            else numbers[atom]
            for atom in atoms
        )

    parts = [define(jaxpr.constvars), define(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        params = hashable(parameters(eqn))
        parts.append((eqn.primitive, eqn.ctx, params, use(eqn.invars), define(eqn.outvars)))
    return (*parts, use(jaxpr.outvars))


def hashable(value: Any) -> Any:
    """Equal only for equal values."""
    if isinstance(value, core.ClosedJaxpr):
        return describe(value.jaxpr), hashable(list(value.consts))
    if isinstance(value, core.Jaxpr):
        return describe(value)
    if isinstance(value, dict):
        return tuple((name, hashable(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(hashable, value))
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
