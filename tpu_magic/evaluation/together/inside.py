"""What happens inside an evaluation's greenlet: where it pauses, and where it must not."""

import ast
import functools
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

import jax
import keras

from tpu_magic.common.notices import muted
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.progress.files import ProgressFolder
from tpu_magic.evaluation.runner import Event, Listener, Outcome
from tpu_magic.evaluation.together.effects import EffectGuard
from tpu_magic.evaluation.together.flight import Flight
from tpu_magic.evaluation.together.scheduler import Scheduler
from tpu_magic.evaluation.together.task import AwaitsPass, AwaitsTurn, Task
from tpu_magic.fitting.callbacks import runs_users_code
from tpu_magic.fitting.engine import Logs
from tpu_magic.fitting.on_jax.requests import Request, gatherer
from tpu_magic.fitting.on_jax.widths import obstacle
from tpu_magic.identity.provenance import is_users_file

# `with` blocks that hold nothing, or only what each evaluation has to itself.
_HARMLESS_BLOCKS = frozenset(
    {"TemporaryDirectory", "NamedTemporaryFile", "open", "nullcontext", "suppress"}
    | {"catch_warnings", "redirect_stdout", "redirect_stderr"}
    | {"scope", "name_scope", "custom_object_scope", "CustomObjectScope"}
)


@dataclass(frozen=True)
class Surroundings:
    """What all the evaluations of a runner are in."""

    evaluator: Evaluator
    listener: Listener
    flight: Flight
    scheduler: Scheduler
    effects: EffectGuard | None  # None where the user has said that they share nothing.
    jax_options: dict[str, Any]

    def changed_options(self) -> list[str]:
        now = jax.config.values
        return [name for name, value in self.jax_options.items() if now[name] != value]


class Inside(keras.callbacks.Callback):
    """Runs one task, and follows each of its fits as the last callback."""

    def __init__(self, task: Task, around: Surroundings) -> None:
        super().__init__()
        self._task, self._around, self._flight = task, around, around.flight
        self._is_in_fit = self._has_own_callbacks = self._asked_in_epoch = self._is_quiet = False

    def run(self, *, may_pause: bool) -> Outcome:
        task, flight = self._task, self._flight
        if may_pause:
            gatherer.set(self._gather)
        store = _TellingFolder(task.evaluation.progress_folder, self._cannot_be_saved)
        # A younger one may start again. Its output is then dropped, but would count as said.
        with nullcontext() if flight.is_oldest(task) else muted():
            outcome = self._around.evaluator.run(
                task.evaluation, self._tell, self._fit_begins, store
            )
        if reason := self._changed_option():
            flight.separate(reason)
        flight.obstacle = flight.obstacle or outcome.result.ordinary_reason or ""
        return outcome

    def set_model(self, model: Any) -> None:
        """It outlives the function's models, and must not keep them from being freed."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._asked_in_epoch:  # The ordinary path would keep the older ones waiting.
            self._wait(AwaitsTurn())
        self._asked_in_epoch = False

    def on_train_end(self, logs: Any = None) -> None:
        self._is_in_fit = self._is_quiet = False

    def _fit_begins(self, model: Any, callbacks: Sequence[Any]) -> list[Any]:
        self._is_in_fit, self._is_quiet = True, False
        self._has_own_callbacks = any(map(runs_users_code, callbacks))
        self._flight.in_lanes.setdefault(self._task.evaluation.key, False)
        if self._around.effects:
            self._around.effects.fit_begins(callbacks)
        return [self]

    def _gather(self, request: Request) -> Logs | None:
        """Pause until the pass has run with others, or return None if it is to run alone."""
        task, flight, scheduler = self._task, self._flight, self._around.scheduler
        self._asked_in_epoch |= request.phase == "train"
        if reason := flight.reason or obstacle(request):
            flight.obstacle = flight.obstacle or reason
            return self._wait(AwaitsTurn())
        widths = scheduler.widths_for(task, request)
        if widths.most == 1:
            flight.obstacle = flight.obstacle or widths.reason
            return self._wait(AwaitsTurn(widths))
        logs = self._wait(AwaitsPass(request, widths, self._is_quiet))
        if request.phase == "train":
            flight.programs.add(widths)
            key = task.evaluation.key
            flight.in_lanes[key] = flight.in_lanes.get(key, False) or logs is not None
        if logs is not None and request.progress:
            steps = sum(len(call.rows) for call in request.calls if call.rows is not None)
            request.progress(steps - 1, logs)
        self._is_quiet = self._is_in_fit and request.is_stock and not self._has_own_callbacks
        return logs

    def _wait(self, state: AwaitsPass | AwaitsTurn) -> Logs | None:
        """The only place where an evaluation pauses."""
        task, flight = self._task, self._flight
        task.stop_if_unwinding()
        was_quiet, self._is_quiet = self._is_quiet, False
        if isinstance(state, AwaitsTurn) and next(flight.live()) is task:
            return None
        if not was_quiet and (reason := self._reason_not_to_pause(state)):
            flight.separate(reason)
            return None
        return task.pause(state, is_in_fit=self._is_in_fit)

    def _reason_not_to_pause(self, state: AwaitsPass | AwaitsTurn) -> str | None:
        """What the others would meet, and could not be kept from."""
        if reason := self._changed_option():
            return reason
        trained = state.request.changing() if isinstance(state, AwaitsPass) else ()
        if name := self._around.evaluator.shared_models.changed_by(trained):
            return f"they change `{name}`"
        # It may hold a lock, or a setting that the blocks would put back in the wrong order.
        if self._around.effects and (block := next(_open_blocks(), None)):
            return f"they train inside `with {block}`"
        return None

    def _changed_option(self) -> str | None:
        options = self._around.changed_options()
        return f"they set JAX's option `{options[0]}`" if options else None

    def _cannot_be_saved(self, reason: str) -> None:
        if self._around.effects:
            self._flight.take_turns(f"an interrupt would lose all that train together: {reason}")

    def _tell(self, key: int, event: Event) -> bool:
        self._task.stop_if_unwinding()
        return self._around.listener(key, event)


class _TellingFolder(ProgressFolder):
    """It tells when an evaluation stores why it has no state to go on from."""

    def __init__(self, path: Path, tell: Callable[[str], None]) -> None:
        super().__init__(path)
        self._tell = tell

    def write(self, name: str, content: bytes) -> None:
        if name == "reason.txt":
            self._tell(content.decode())
        super().write(name, content)


def _open_blocks() -> Iterator[str]:
    """The `with` blocks that the user's code is in."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        yield from (text for lines, text in _blocks_of(frame.f_code) if line in lines)


@functools.lru_cache(1024)
def _blocks_of(code: CodeType) -> list[tuple[range, str]]:
    try:
        source = linecache.getlines(code.co_filename) if is_users_file(code.co_filename) else []
        nodes = ast.walk(ast.parse("".join(source)))
    except SyntaxError:
        return []
    blocks = []
    for node in nodes:
        if isinstance(node, ast.With) and node.lineno > code.co_firstlineno:
            lines = range(node.body[0].lineno, (node.end_lineno or 0) + 1)
            for item in node.items:
                name = ast.unparse(getattr(item.context_expr, "func", item.context_expr))
                if name.rpartition(".")[2] not in _HARMLESS_BLOCKS:
                    blocks.append((lines, name))
    return blocks
