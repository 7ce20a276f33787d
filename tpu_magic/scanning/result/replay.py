"""Calling the model function again for one evaluation, and leaving it before it trains.

That gives what no file holds: the layers and lambdas that the function defines, and the data as it
prepares them.
"""

import functools
import inspect
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import keras

from tpu_magic.backends.settings import Settings, seeded
from tpu_magic.common.patching import patched
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.evaluation.isolation import SharedData, SharedKeras
from tpu_magic.evaluation.runner import Evaluation, Setup
from tpu_magic.evaluation.scoring import Returned
from tpu_magic.evaluation.snapshots import own_copy
from tpu_magic.fitting.engine import overrides
from tpu_magic.identity.reach import reach

T = TypeVar("T")
TRAINING = ("fit", "train_on_batch")


@dataclass(frozen=True)
class Stop:
    """A model whose `method` the function is about to call, or else one that it returns."""

    model: Any
    method: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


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
    split: int

    @functools.cached_property
    def data(self) -> Arguments:
        return self.setup.splits.arguments(self.split)

    def until(
        self,
        look: Callable[[Stop], T | None],
        methods: Collection[str],
        data: Arguments | None = None,
    ) -> T | None:
        """The first answer of `look`. While it gives None, the function goes on, and trains."""
        with ExitStack() as stack:
            lent = stack.enter_context(SharedData().lent(data or self.data))
            stack.callback(SharedKeras(reach(self.setup.model, self.params)).restore)
            stack.enter_context(Settings.current().applied())
            stack.enter_context(seeded(self.seed))
            # `trial()` is the evaluation's own, but for its folder, whose files must stay.
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tpu_magic-")))
            stack.enter_context(self._context(scratch).entered())
            stack.enter_context(_stopping(methods, look))
            try:
                returned = self.setup.model(*lent, own_copy(self.params))
            except _Leave as leave:
                (answer,) = leave.args
            else:
                answer = look(Stop(Returned.read(returned, self.setup.metric).model))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _context(self, folder: Path) -> EvaluationContext:
        evaluation = Evaluation(
            key=0,
            trial=self.row,
            fold=self.fold,
            repeat=self.repeat,
            split=self.split,
            params=self.params,
            seed=self.seed,
            folder=folder,
            progress_folder=folder,
        )
        return EvaluationContext(self.setup, evaluation, lambda key, event: False)


@contextmanager
def _stopping(methods: Collection[str], look: Callable[[Stop], Any]) -> Iterator[None]:
    """Show `look` this thread's calls of those methods, but not the calls that they make."""
    watched = {threading.get_ident()}

    def call(name: str, method: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (thread := threading.get_ident()) not in watched:
            return method(model, *args, **kwargs)
        watched.remove(thread)
        try:
            named = inspect.signature(method).bind(model, *args, **kwargs).arguments
            first = {"x": args[0]} if args else {}  # Whatever a model's own method calls it.
            try:
                answer = look(Stop(model, name, first | named | kwargs))
            except Exception as error:
                answer = error
            if answer is not None:
                raise _Leave(answer)
            return method(model, *args, **kwargs)
        finally:
            watched.add(thread)

    def attribute(model: Any, name: str) -> Any:
        """A model with its own `predict` prepares rows itself, and Keras's methods get those."""
        found = object.__getattribute__(model, name)
        if name in methods and inspect.ismethod(found) and overrides(model, "predict"):
            return functools.partial(call, name, found.__func__, found.__self__)
        return found

    def stopping(name: str) -> Callable[..., Any]:
        method = getattr(keras.Model, name)
        return functools.wraps(method)(lambda *args, **kwargs: call(name, method, *args, **kwargs))

    with ExitStack() as stack:
        for name in methods:
            stack.enter_context(patched(keras.Model, name, stopping(name)))
        stack.enter_context(patched(keras.Model, "__getattribute__", attribute))
        yield
