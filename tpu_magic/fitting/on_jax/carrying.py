"""Carrying the variables that a step uses and its model does not list: its *outside* variables.

Such are a stateful RNN's state, and a variable that a loss reads. Keras on JAX takes them for
constants and drops what is assigned to them. On TensorFlow they count, and here they do too.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import keras

from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.common.patching import wrapped
from tpu_magic.fitting.on_jax.state import Placement, State, Variables
from tpu_magic.upstream.jax_internals import without_gradient
from tpu_magic.upstream.keras_variables import set_values, stateless_scope, values_of

T = TypeVar("T")

_running: ContextVar["_Run | None"] = ContextVar("running step", default=None)
_threads: list[int] = []  # One entry for each open scope.


class _Discovery(BaseException):
    """It ends a trace that has met new outside variables, past any `except Exception`."""


def discovering(outside: list[Any], trace: Callable[[], T]) -> T:
    """Call `trace`, and again if that has added to `outside`."""
    try:
        return trace()
    except _Discovery:
        pass
    try:
        return discovering(outside, trace)
    except (TypeError, RuntimeError, jax.errors.UnexpectedTracerError) as error:
        if isinstance(error, jax.errors.JaxRuntimeError):
            raise
        names = ", ".join(f"`{variable.path}`" for variable in outside[:3])
        raise TpuMagicError(
            f"The model's step uses a variable that is not among its weights ({names}) in a way "
            "that cannot follow its changes. Compute on it with `keras.ops`, not with NumPy or "
            "`float`, and assign to it outside any loop. If it never changes, use an array in its "
            f"place. ({first_cause(error)[:200]})"
        ) from error


def traced_step(
    model: Any, phase: str, outside: list[Any], state: State, values: list[Any], batch: Any
) -> tuple[Any, State, list[Any]]:
    """The model's step, for a trace under `discovering`. It also carries `outside`'s `values`."""
    run = _Run(model, phase, outside)
    # The model's own too: Keras hides the weights and the optimizer from a metric.
    variables = [*Variables.of(model, phase), *outside]
    run.values = dict(zip(map(id, variables), jax.tree.leaves((state, values)), strict=True))
    result, state = run.step(state, batch)
    if len(outside) > len(values):
        raise _Discovery
    return result, state, [run.values[id(variable)] for variable in outside]


def apart_from(arrays: Any, outside: Sequence[Any]) -> list[Any]:
    """Their arrays, none of which a step that deletes `arrays` takes along.

    After `target.assign(weight)`, both variables hold one array.
    """
    doomed = set(map(id, jax.tree.leaves(arrays))) if outside else set()
    own = [jax.device_put(a, may_alias=False) if id(a) in doomed else a for a in values_of(outside)]
    set_values(outside, own)
    return own


class _Run:
    """One run of a step. It answers for each variable that no `StatelessScope` has been given."""

    def __init__(self, model: Any, phase: str, outside: list[Any]) -> None:
        self._model, self._phase, self._outside = model, phase, outside
        self.inside = {id(variable): variable for variable in Variables.of(model, phase)}
        self.values: dict[int, Any] = {}

    def step(self, state: Sequence[Any], batch: Any) -> tuple[Any, State]:
        with ExitStack() as stack:
            for name, wrap in (("__init__", _making), ("value", _reading), ("assign", _assigning)):
                stack.enter_context(wrapped(keras.Variable, name, wrap))
            stack.callback(_running.reset, _running.set(self))
            step = getattr(self._model, f"{self._phase}_step")
            result, after = step(tuple(map(list, state)), batch)
        return result, (state[0], after) if self._phase == "predict" else after

    def answers_for(self, variable: Any) -> bool:
        scope = stateless_scope()
        if scope is not None and scope.get_current_value(variable) is not None:
            return False
        if id(variable) not in self.inside and id(variable) not in self.values:
            self._outside.append(variable)
            (self.values[id(variable)],) = values_of([variable])
        return id(variable) in self.values


def _making(original: Callable[..., None]) -> Callable[..., None]:
    def make(variable: Any, *arguments: Any, **options: Any) -> None:
        if run := _running.get():  # What a step makes does not outlast it.
            run.inside[id(variable)] = variable
        original(variable, *arguments, **options)

    return make


def _reading(original: Any) -> property:
    def read(variable: Any) -> Any:
        run = _running.get()
        if run is None or not run.answers_for(variable):
            return original.fget(variable)
        with keras.StatelessScope(initialize_variables=False) as scope:  # Keras may cast it.
            scope.add_update((variable, run.values[id(variable)]))
            return original.fget(variable)

    return property(read)


def _assigning(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def assign(variable: Any, value: Any) -> Any:
        run, scope = _running.get(), stateless_scope()
        # A scope inside the step's own is meant to discard, and does so on TensorFlow too.
        if run is None or (scope and scope.original_scope) or not run.answers_for(variable):
            return original(variable, value)
        if id(variable) in run.inside:  # The step itself says what becomes of it.
            if scope is None:
                del run.values[id(variable)]
            return original(variable, value)
        value = keras.ops.convert_to_tensor(value, variable.dtype)
        with keras.StatelessScope(initialize_variables=False):  # Only for Keras's checks.
            original(variable, value)
        run.values[id(variable)] = without_gradient(value)
        return value

    return assign


@contextmanager
def in_step_functions() -> Iterator[None]:
    """In this thread, let the ordinary path and `train_on_batch` carry outside variables too."""
    with ExitStack() as stack:
        for phase in () if keras.config.is_nnx_enabled() else ("train", "test", "predict"):
            wrap = functools.partial(_making_function, phase)
            stack.enter_context(wrapped(keras.Model, f"make_{phase}_function", wrap))
        _threads.append(threading.get_ident())
        stack.callback(_threads.remove, threading.get_ident())
        yield


def _making_function(phase: str, original: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(original)
    def make(model: Any, force: bool = False) -> None:
        original(model, force)
        function = getattr(model, f"{phase}_function")
        is_of_keras = str(getattr(function, "__module__", "")).startswith("keras.")
        if is_of_keras and not isinstance(function, _StepFunction):
            setattr(model, f"{phase}_function", _StepFunction(model, phase, function))

    return make


class _StepFunction:
    """Stands in for a model's `train_function` or its like, which it leaves to other cells."""

    def __init__(self, model: Any, phase: str, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._model, self._phase, self._original = model, phase, original
        self._outside: list[Any] = []
        options: dict[str, Any] = {}
        if everywhere := Placement().replicated:
            options["out_shardings"] = (None, everywhere, everywhere)
        self._compiled = jax.jit(self._traced, donate_argnums=0, **options)

    def __call__(self, state: State, batches: Iterator[Any]) -> tuple[Any, State]:
        if threading.get_ident() not in _threads:
            return self._original(state, batches)
        model, batch, outside = self._model, next(batches), self._outside
        if model.run_eagerly or not model.jit_compile or jax.config.jax_disable_jit:
            outside = []  # Without a trace, they need not be known beforehand.
            run = _Run(model, self._phase, outside)
            result, state = run.step(state, batch)
            changed = {place: run.values[id(variable)] for place, variable in enumerate(outside)}
        else:
            result, state, changed = discovering(
                outside, lambda: self._compiled(state, apart_from(state, outside), batch)
            )
        for place, value in changed.items():
            outside[place].assign(value)
        return result, state

    def _traced(self, state: State, values: list[Any], batch: Any) -> Any:
        outside = self._outside
        result, state, after = traced_step(self._model, self._phase, outside, state, values, batch)
        changed = {place: new for place, new in enumerate(after) if new is not values[place]}
        return result, tuple(state), changed
