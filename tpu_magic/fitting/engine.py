"""What the loops need from a backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.table import Batch
from tpu_magic.fitting.feeds import Feed

Phase = Literal["train", "test"]
Logs = dict[str, Any]
Progress = Callable[[int, Logs], None]  # Told the last finished step, and its logs.

# A call cannot be interrupted and moves no progress bar, so a long epoch takes several.
MAX_STEPS_IN_A_CALL = 256


@dataclass(frozen=True)
class Devices:
    strategy: Any
    remote: bool

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)


class CompiledPasses(Protocol):
    """The fast path: whole passes over the data, from programs that outlive the model."""

    @property
    def compile_seconds(self) -> float: ...

    def prepare(self, feeds: dict[Phase, Feed]) -> None:
        """Announce the passes to come, so that their programs can compile side by side."""

    def run(self, phase: Phase, feed: Feed, progress: Progress | None) -> Logs: ...


class Engine(Protocol):
    """One call on one model. Its own methods are the ordinary path: Keras's step functions."""

    steps_per_call: int  # The model's `steps_per_execution`.
    shares: int  # Into how many equal parts each training batch must divide.

    def session(self) -> AbstractContextManager[None]:
        """The block in which the model is built, traced and run."""

    def build(self, batch: Batch) -> None: ...

    def obstacle(self, feed: Feed) -> str | None:
        """Why this backend's fast path cannot run the model on the feed exactly, if so."""

    def compiled(self) -> CompiledPasses: ...

    def batches(self, feed: Feed) -> Iterator[Batch]: ...

    def reset_metrics(self, phase: Phase) -> None: ...

    def step(self, phase: Phase, batches: list[Batch]) -> Logs:
        """Run up to `steps_per_call` batches."""

    def result(self, phase: Phase, logs: Logs) -> Logs:
        """The logs of a pass, given those of its last step."""

    def predictions(self, batches: Iterator[Batch]) -> Iterator[Any]:
        """The NumPy outputs of each batch."""


def made_outside(what: str) -> TpuMagicError:
    return TpuMagicError(
        f"The {what} was made outside the scope, so its variables are not on the scope's devices. "
        "Create or load the model, its optimizer and its metrics, and call compile(), in a "
        "%%tpu or %%tpu_scan cell or under `with strategy.scope():`. In a scan, put optimizer "
        "names or classes in `params`, not instances."
    )
