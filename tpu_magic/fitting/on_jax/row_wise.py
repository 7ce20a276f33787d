"""Which equations treat each row of a batch by itself, told from traces at two batch sizes.

Side by side, two traces show which axes hold the rows. An equation that loses that axis, doubles
it or runs along it mixes the rows. One that only moves them about passes here, so whoever relies
on the answer must also try some rows among other neighbours.
"""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from jax.extend import core

from tpu_magic.fitting.on_jax.tracing import hashable, parameters


class RowWise(NamedTuple):
    """An equation that keeps the rows apart."""

    description: Hashable  # The same for any batch size. It leaves out where its inputs come from.
    leads: tuple[bool, ...]  # For each output, whether its first axis is that of the rows.


class _Mixes(Exception):
    """The equation mixes rows, or depends on the batch size in more than its shapes."""


def row_wise(
    eqns: Sequence[Any], size: int, others: Sequence[Any], other_size: int
) -> list[RowWise | None]:
    """For each of `eqns`, given the same code's equations for batches of another size."""
    pair = _Pair(size, other_size)
    verdicts: list[RowWise | None] = [None] * len(eqns)
    lines = zip(eqns, wiring(eqns), others, wiring(others), strict=False)
    for place, (eqn, wires, other, other_wires) in enumerate(lines):
        try:
            description = pair.equation(eqn, other)
        except _Mixes:
            continue
        if wires == other_wires:
            shapes = map(pair.shape, eqn.outvars, other.outvars)
            leads = tuple(_rows_axes(shape) == [0] and shape[0] == _Rows(1) for shape in shapes)
            verdicts[place] = RowWise(description, leads)
    return verdicts


def wiring(eqns: Sequence[Any], inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> Any:
    """The variables of each equation by number, and last those of `outputs`."""
    numbers = {variable: place for place, variable in enumerate(inputs)}

    def numbered(atoms: Sequence[Any]) -> tuple[int | None, ...]:
        return tuple(
            None if isinstance(atom, core.Literal) else numbers.setdefault(atom, len(numbers))
            for atom in atoms
        )

    return (*(numbered([*eqn.invars, *eqn.outvars]) for eqn in eqns), numbered(outputs))


class _Rows(NamedTuple):
    """A number that is this many times the batch size."""

    times: Fraction | int


class _Pair:
    """Each method describes the same thing in both traces as one, or raises `_Mixes`."""

    def __init__(self, size: int, other_size: int) -> None:
        self._size, self._other_size = size, other_size

    def equation(self, one: Any, other: Any) -> Hashable:
        name = self._same(one.primitive, other.primitive), self._same(one.ctx, other.ctx)
        inputs = tuple(self._atom(*atoms) for atoms in _zipped(one.invars, other.invars))
        outputs = tuple(self._atom(*atoms) for atoms in _zipped(one.outvars, other.outvars))
        if any(_rows_axes(shape) for shape, _ in (*inputs, *outputs)):
            along = one.params.get("axis", one.params.get("dimension"))  # As of cumsum or sort.
            if any(len(axes := _rows_axes(shape)) != 1 or axes == [along] for shape, _ in outputs):
                raise _Mixes
        return name, inputs, outputs, self._value(parameters(one), parameters(other))

    def shape(self, one: Any, other: Any) -> tuple[Any, ...]:
        return tuple(self._value(*sizes) for sizes in _zipped(one.aval.shape, other.aval.shape))

    def _atom(self, one: Any, other: Any) -> tuple[tuple[Any, ...], Hashable]:
        kinds = ((a.aval.dtype, hashable(getattr(a, "val", None))) for a in (one, other))
        return self.shape(one, other), self._same(*kinds)

    def _jaxpr(self, one: Any, other: Any) -> Hashable:
        wires = (wiring(j.eqns, [*j.constvars, *j.invars], j.outvars) for j in (one, other))
        eqns = tuple(self.equation(*eqns) for eqns in _zipped(one.eqns, other.eqns))
        outputs = tuple(self._atom(*atoms) for atoms in _zipped(one.outvars, other.outvars))
        return self._same(*wires), eqns, outputs

    def _value(self, one: Any, other: Any) -> Hashable:
        kind = self._same(type(one), type(other))
        if isinstance(one, core.ClosedJaxpr):
            constants = self._same(hashable(list(one.consts)), hashable(list(other.consts)))
            return self._jaxpr(one.jaxpr, other.jaxpr), constants
        if isinstance(one, core.Jaxpr):
            return self._jaxpr(one, other)
        if isinstance(one, dict):
            return self._value(list(one.items()), list(other.items()))
        if isinstance(one, list | tuple):
            return kind, *(self._value(*items) for items in _zipped(one, other))
        if kind is int and one != other and one * self._other_size == other * self._size:
            return _Rows(Fraction(one, self._size))
        return self._same(hashable(one), hashable(other))

    def _same(self, one: Any, other: Any) -> Any:
        if one != other:
            raise _Mixes
        return one


def _zipped(one: Sequence[Any], other: Sequence[Any]) -> Any:
    if len(one) != len(other):
        raise _Mixes
    return zip(one, other, strict=True)


def _rows_axes(shape: tuple[Any, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, _Rows)]
