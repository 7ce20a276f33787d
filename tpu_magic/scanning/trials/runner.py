"""What the trial loop asks of whatever runs trials, in this process or on workers.

Everything that crosses the boundary can be sent with cloudpickle, and needs no shared disk.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class TrialSetup:
    """What all the trials of a scan share. A worker gets it once."""

    model: Callable[..., Any]
    data: tuple[Any, Any, Any, Any]  # x_train, y_train, x_val, y_val
    metric: str = "val_loss"
    direction: str = "min"
    keep: str = "last"
    fast: bool = True
    clear_session: bool = True
    save_model: bool = True
    dtype_policy: str = "float32"
    prunes: bool = True  # If not, nobody need wait for the answer to an epoch.
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    number: int
    params: dict[str, Any]
    seed: int


@dataclass
class Outcome:
    """How a trial ended. A failure is an outcome like any other."""

    status: str  # "completed", "failed", "diverged" or "pruned"
    metrics: dict[str, float] = field(default_factory=dict)
    history: dict[str, list[float]] = field(default_factory=dict)
    epochs: int = 0
    duration: float = 0.0
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    ordinary_reason: str | None = None
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    # The content of a `.keras` file.
    model: bytes | None = None
    # The user's own classes and functions that the file names.
    custom_objects: dict[str, Any] = field(default_factory=dict)
    # The original of `error`, to raise again. None where it cannot travel.
    exception: BaseException | None = None


# Given a trial's number, an epoch counted from 0 and its logs, says whether to prune the trial.
# A trial that starts again, after its worker died, counts from 0 again.
EpochListener = Callable[[int, int, Mapping[str, float]], bool]


class Runner(Protocol):
    """Runs up to `capacity` trials at a time, each through `trial.run_trial`.

    `parallel.start_workers(setup, workers, cluster)` is a context manager that yields one.
    Leaving it abandons the trials in flight.
    """

    capacity: int
    device: str  # For the heading, such as "2 Ray workers".

    def submit(self, trial: Trial) -> None:
        """Take a trial, without waiting for it. Called only while there is a free place."""

    def wait(self, on_epoch: EpochListener) -> tuple[int, Outcome]:
        """Block until a submitted trial ends, and return its number and outcome.

        Meanwhile `on_epoch` is called, on this thread, for each epoch of each trial in flight.
        """
