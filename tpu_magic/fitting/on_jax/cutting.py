"""Taking a traced step apart: its frozen weights, the front that they make, and the rest.

A weight is frozen if the step hands it back as it came. The front is what depends on nothing but
`x`, frozen weights and constants, so it gives a row the same features in every epoch. The trace is
cut, and not Keras's graph, which can say "inference" where the step runs dropout.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from tpu_magic.common.process import MAX_CACHED
from tpu_magic.data.arrays import device_dtype
from tpu_magic.fitting.on_jax.padding import ROWS, elements, has_rows, is_row_wise
from tpu_magic.fitting.on_jax.tracing import (
    Computation,
    Inputs,
    Results,
    computation_of,
    equations,
    inner_jaxprs,
)

Indices = frozenset[int]  # Among a step's weights.

# A front needs a program and a table of its own, so it must save this many multiplications a row,
# and this share of the step's.
MIN_WORK_A_ROW = 100_000
_MIN_SHARE = 0.1
_USUAL_ROWS = 32
_DRAWS = ("random_", "rng_", "threefry")


class StepPart(NamedTuple):
    """A computation that takes some of a step's weights, which are given by their places."""

    computation: Computation
    frozen: Sequence[int]  # Only read, so lanes can share them.
    moving: Sequence[int]


class Cut(NamedTuple):
    """The front's key is the same for any head, and in training as in validation."""

    front: StepPart  # From `x` to features, which each have a line for each row.
    constants: Sequence[int]  # The captured arrays and literals that the front takes, by place.
    rest: StepPart  # Its batch has the features in place of `x`.


def changed(step: Computation) -> list[int]:
    """The weights that the step does not hand back as they came."""
    pairs = enumerate(zip(step.inputs.weights, step.results.weights, strict=True))
    return [place for place, (old, new) in pairs if new is not old]


@lru_cache(MAX_CACHED)
def unused(step: Computation) -> Indices:
    """The weights that it neither reads nor changes, such as dropout's seeds in validation."""
    read = {variable for eqn in step.jaxpr.eqns for variable in _variables(eqn.invars)}
    unread = frozenset(p for p, weight in enumerate(step.inputs.weights) if weight not in read)
    return unread.difference(changed(step))


@lru_cache(MAX_CACHED)
def without(step: Computation, frozen: Indices) -> StepPart:
    """The whole step, with those weights passed apart from its state."""
    if not frozen:
        return StepPart(step, (), range(len(step.inputs.weights)))
    return _rest(step, frozen, step.inputs.batch[0])


@lru_cache(MAX_CACHED)
def cut(step: Computation, frozen: Indices) -> Cut | None:
    """For a step that was traced with `ROWS`. None unless its front saves enough."""
    if not frozen:
        return None
    eqns = _front(step, frozen, lambda eqn: _is_repeatable(eqn) and is_row_wise(eqn))
    features = _narrow_cut(step, eqns)
    eqns, _ = _needed(eqns, features)
    if not _is_much(step, eqns):
        return None
    # In the order of their use, since training and validation number their constants differently.
    constants = _in_order_of_use(eqns, [*step.captured, *step.literals])
    weights = _in_order_of_use(eqns, step.inputs.weights)
    inputs, results = Inputs(list(weights), [], [], (_x(step),)), Results(features, [], [])
    front = computation_of(step.jaxpr, eqns, list(constants), [], inputs, results)
    rest = _rest(step, frozen, tuple(features))
    return Cut(StepPart(front, list(weights.values()), ()), list(constants.values()), rest)


@lru_cache(MAX_CACHED)
def seeds_in_the_way(step: Computation, frozen: Indices) -> Indices:
    """The random generators without which the front would save much more."""
    if not frozen:
        return frozen
    weights = step.inputs.weights
    seeds = {place for place, weight in enumerate(weights) if weight.aval.dtype == np.uint32}
    front = set(map(id, _front(step, frozen, _is_repeatable)))
    wider = _front(step, frozen | seeds, lambda eqn: _is_repeatable(eqn, may_draw=True))
    lost = [eqn for eqn in wider if id(eqn) not in front and _work(eqn)]
    if not _is_much(step, lost):
        return frozenset()
    _, read = _needed(wider, [variable for eqn in lost for variable in eqn.outvars])
    return frozenset(place for place in seeds - frozen if weights[place] in read)


def _rest(step: Computation, frozen: Indices, x: Any) -> StepPart:
    """What the step computes from `x` on, which may be features."""
    weights = step.inputs.weights
    moving = [place for place in range(len(weights)) if place not in frozen]
    results = step.results._replace(weights=[step.results.weights[place] for place in moving])
    eqns, read = _needed(step.jaxpr.eqns, jax.tree.leaves(results), given=set(jax.tree.leaves(x)))
    places = [place for place in sorted(frozen) if weights[place] in read]
    inputs = step.inputs._replace(
        frozen=[weights[place] for place in places],
        weights=[weights[place] for place in moving],
        batch=(x, *step.inputs.batch[1:]),
    )
    rest = computation_of(step.jaxpr, eqns, step.captured, step.literals, inputs, results)
    return StepPart(rest, places, moving)


def _front(step: Computation, frozen: Collection[int], allows: Callable[[Any], bool]) -> list[Any]:
    """The allowed equations that compute on `x` with fixed values alone."""
    weights = (step.inputs.weights[place] for place in frozen)
    known, eqns = {*step.captured, *step.literals, *weights, *_x(step)}, []
    for eqn in step.jaxpr.eqns:
        if known.issuperset(_variables(eqn.invars)) and allows(eqn):
            known.update(eqn.outvars)
            eqns.append(eqn)
    return _needed(eqns, _of_rows(step, eqns))[0]


def _is_repeatable(eqn: Any, may_draw: bool = False) -> bool:
    inner = (each for jaxpr in inner_jaxprs(eqn) for each in equations(jaxpr))
    names = [each.primitive.name for each in (eqn, *inner)]
    draws = not may_draw and any(name.startswith(_DRAWS) for name in names)
    return not (eqn.effects or draws or any(name.endswith("callback") for name in names))


def _narrow_cut(step: Computation, eqns: list[Any]) -> list[Any]:
    """The features to keep. What is cheap and makes them no narrower is left to the rest."""
    in_order = _of_rows(step, eqns)
    of_rows, storable = set(in_order), set(filter(_is_storable, in_order))
    _, wanted = _needed(step.jaxpr.eqns, step.jaxpr.outvars, given=of_rows)
    wanted &= of_rows
    for eqn in reversed(eqns):
        outputs = wanted.intersection(eqn.outvars)
        inputs = of_rows.intersection(_variables(eqn.invars)) - wanted
        is_gain = _work(eqn) or _width(inputs) > _width(outputs) or not inputs <= storable
        if outputs and not (is_gain and outputs <= storable):
            wanted = (wanted - outputs) | inputs
    at_hand = wanted.intersection(_x(step))
    for eqn in eqns:  # Such as the normalised copy of a residual stream that is kept anyway.
        if not _work(eqn) and of_rows.intersection(_variables(eqn.invars)) <= at_hand:
            wanted.difference_update(eqn.outvars)
            at_hand.update(eqn.outvars)
        at_hand |= wanted.intersection(eqn.outvars)
    return [variable for variable in in_order if variable in wanted]


def _is_storable(variable: Any) -> bool:
    """Whether it could be a column of a table."""
    shape, dtype = variable.aval.shape, variable.aval.dtype
    has_lines = shape[:1] == (ROWS,) and not has_rows(shape[1:])
    return has_lines and np.can_cast(dtype, device_dtype(dtype))


def _x(step: Computation) -> list[Any]:
    return jax.tree.leaves(step.inputs.batch[0])


def _in_order_of_use(eqns: Iterable[Any], variables: Sequence[Any]) -> dict[Any, int]:
    """The variables that the equations read, each with its place among `variables`."""
    places = {variable: place for place, variable in enumerate(variables)}
    return {v: places[v] for eqn in eqns for v in _variables(eqn.invars) if v in places}


def _of_rows(step: Computation, eqns: Iterable[Any]) -> list[Any]:
    """`x`, and what these equations make of it, in order."""
    found = dict.fromkeys(_x(step))
    for eqn in eqns:
        if any(variable in found for variable in _variables(eqn.invars)):
            found |= dict.fromkeys(eqn.outvars)
    return list(found)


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
    return sum(elements(v.aval.shape, _USUAL_ROWS) * v.aval.dtype.itemsize for v in variables)


def _is_much(step: Computation, eqns: Iterable[Any]) -> bool:
    rows = elements(_x(step)[0].aval.shape[:1], _USUAL_ROWS)
    whole = sum(map(_work, step.jaxpr.eqns))
    return sum(map(_work, eqns)) >= max(MIN_WORK_A_ROW * rows, _MIN_SHARE * whole)


def _work(eqn: Any) -> int:
    """The multiplications of its products and convolutions, beside which the rest is cheap."""
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        terms = [eqn.invars[0].aval.shape[axis] for axis in summed]
    elif eqn.primitive.name == "conv_general_dilated":
        kernel, filters = eqn.invars[1].aval.shape, eqn.params["dimension_numbers"].rhs_spec[0]
        terms = [size for axis, size in enumerate(kernel) if axis != filters]
    else:
        inner = sum(_work(e) for jaxpr in inner_jaxprs(eqn) for e in jaxpr.eqns)
        return inner * elements((eqn.params.get("length", 1),), _USUAL_ROWS) if inner else 0
    return elements((*terms, *eqn.outvars[0].aval.shape), _USUAL_ROWS)
