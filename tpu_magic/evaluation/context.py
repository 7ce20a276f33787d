"""The state of one evaluation, and what its model function sees of it: `params` and `trial()`."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any, SupportsFloat

from tpu_magic.common.activity import reporting_to
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.patching import setting
from tpu_magic.evaluation.curves import Curve, Fit, Script, as_heard, as_numbers, has_diverged
from tpu_magic.evaluation.interrupts import raise_lost_interrupt
from tpu_magic.evaluation.runner import EpochEnded, Evaluation, Listener, ScoreReported, Setup


class TrialStopped(Exception):
    """Ends the model function of a trial that is pruned, or has diverged."""


@dataclass
class EvaluationContext:
    """What one call of the model function has done so far.

    Each evaluation has its own, also among those that train together. `Fits` and its `Watcher`
    fill it in, and `trial()` finds it through a context variable.
    """

    setup: Setup
    evaluation: Evaluation
    listener: Listener
    curves: list[Curve] = field(default_factory=list)
    calls: Script = field(default_factory=lambda: [Fit()])  # What it heard from Keras.
    last_curve: Curve | None = None  # The curve of the latest `fit`.
    validation: Mapping[str, Any] | None = None  # Its validation data, for `evaluate`.
    is_in_fit: bool = False
    reported: list[tuple[int, float]] = field(default_factory=list)
    is_hopeless: bool = False  # The pruner's word. It counts only if there is work left to spare.
    is_pruned: bool = False
    has_diverged: bool = False
    resumed_seconds: float = 0.0  # Of the epochs that were restored and not trained.

    @property
    def is_over(self) -> bool:
        return self.is_pruned or self.has_diverged

    def stop_if_over(self) -> None:
        self.is_pruned |= self.is_hopeless
        if self.is_over:
            raise TrialStopped

    @property
    def scripted(self) -> Fit | None:
        """In a refit, what the winner heard at this point."""
        script = self.evaluation.refit
        return script[len(self.calls) - 1] if script else None

    def add_epoch(self, curve: Curve, heard: Mapping[str, Any], left: int = 0) -> None:
        logs = as_numbers(heard)
        curve.fits[-1].epochs.append(as_heard(heard))
        curve.epochs.append(logs)
        curve.kept = logs
        self.has_diverged |= has_diverged(logs)
        self._tell(EpochEnded(curve.number, len(curve.epochs) - 1, logs, left))

    def add_score(self, step: int, value: float) -> None:
        self.reported.append((step, value))
        self._tell(ScoreReported(step, value))

    def _tell(self, event: EpochEnded | ScoreReported) -> None:
        self.is_hopeless |= self.listener(self.evaluation.key, event)
        raise_lost_interrupt()

    @contextmanager
    def entered(self) -> Iterator[None]:
        with setting(_current, self), reporting_to(partial(self.listener, self.evaluation.key)):
            yield


_current: ContextVar[EvaluationContext | None] = ContextVar("evaluation", default=None)


def _reading_one(method: Callable[..., Any]) -> Callable[..., Any]:
    def reading(self: "Params", name: Any, *default: Any) -> Any:
        self.unread.pop(name, None)
        return method(self, name, *default)

    return reading


def _reading_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def reading(self: "Params") -> Any:
        self.unread.clear()
        return method(self)

    return reading


class Params(dict[str, Any]):
    """The `params` of one evaluation, which notes the names that the function reads.

    With an `__iter__` of its own, `**params` and `dict(params)` go through these methods too.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unread = dict.fromkeys(dict.keys(self))

    __getitem__ = _reading_one(dict.__getitem__)
    get = _reading_one(dict.get)
    pop = _reading_one(dict.pop)
    setdefault = _reading_one(dict.setdefault)
    __iter__ = _reading_all(dict.__iter__)
    items = _reading_all(dict.items)
    values = _reading_all(dict.values)
    popitem = _reading_all(dict.popitem)

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored or copied one is a plain dict, which opens without tpu_magic."""
        return dict, (dict(self),)


class Trial:
    """What `trial()` gives.

    number: the trial's row in `ScanResult.data`.
    fold, repeat: which of the trial's evaluations this is, each from 0.
    """

    def __init__(self, context: EvaluationContext | None) -> None:
        self._context = context
        self.number = context.evaluation.trial if context else 0
        self.fold, self.repeat = context.evaluation.place if context else (0, 0)

    def __repr__(self) -> str:
        return f"<trial {self.number}, fold {self.fold}, repeat {self.repeat}>"

    @property
    def folder(self) -> Path:
        """A folder inside the run that no other trial, fold or repeat writes to."""
        folder = self._context.evaluation.folder if self._context else Path(_scratch().name)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def report(self, value: SupportsFloat, step: int) -> None:
        """Give the pruner a score of your own. If it prunes the trial, training ends here."""
        try:
            if isinstance(step, bool) or not isinstance(step, Integral) or step < 0:
                raise ValueError
            score = float(value)
        except (TypeError, ValueError):
            raise TpuMagicError(
                f"`report` got the value {value!r:.60} and the step {step!r:.60}. Pass one number, "
                "and a whole number from 0: `report(0.93, step=4)`."
            ) from None
        if self._context is not None:
            self._context.add_score(int(step), score)
            if not self._context.is_in_fit:  # A running fit ends with its epoch.
                self._context.stop_if_over()


def trial() -> Trial:
    """Inside a model function, the trial that it is called for.

    Outside a scan it is a stand-in with the number 0, a temporary folder, and a `report` that
    does nothing, so that the function can still be called by hand.
    """
    return Trial(_current.get())


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tpu_magic-trial-")
