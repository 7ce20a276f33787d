"""What the trial loop asks of whatever runs evaluations, in this process or on workers.

A trial is one point of the parameters. An evaluation is one call of the model function for it,
on one fold and with one seed. Everything here can be sent to a worker with cloudpickle.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from tpu_magic.common.activity import Activity
from tpu_magic.data.splits import Splits
from tpu_magic.evaluation.curves import Script
from tpu_magic.storage import Place, Purpose, Result
from tpu_magic.storage.model_parts import Frozen


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all the evaluations of a scan share. A worker gets it once."""

    model: Callable[..., Any]
    splits: Splits
    metric: str = "val_loss"
    direction: str = "min"
    keep: str = "last"
    is_keep_asked: bool = True  # False under KerasTuner, which keeps the best epoch where it can.
    fast: bool = True
    together: int | Literal["auto"] = "auto"
    clear_session: bool = True
    prunes: bool = True  # If not, nobody need wait for the answer to an event.
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One call of the model function: what it is for, and on which rows and seed.

    A trial with `cv=5` has five. The third of trial 7 is, apart from its folders:

        Evaluation(key=37, trial=7, fold=2, split=2, params={"rate": 0.1}, seed=1234)
    """

    key: int  # Tells it from the other evaluations of this scan.
    trial: int  # Its trial's row in `ScanResult.data`.
    purpose: Purpose = "search"
    fold: int = 0
    repeat: int = 0
    split: int = 0  # Which of the setup's splits it trains on.
    params: dict[str, Any]
    seed: int
    refit: Script | None = None  # For a refit, what the winner heard.
    save_model: bool = True
    heading: str = ""  # A line to print above its own output.
    # Both are the same when the evaluation runs again, and exist only once something uses them.
    folder: Path  # For the user's own files.
    progress_folder: Path  # For its state in mid-training. Removed when its result is stored.

    @property
    def place(self) -> Place:
        return self.fold, self.repeat


@dataclass
class Outcome:
    """What a runner gives back for an evaluation. A failure is an outcome like any other.

    `result` has the scores and the reason for stopping, and goes into the journal. The rest cannot:

        Outcome(Result(metrics={"val_loss": 0.3}), model=content)
        Outcome(Result(status="failed", error="KeyError: 'rate'"), exception=error)
    """

    result: Result
    model: bytes | None = None  # The content of a `.keras` file.
    frozen: Frozen | None = None  # The weights that it leaves out. None if it is a plain file.
    # The user's own classes and functions that the file names.
    custom_objects: dict[str, Any] = field(default_factory=dict)
    # The original of the result's `error`, to raise again. None where it cannot travel.
    exception: BaseException | None = None


@dataclass(frozen=True)
class EpochEnded:
    """An evaluation that starts again, as after its worker died, counts from 0 again."""

    curve: int  # Which of the models that the evaluation fits, from 0.
    epoch: int  # From 0, over all fits of that model.
    logs: Mapping[str, float]
    left: int = 0  # How many more epochs its `fit` plans.


@dataclass(frozen=True)
class ScoreReported:
    """The model function has called `trial().report`."""

    step: int
    value: float


# An `Activity` is told as a wait begins or ends, such as for a program. It needs no answer.
Event = EpochEnded | ScoreReported | Activity
# Given an evaluation's key and an event of it, says whether to prune it. Runners call it on the
# loop's own thread, inside `submit` and `wait`.
Listener = Callable[[int, Event], bool]


class Runner(Protocol):
    """Runs evaluations. It is opened with a setup and a listener, as a context manager.

    Leaving the context abandons the evaluations in flight.
    """

    device: str  # For the heading, such as "2 Ray workers".

    @property
    def together(self) -> int:
        """The most evaluations that have trained in one device call."""

    @property
    def note(self) -> str:
        """Why evaluations ran one at a time, if they might have trained together."""

    @property
    def has_room(self) -> bool:
        """Whether it takes another evaluation now. Always true while none is in flight."""

    def submit(self, evaluation: Evaluation) -> None: ...

    def wait(self) -> tuple[int, Outcome] | None:
        """Block until a submitted evaluation ends, and return its key and outcome.

        None if it has no outcome to hand on yet, but may have room again.
        """
