"""One computation for batches of any length up to a width, so that they all share a program.

A step is traced once with `ROWS`, a symbol, as its batch size. The trace then shows each axis that
holds rows, and each use of their number. It is replayed on arrays of a fixed width, whose first
rows are the real ones:

- The number of rows becomes an input.
- An operation that sums over rows leaves the padding out. It selects and does not multiply, so
  not even a NaN there can reach a loss, a gradient, a metric or a batch's statistics.
- An operation that treats each row by itself stays as it is. So do random draws, because JAX's
  default generator gives an element a value that depends only on the key and on its place.

A step with any other operation on rows, such as sorting or reversing them, is not padded.
The same rules tell cutting.py which operations treat each row by itself.
"""

import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.extend import core

from tpu_magic.common.patching import wrapped
from tpu_magic.common.process import MAX_CACHED
from tpu_magic.fitting.on_jax.tracing import (
    Computation,
    computation_of,
    equations,
    inner_jaxprs,
    nested_as,
    shapes_in,
)
from tpu_magic.upstream.jax_internals import TRACER
from tpu_magic.upstream.names import is_tested

(ROWS,) = export.symbolic_shape("rows")

_COMMON_WIDTH = 64
_KNOW_SYMBOLS = {"jax", "keras", "keras_hub", "tpu_magic"}
_GO_BETWEENS = {"numpy", "optree", *sys.stdlib_module_names}  # They ask for whoever called them.
_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"})
_NAMES_OF_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp convert_element_type copy cos cosh digamma div eq erf erf_inv
    erfc exp exp2 expm1 floor ge gt integer_pow iota is_finite le lgamma log log1p logistic lt max
    min mul ne neg nextafter not one_minus_square or pow reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square squeeze stack
    sharding_constraint stop_gradient sub tan tanh transpose xor
"""
_ELEMENTWISE = frozenset(_NAMES_OF_ELEMENTWISE.split())  # They may also repeat or reorder axes.
# The parameter that names the axes along which each of these works.
_ALONG = {
    **dict.fromkeys(("argmax", "argmin"), "axes"),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    **dict.fromkeys(("split", "top_k", "unstack"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    "rev": "dimensions",
}
_WINDOWS = frozenset(
    {"reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add"}
)
# What each of these takes for nothing.
_NEUTRAL = {
    "reduce_sum": 0,
    "reduce_or": 0,
    "reduce_prod": 1,
    "reduce_and": 1,
    "reduce_max": -math.inf,
    "reduce_min": math.inf,
}


class NeedsItsSize(Exception):
    """The step must be traced and compiled for each batch size."""


class _Asked(BaseException):
    """It ends a trace past any `except Exception`, so that a user's `jax.jit` keeps none of it."""


@contextmanager
def size_unknown() -> Iterator[None]:
    """For tracing the user's code with `ROWS`. Raises if that code asks what the size is.

    `shape[0] == 32`, `isinstance(shape[0], int)` and a look-up in a dict would get a wrong answer.
    The other questions raise an error, which that code might catch.
    """
    size = type(ROWS)
    questions: list[tuple[type, str, Callable[..., bool]]] = [
        (size, "__eq__ __ne__", lambda _, other: type(other) is not size),
        (size, "__hash__ __int__ __lt__ __le__ __gt__ __ge__", lambda *_: True),
        (size, "__getattribute__", lambda _, name: name == "__class__"),
        (TRACER.get(), "__len__ __iter__", lambda array: has_rows(array.shape[:1])),
    ]
    askers = set()

    def noting(is_question: Callable[..., bool], original: Callable[..., Any]) -> Any:
        def method(*arguments: Any) -> Any:
            if is_question(*arguments) and (frame := inspect.currentframe()):
                frames = traceback.walk_stack(frame.f_back)
                names = (each.f_globals.get("__name__", "").split(".")[0] for each, _ in frames)
                asker = next(name for name in names if name not in _GO_BETWEENS)
                if asker not in _KNOW_SYMBOLS:
                    askers.add(asker)
                    raise _Asked
            return original(*arguments)

        return method

    with ExitStack() as stack, suppress(_Asked):
        for owner, methods, is_question in questions:
            for name in methods.split():
                stack.enter_context(wrapped(owner, name, functools.partial(noting, is_question)))
        yield
    if askers:
        raise NeedsItsSize


def padded(step: Computation, size: int, spare: float) -> Computation | None:
    """A step that was traced with `ROWS`, for up to `size` rows. Its batch ends with their number.

    A round width serves other sizes too, and is taken if it adds less than `spare` work. That
    depends on the call alone, because the width may change the last bit of a result.
    """
    if not is_tested("jax"):
        return None
    width = size
    if not (step.uses("scan") or step.uses("conv_general_dilated")):  # Their size hides their work.
        rounded = 1 << (size - 1).bit_length()
        widths = (max(rounded, _COMMON_WIDTH), rounded)
        width = next((w for w in widths if (w - size) * _work_for_a_row(step) < spare), size)
    return replayed(step, width, is_padded=True)


@functools.lru_cache(MAX_CACHED)
def replayed(step: Computation, width: int, *, is_padded: bool = False) -> Computation | None:
    """A step that was traced with `ROWS`, for that many rows. None if it needs a trace for them."""

    def function(*values: Any) -> list[Any]:
        length = values[-1] if is_padded else None
        return _Replay(width, length).jaxpr(step.jaxpr, values[: len(step.jaxpr.invars)])

    length = [jax.ShapeDtypeStruct((), np.int32)] if is_padded else []
    like = step.captured, step.literals, step.inputs._replace(batch=(*step.inputs.batch, *length))
    try:
        shapes = [_shape(width, variable.aval) for variable in step.jaxpr.invars]
        closed = jax.make_jaxpr(function)(*shapes, *length)
        source = closed.jaxpr
        if closed.consts or (not is_padded and any(map(_touches_rows, source.eqns))):
            return None
        results = nested_as(step.results, source.outvars)
        return computation_of(source, source.eqns, *nested_as(like, source.invars), results)
    except Exception:
        return None


def is_row_wise(eqn: Any) -> bool:
    """Whether each row gets the same results at any place in a batch, and among any others."""
    name = eqn.primitive.name
    if not _touches_rows(eqn):
        return True
    if name in _CALLS or (name == "scan" and not export.is_symbolic_dim(eqn.params["length"])):
        return all(is_row_wise(each) for inner in inner_jaxprs(eqn) for each in inner.eqns)
    if any(len(_row_axes(result)) != 1 for result in eqn.outvars):
        return False
    if name == "iota":
        return eqn.params["dimension"] not in _row_axes(eqn.outvars[0])
    try:
        summed = zip(eqn.invars, _summed_axes(eqn), strict=False)
    except NeedsItsSize:
        return False
    return all(_row_axes(atom).isdisjoint(axes) for atom, axes in summed)


def has_rows(shape: tuple[Any, ...]) -> bool:
    return type(ROWS) in map(type, shape)


def with_rows(rows: int, value: Any) -> Any:
    """Inside a trace, an array as one with `rows` for `ROWS`. Any other value stays as it is."""
    for axis, size in enumerate(getattr(value, "shape", ())):
        if export.is_symbolic_dim(size):
            value = jnp.take(value, np.arange(_sized(rows, size)), axis, mode="clip")
    return value


def elements(shape: tuple[Any, ...], rows: int) -> int:
    """Of that shape, with `rows` for `ROWS`. One that cannot be replayed counts for nothing."""
    try:
        return math.prod(_sized(rows, shape))
    except NeedsItsSize:
        return 0


@functools.lru_cache(MAX_CACHED)
def _work_for_a_row(step: Computation) -> int:
    return sum(
        max((elements(shape, 1) for shape in shapes_in(eqn) if has_rows(shape)), default=0)
        for eqn in equations(step.jaxpr)
        if eqn.primitive.name not in _CALLS
    )


class _Replay:
    """Runs a trace's equations inside another trace, on `width` rows. `length` of them count."""

    def __init__(self, width: int, length: jax.Array | None) -> None:
        self._width, self._is_padded = width, length is not None
        self._length = np.int32(width) if length is None else length

    def jaxpr(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        if isinstance(jaxpr, core.ClosedJaxpr) and jaxpr.consts:
            raise NeedsItsSize
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Iterable[Any]) -> list[Any]:
            return [a.val if isinstance(a, core.Literal) else values[a] for a in atoms]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                results = self._equation(eqn, read(eqn.invars))
            values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, eqn: Any, inputs: list[Any]) -> Any:
        name = eqn.primitive.name
        if name == "dim_as_value":
            return self._number(eqn.params["dim"]).astype(eqn.outvars[0].aval.dtype)
        if name in _CALLS:
            return self.jaxpr(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
        if not _touches_rows(eqn):
            return eqn.primitive.bind(*inputs, **eqn.params)
        if name == "scan":
            return self._scan(eqn, inputs)
        for place, axes in enumerate(_summed_axes(eqn) if self._is_padded else ()):
            for axis in _row_axes(eqn.invars[place]).intersection(axes):
                real = self._number(eqn.invars[place].aval.shape[axis])
                inputs[place] = _masked(inputs[place], axis, real, _NEUTRAL.get(name, 0))
        params = {key: _sized(self._width, value) for key, value in eqn.params.items()}
        return eqn.primitive.bind(*inputs, **params)

    def _number(self, size: Any) -> Any:
        """What a size really is. The count in a mean over pairs of rows is a square."""
        if not export.is_symbolic_dim(size):
            return size
        times = _times(size)
        return self._length if times == 1 else self._length * self._number(times)

    def _scan(self, eqn: Any, inputs: list[Any]) -> Any:
        params = eqn.params
        if export.is_symbolic_dim(params["length"]):
            raise NeedsItsSize
        inner = getattr(params["jaxpr"], "jaxpr", params["jaxpr"])
        carried = _unstacked(eqn.outvars, inner.outvars)
        fixed = _unstacked(eqn.invars, inner.invars) - carried

        def body(carry: list[Any], line: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.jaxpr(params["jaxpr"], [*inputs[:fixed], *carry, *line])
            return results[:carried], results[carried:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        first, lines = inputs[fixed : fixed + carried], inputs[fixed + carried :]
        return jax.lax.scan(body, first, lines, **options)


def _unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a loop's variables have no axis for its steps. Releases differ in saying so."""
    return sum(one.aval.ndim == other.aval.ndim for one, other in zip(outer, inner, strict=True))


def _summed_axes(eqn: Any) -> Sequence[Iterable[int]]:
    """For its first inputs, the axes that it sums over. Raises if it mixes rows in another way."""
    name, params = eqn.primitive.name, eqn.params
    if name in _NEUTRAL:
        return [params["axes"]]
    if name == "dot_general":
        return params["dimension_numbers"][0]
    if name == "conv_general_dilated":  # For a kernel's gradient, the rows are the features.
        images, kernel, _ = params["dimension_numbers"]
        fine = [{images[0]} if params["batch_group_count"] == 1 else set(), set()]
        if params["feature_group_count"] == 1:
            fine = [fine[0] | {images[1]}, {kernel[1]}]
        if all(_row_axes(atom) <= axes for atom, axes in zip(eqn.invars, fine, strict=True)):
            return [images[1:2], kernel[1:2]]
    elif name == "scatter-add":  # Such as an embedding's gradient.
        indexed = params["dimension_numbers"].scatter_dims_to_operand_dims
        rows = _row_axes(eqn.invars[0])
        if rows.isdisjoint(indexed) and len(rows) <= len(_row_axes(eqn.invars[2])):
            return [(), (), range(eqn.invars[2].aval.ndim)]
    elif _keeps_rows_apart(eqn):
        return []
    raise NeedsItsSize


def _keeps_rows_apart(eqn: Any) -> bool:
    name, params, result = eqn.primitive.name, eqn.params, eqn.outvars[0]
    if name in _ELEMENTWISE:
        return True
    operand = eqn.invars[0]
    rows = _row_axes(operand)
    if name in _ALONG:
        along = np.ravel(params.get(_ALONG[name], operand.aval.ndim - 1))
        return all(_row_axes(atom).isdisjoint(along) for atom in eqn.invars)
    if name in _WINDOWS:
        window = zip(
            params["window_dimensions"], params["window_strides"], params["padding"], strict=True
        )
        return all(each == (1, 1, (0, 0)) for axis, each in enumerate(window) if axis in rows)
    if name in ("slice", "dynamic_slice", "tile"):
        return all(operand.aval.shape[axis] == result.aval.shape[axis] for axis in rows)
    if name == "dynamic_update_slice":
        return all(operand.aval.shape[axis] == eqn.invars[1].aval.shape[axis] for axis in rows)
    if name == "pad":
        return rows == _row_axes(result) and not any(any(params["padding_config"][a]) for a in rows)
    if name == "gather":
        numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
        whole = {axis for axis in rows if sizes[axis] == operand.aval.shape[axis]}
        return rows <= whole | set(numbers.operand_batching_dims)
    if name == "reshape":
        return params["dimensions"] is None and _ahead_of_rows(operand) == _ahead_of_rows(result)
    if name == "random_bits":
        by_place = jax.config.jax_threefry_partitionable and str(operand.aval.dtype) == "key<fry>"
        return by_place and not operand.aval.shape and _ahead_of_rows(result) == 1
    return False


def _masked(array: Any, axis: int, real: jax.Array, neutral: float) -> jax.Array:
    if math.isinf(neutral) and not jnp.issubdtype(array.dtype, jnp.floating):
        raise NeedsItsSize
    counts = jax.lax.lt(jax.lax.broadcasted_iota(np.int32, array.shape, axis), real)
    return jax.lax.select(counts, array, jax.lax.full_like(array, neutral))


def _touches_rows(eqn: Any) -> bool:
    inner = (each for jaxpr in inner_jaxprs(eqn) for each in equations(jaxpr))
    return any(
        each.primitive.name == "dim_as_value" or any(map(_row_axes, (*each.invars, *each.outvars)))
        for each in (eqn, *inner)
    )


def _row_axes(atom: Any) -> set[int]:
    shape = getattr(atom.aval, "shape", ())
    return {axis for axis, size in enumerate(shape) if type(size) is type(ROWS)}


def _ahead_of_rows(atom: Any) -> int:
    """The product of the axes before that of the rows."""
    axes = _row_axes(atom)
    if len(axes) != 1:
        raise NeedsItsSize
    return math.prod(atom.aval.shape[: axes.pop()])


@functools.cache
def _times(size: Any) -> Any:
    """How many times `ROWS` the size is."""
    times, rest = divmod(size, ROWS)
    if rest != 0:
        raise NeedsItsSize
    return times


def _sized(width: int, value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_sized(width, item) for item in value)
    if type(value) is not type(ROWS):
        return value
    if export.is_symbolic_dim(times := _times(value)):
        raise NeedsItsSize  # Pairs of rows on one axis: the real ones would not come first.
    return width * times


def _shape(width: int, array: Any) -> jax.ShapeDtypeStruct:
    is_weak = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(_sized(width, array.shape), array.dtype, weak_type=is_weak)
