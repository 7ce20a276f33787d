"""How a caller, such as a scan, steers and hears the `fit` calls of code that it does not own."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tpu_magic.common.notices import inform
from tpu_magic.common.patching import setting

if TYPE_CHECKING:
    from keras import Model
    from keras.callbacks import Callback

    from tpu_magic.data.batches import Batches

FEWEST_SECONDS = 10.0
# Some reading overlaps with the devices' work, so a smaller share may cost nothing.
_SMALLEST_SHARE = 0.6


class ReadingClock:
    """The time that a scan, or a `fit` outside one, has spent in the user's streams."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds = 0.0
        self._has_spoken = False

    def add(self, seconds: float) -> None:
        self._seconds += seconds
        share = self._seconds / (time.perf_counter() - self._started)
        if self._has_spoken or self._seconds < FEWEST_SECONDS or share < _SMALLEST_SHARE:
            return
        self._has_spoken = True
        inform(
            f"Training waits for its data {share:.0%} of the time. In tf.data, put `.cache()` "
            "after decoding, and give `map` `num_parallel_calls=tf.data.AUTOTUNE`. Give a "
            "PyDataset or a loader more workers. Or pass arrays, if the rows fit in memory."
        )


@dataclass(frozen=True)
class RunningFit:
    """A `fit` call that has read its data and built its model, and is about to train."""

    model: "Model"
    callbacks: list["Callback"]  # The user's own.
    # One more validation pass, unseen by the callbacks, as {"val_loss": ...}. Empty without data.
    validate: Callable[[], dict[str, Any]]
    # By phase. A model that validates for itself has none for "test".
    feeds: Mapping[Any, "Batches"]
    validation: Mapping[str, Any] | None  # The validation data, as arguments of `evaluate`.


class FitObserver:
    """All that a caller hears of the hooked methods of models. This one changes nothing.

    A subclass overrides what it needs. To log every epoch of whatever a function trains:

        class Logging(FitObserver):
            def running(self, fit):
                return nullcontext([*fit.callbacks, CSVLogger("log.csv", append=True)])

        with fit_context(observer=Logging()):
            function()
    """

    def on_call(self, method: str, model: "Model", arguments: Mapping[str, Any]) -> None:
        """Before `fit`, `evaluate`, `predict` or a `*_on_batch`, with its arguments by name."""

    def running(self, fit: RunningFit) -> AbstractContextManager[list["Callback"]]:
        """The block in which a `fit` trains. It yields all the callbacks to run."""
        return nullcontext(fit.callbacks)

    def on_scores(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Given the logs of an `evaluate` that no `fit` made, those that its caller gets."""
        return logs


@dataclass
class FitContext:
    """Settings for the `fit` calls of a block, and their totals."""

    fast: bool = True
    observer: FitObserver = field(default_factory=FitObserver)
    is_quiet: bool = False  # Whether Keras's default `verbose` prints nothing.
    heading: str = ""  # A line to print before the first call that is verbose all the same.
    trains_on_all: bool = False  # `validation_split` then holds no rows back.
    reading: ReadingClock = field(default_factory=ReadingClock)
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    # Why a call took the ordinary path. None while every call took the fast one.
    ordinary_reason: str | None = None


_current: ContextVar[FitContext | None] = ContextVar("context", default=None)


def fit_context(**settings: Any) -> AbstractContextManager[FitContext]:
    """Apply those fields of `FitContext` to each hooked call of this block, and yield it."""
    return setting(_current, FitContext(**settings))


def current_context() -> FitContext:
    return _current.get() or FitContext()
