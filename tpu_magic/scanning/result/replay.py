"""Calling the model function again for one evaluation, and leaving it before it trains.

That gives what no file holds: the layers and lambdas that the function defines, and the data as it
prepares them.
"""

import functools
import inspect
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import keras

from tpu_magic.backends.seeding import seeded
from tpu_magic.backends.settings import Settings
from tpu_magic.common.patching import patched
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.isolation.copying import own_copy
from tpu_magic.evaluation.isolation.shared_models import SharedModels
from tpu_magic.evaluation.runner import Evaluation, Setup
from tpu_magic.identity.reach import reach
from tpu_magic.search.talos_adapter import unpack_return

T = TypeVar("T")


@dataclass(frozen=True)
class Stop:
    """A model that the function is about to train with `arguments`, or else returns."""

    model: Any
    arguments: dict[str, Any] | None = None


class _Leave(BaseException):
    """Carries an answer or an error out of the function, past any `except Exception` in it."""


@dataclass(frozen=True)
class Replay:
    setup: Setup
    params: dict[str, Any]
    seed: int
    row: int
    fold: int
    repeat: int

    @functools.cached_property
    def data(self) -> Arguments:
        return self.setup.splits.arguments(self.fold)

    def shared(self) -> list[tuple[str, Any]]:
        """What the function can reach of the notebook. Its models are put back after a replay."""
        return reach(self.setup.model, self.params).objects

    def until(self, look: Callable[[Stop], T | None]) -> T | None:
        """The first answer of `look`. While it gives None, the function goes on, and trains."""
        with ExitStack() as stack:
            stack.callback(SharedModels(self.shared()).restore)
            stack.enter_context(Settings.current().applied())
            stack.enter_context(seeded(self.seed))
            # `trial()` is the evaluation's own, but for its folder, whose files must stay.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tpu_magic-")))
            stack.enter_context(self._context(scratch).entered())
            for name in ("fit", "train_on_batch"):
                method = _stopping(getattr(keras.Model, name), look)
                stack.enter_context(patched(keras.Model, name, method))
            try:
                returned = self.setup.model(*self.data, own_copy(self.params))
            except _Leave as leave:
                (answer,) = leave.args
            else:
                answer = look(Stop(unpack_return(returned)[2]))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _context(self, folder: Path) -> EvaluationContext:
        evaluation = Evaluation(
            key=0,
            trial=self.row,
            fold=self.fold,
            repeat=self.repeat,
            params=self.params,
            seed=self.seed,
            folder=folder,
            progress_folder=folder,
        )
        return EvaluationContext(self.setup, evaluation, lambda key, event: False)


def _stopping(method: Callable[..., Any], look: Callable[[Stop], Any]) -> Callable[..., Any]:
    """`method`, which first shows `look` each model that this thread has not yet shown it."""
    thread = threading.get_ident()
    shown: list[Any] = []

    @functools.wraps(method)
    def stopping(model: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not any(model is other for other in shown):
            shown.append(model)
            arguments = inspect.signature(method).bind(model, *args, **kwargs).arguments
            try:
                answer = look(Stop(model, arguments))
            except Exception as error:
                answer = error
            if answer is not None:
                raise _Leave(answer)
        return method(model, *args, **kwargs)

    return stopping
