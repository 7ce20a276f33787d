"""How a caller, such as a scan, steers and times the `fit` calls of code that it does not own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

ExtraCallbacks = Callable[[Any, Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class RunningFit:
    """What the extra callbacks may ask of the `fit` call that they are in."""

    # One more validation pass, unseen by the callbacks, as {"val_loss": ...}. Empty without data.
    validate: Callable[[], dict[str, Any]]
    feeds: Mapping[Any, Any]  # By phase. A model that validates for itself has none for "test".
    validation: Mapping[str, Any] | None  # The validation data, as arguments of `evaluate`.
    is_nested: bool = False  # Whether a callback of another `fit` made this call.


@dataclass
class FitContext:
    """Settings for the `fit` calls of a block, and their totals."""

    fast: bool = True
    # Given the model and the user's callbacks, returns all the callbacks to run.
    all_callbacks: ExtraCallbacks | None = None
    # Told of each hooked call before it runs: the method's name, the model and the arguments.
    on_call: Callable[[str, Any, Sequence[Any], Mapping[str, Any]], None] | None = None
    # Given the logs of an `evaluate` that no `fit` made, returns those that its caller gets.
    on_scores: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    is_quiet: bool = False  # Whether Keras's default `verbose` prints nothing.
    heading: str = ""  # A line to print before the first call that is verbose all the same.
    trains_on_all: bool = False  # `validation_split` then holds no rows back.
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    # Why a call took the ordinary path. None while every call took the fast one.
    ordinary_reason: str | None = None
    current: RunningFit | None = None


_current: ContextVar[FitContext | None] = ContextVar("context", default=None)


@contextmanager
def fit_context(
    *, fast: bool = True, all_callbacks: ExtraCallbacks | None = None
) -> Iterator[FitContext]:
    """Apply the settings to each hooked `fit` call of this block, and yield their totals."""
    context = FitContext(fast, all_callbacks)
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


def current_context() -> FitContext:
    return _current.get() or FitContext()
