"""Taking a traced step apart: its frozen weights, the front that they make, and the rest.

A weight is frozen if the step hands it back as it came. The front is what depends on nothing but
`x`, frozen weights and constants, so it gives a row the same features in every epoch. The trace is
cut, and not Keras's graph, which can say "inference" where the step runs dropout.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tpu_magic.common.process import cache
from tpu_magic.data.device_types import device_dtype
from tpu_magic.fitting.on_jax.row_wise import RowWise, row_wise, wiring
from tpu_magic.fitting.on_jax.state import shape_of
from tpu_magic.fitting.on_jax.tracing import (
    Computation,
    Key,
    Step,
    computation_of,
    describe,
    equations,
    inner_jaxprs,
    jaxpr_of,
)

Places = frozenset[int]  # Among a model's non-trainable variables.

# A front needs a program and a table of its own, so it must save this many multiplications a row,
# and this share of the step's.
MIN_WORK_A_ROW = 100_000
_MIN_SHARE = 0.1
_DRAWS = ("random_", "rng_", "threefry")


@dataclass(frozen=True, eq=False)
class Front:
    """A step with no state, from `x` to features that each have a line for each row."""

    key: Key  # The same for any batch size, and in training as in validation.
    computation: Computation
    constants: tuple[int, ...]  # Those that it reads, of the step's captured arrays and literals.
    frozen: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Parts:
    """`rest` is a step whose weights lack the frozen ones. It takes those that it reads apart.

    After a front, its batch has the features in place of `x`.
    """

    rest: Computation
    frozen: tuple[int, ...]  # Those that `rest` reads.
    front: Front | None

    @property
    def reads(self) -> tuple[int, ...]:
        return (*self.frozen, *(self.front.frozen if self.front else ()))


def changed(step: Step) -> list[int]:
    """The non-trainable variables that the step does not hand back as they came."""
    ends = _Ends(step.computation)
    pairs = enumerate(zip(ends.weights[1], ends.new_weights[1], strict=True))
    return [place for place, (old, new) in pairs if new is not old]


def unused(step: Step) -> Places:
    """The non-trainable variables that it neither reads nor changes, such as dropout's seeds."""
    ends = _Ends(step.computation)
    read = {variable for eqn in step.computation.jaxpr.eqns for variable in _variables(eqn.invars)}
    unread = frozenset(place for place, old in enumerate(ends.weights[1]) if old not in read)
    return unread.difference(changed(step))


def without(step: Step, frozen: Places) -> Parts:
    """The whole step, with those weights passed apart from its state."""
    if not frozen:
        return Parts(step.computation, (), None)
    parts, key = cache("JAX parts"), (step.computation.key, frozen)
    if key not in parts:
        ends = _Ends(step.computation)
        parts[key] = _parts(ends, frozen, ends.batch[0], None)
    return parts[key]


def cut(
    steps: Mapping[int, Step], frozen: Places, traced: Callable[[int], Step]
) -> dict[int, Parts]:
    """For each batch size, the step behind its front. Empty unless each front saves enough.

    `traced` gives the step for a further batch size.
    """
    if not frozen:
        return {}
    cuts, parts = cache("JAX cuts"), {}
    for size, step in steps.items():
        key = (step.computation.key, frozen, MIN_WORK_A_ROW)
        if key not in cuts:
            # JAX leaves out some equations for an axis of length one.
            ends = _Ends(step.computation)
            other = next((each for each in steps if each not in (ends.size, 1)), ends.size + 1)
            cuts[key] = _cut(ends, frozen, partial(traced, other))
        if cuts[key] is None:
            return {}
        parts[size] = cuts[key]
    return parts


def seeds_in_the_way(step: Step, frozen: Places) -> Places:
    """The random generators without which the front would save much more."""
    if not frozen:
        return frozen
    known, key = cache("JAX seeds in the way"), (step.computation.key, frozen)
    if key not in known:
        ends = _Ends(step.computation)
        seeds = {p for p, v in enumerate(ends.weights[1]) if v.aval.dtype == np.uint32} - frozen
        front = set(map(id, _widest_front(ends, frozen)))
        wider = _widest_front(ends, frozen | seeds, may_draw=True)
        lost = [eqn for eqn in wider if id(eqn) not in front and _work(eqn)]
        _, read = _needed(wider, [v for eqn in lost for v in eqn.outvars])
        is_much = _is_much(ends, lost)
        known[key] = frozenset(p for p in seeds if is_much and ends.weights[1][p] in read)
    return known[key]


class _Ends:
    """The variables at the two ends of a step's jaxpr, nested as its arguments and results are."""

    def __init__(self, step: Computation) -> None:
        self.step, jaxpr = step, step.jaxpr
        arguments = jax.tree.structure(step.arguments)
        self.constants = jaxpr.invars[: -len(jax.tree.leaves(step.arguments))]
        inputs = jax.tree.unflatten(arguments, jaxpr.invars[len(self.constants) :])
        _, self.weights, self.metrics, self.batch = inputs
        results = jax.tree.unflatten(jax.tree.structure(step.outputs), jaxpr.outvars)
        self.logs, self.new_weights, self.new_metrics = results
        self.x = jax.tree.leaves(self.batch[0])
        self.size = self.x[0].aval.shape[0]


def _cut(ends: _Ends, frozen: Places, other: Callable[[], Step]) -> Parts | None:
    eqns = _widest_front(ends, frozen)
    if not _is_much(ends, eqns):
        return None
    verdicts = dict(zip(map(id, eqns), _verdicts(ends, eqns, frozen, other), strict=True))
    eqns = _computable(
        eqns, _fixed(ends, frozen) | set(ends.x), lambda eqn: verdicts[id(eqn)] is not None
    )
    row_wise_eqns = [(eqn, verdict) for eqn in eqns if (verdict := verdicts[id(eqn)])]
    features = _narrow_cut(ends, row_wise_eqns)
    eqns, _ = _needed(eqns, features)
    if not _is_much(ends, eqns):
        return None
    # In the order of their use, since training and validation number their constants differently.
    constants, weights = (_in_order_of_use(eqns, v) for v in (ends.constants, ends.weights[1]))
    inputs = [*constants, *weights, *ends.x]
    descriptions = tuple(v.description for eqn in eqns if (v := verdicts[id(eqn)]))
    ends_of_front: Any = (list(weights), ([], []), [], (ends.x,)), (features, ([], []), [])
    shapes = jax.tree.map(lambda atom: shape_of(atom.aval), ends_of_front)
    front = Front(
        Key(descriptions, wiring(eqns, inputs, features), len(constants), len(weights)),
        computation_of(jaxpr_of(ends.step.jaxpr, inputs, features, eqns), (), *shapes),
        tuple(constants.values()),
        tuple(weights.values()),
    )
    return _parts(ends, frozen, tuple(features), front)


def _parts(ends: _Ends, frozen: Places, x: Any, front: Front | None) -> Parts:
    def moving(weights: Any) -> Any:
        trainable, others, *optimizer = weights
        return trainable, [v for p, v in enumerate(others) if p not in frozen], *optimizer

    results = (ends.logs, moving(ends.new_weights), ends.new_metrics)
    outputs, source = jax.tree.leaves(results), ends.step.jaxpr
    eqns, read = _needed(source.eqns, outputs, given=set(jax.tree.leaves(x)))
    places = tuple(p for p in sorted(frozen) if ends.weights[1][p] in read)
    arguments = (
        [ends.weights[1][place] for place in places],
        moving(ends.weights),
        ends.metrics,
        (x, *ends.batch[1:]),
    )
    jaxpr = jaxpr_of(source, [*ends.constants, *jax.tree.leaves(arguments)], outputs, eqns)
    shapes = jax.tree.map(lambda atom: shape_of(atom.aval), (arguments, results))
    return Parts(computation_of(jaxpr, ends.step.literal_types, *shapes), places, front)


def _widest_front(ends: _Ends, frozen: Collection[int], may_draw: bool = False) -> list[Any]:
    """All that is computed from `x` and fixed values alone, whether or not it mixes rows."""

    def is_repeatable(eqn: Any) -> bool:
        inner = (e for jaxpr in inner_jaxprs(eqn) for e in equations(jaxpr))
        names = [e.primitive.name for e in (eqn, *inner)]
        draws = not may_draw and any(name.startswith(_DRAWS) for name in names)
        return not (eqn.effects or draws or any(name.endswith("callback") for name in names))

    eqns = _computable(ends.step.jaxpr.eqns, _fixed(ends, frozen) | set(ends.x), is_repeatable)
    return _needed(eqns, _of_rows(ends, eqns))[0]


def _verdicts(
    ends: _Ends, eqns: list[Any], frozen: Places, other: Callable[[], Step]
) -> list[RowWise | None]:
    """Heads differ more often than fronts do, so most steps need no second trace."""
    inputs = [*_in_order_of_use(eqns, list(_fixed(ends, frozen))), *ends.x]
    key = Key(describe(jaxpr_of(ends.step.jaxpr, inputs, [], eqns)))
    known = cache("JAX fronts")
    if key not in known:
        try:
            others = _Ends(other().computation)
        except Exception:  # The model takes batches of one size only.
            return [None] * len(eqns)
        known[key] = row_wise(eqns, ends.size, _widest_front(others, frozen), others.size)
    return known[key]


def _narrow_cut(ends: _Ends, front: list[tuple[Any, RowWise]]) -> list[Any]:
    """The features to keep. What is cheap and makes them no narrower is left to the rest."""
    eqns = [eqn for eqn, _ in front]
    of_rows = set(_of_rows(ends, eqns))
    storable = set(ends.x) | {
        variable
        for eqn, verdict in front
        for variable, leads in zip(eqn.outvars, verdict.leads, strict=True)
        if leads and np.can_cast(variable.aval.dtype, device_dtype(variable.aval.dtype))
    }
    _, wanted = _needed(ends.step.jaxpr.eqns, ends.step.jaxpr.outvars, given=of_rows)
    wanted &= of_rows
    for eqn in reversed(eqns):
        outputs = wanted.intersection(eqn.outvars)
        inputs = of_rows.intersection(_variables(eqn.invars)) - wanted
        is_gain = _work(eqn) or _width(inputs) > _width(outputs) or not inputs <= storable
        if outputs and not (is_gain and outputs <= storable):
            wanted = (wanted - outputs) | inputs
    at_hand = wanted.intersection(ends.x)
    for eqn in eqns:  # Such as the normalised copy of a residual stream that is kept anyway.
        if not _work(eqn) and of_rows.intersection(_variables(eqn.invars)) <= at_hand:
            wanted.difference_update(eqn.outvars)
            at_hand.update(eqn.outvars)
        at_hand |= wanted.intersection(eqn.outvars)
    return [variable for variable in _of_rows(ends, eqns) if variable in wanted]


def _fixed(ends: _Ends, frozen: Collection[int]) -> set[Any]:
    return {*ends.constants, *(ends.weights[1][place] for place in frozen)}


def _in_order_of_use(eqns: Iterable[Any], variables: Sequence[Any]) -> dict[Any, int]:
    """Those of the variables that the equations read, each with its place among them."""
    places = {variable: place for place, variable in enumerate(variables)}
    return {v: places[v] for eqn in eqns for v in _variables(eqn.invars) if v in places}


def _of_rows(ends: _Ends, eqns: Iterable[Any]) -> list[Any]:
    """`x`, and what these equations make of it, in order."""
    found = dict.fromkeys(ends.x)
    for eqn in eqns:
        if any(variable in found for variable in _variables(eqn.invars)):
            found |= dict.fromkeys(eqn.outvars)
    return list(found)


def _computable(eqns: Iterable[Any], known: set[Any], allows: Callable[[Any], bool]) -> list[Any]:
    found = []
    for eqn in eqns:
        if known.issuperset(_variables(eqn.invars)) and allows(eqn):
            known.update(eqn.outvars)
            found.append(eqn)
    return found


def _needed(
    eqns: Sequence[Any], outputs: Iterable[Any], given: Collection[Any] = ()
) -> tuple[list[Any], set[Any]]:
    """The equations that lead from `given` to `outputs` or to an effect, and all that they read."""
    found, read = [], set(_variables(outputs))
    for eqn in reversed(eqns):
        if eqn.effects or any(v in read and v not in given for v in eqn.outvars):
            unused = [core.Var(v.aval) if v in given else v for v in eqn.outvars]
            found.append(eqn if unused == list(eqn.outvars) else eqn.replace(outvars=unused))
            read.update(_variables(eqn.invars))
    return found[::-1], read


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _width(variables: Iterable[Any]) -> int:
    return sum(math.prod(v.aval.shape) * v.aval.dtype.itemsize for v in variables)


def _is_much(ends: _Ends, eqns: Iterable[Any]) -> bool:
    work = sum(map(_work, eqns))
    whole = sum(map(_work, ends.step.jaxpr.eqns))
    return work >= max(MIN_WORK_A_ROW * ends.size, _MIN_SHARE * whole)


def _work(eqn: Any) -> int:
    """The multiplications of its products and convolutions, beside which the rest is cheap."""
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
    elif eqn.primitive.name == "conv_general_dilated":
        kernel, filters = eqn.invars[1].aval.shape, eqn.params["dimension_numbers"].rhs_spec[0]
        terms = math.prod(kernel) // kernel[filters]
    else:
        inner = sum(_work(e) for jaxpr in inner_jaxprs(eqn) for e in jaxpr.eqns)
        return inner * eqn.params.get("length", 1) if inner else 0
    return terms * math.prod(eqn.outvars[0].aval.shape)
