"""What the caller and the processes of a training tell each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tpu_magic.data.table import Table
from tpu_magic.storage.records import Logs

if TYPE_CHECKING:  # Only a call of `train` needs Ray.
    from tpu_magic.cluster.output import OutputItem, OutputSettings
    from tpu_magic.cluster.pickling import PackedFunction

NEW_FOLDER = (
    "Undo the change to go on, or pass a new `checkpoints` folder. To start there from these "
    "weights, call `model.load_weights` on a checkpoint in `build`, before `compile`."
)
ModelState = list[NDArray[Any]]  # The model's weights, then its optimizer's variables.


@dataclass(frozen=True)
class Start:
    """Where a call of `train` begins: at the first epoch, or after those that a folder has."""

    seed: int
    build_seed: int  # It differs from `seed` in a folder that 0.1 went on with under a new one.
    history: list[Logs] = field(default_factory=list)
    checkpoint: bytes | None = None  # The .keras file of the last epoch in `history`.


@dataclass(frozen=True)
class TrainingJob:
    """All that a process needs to build the model and to train it. Each gets the same."""

    build: "PackedFunction"
    training: Table
    validation: Table | None
    batch_size: int  # Over all workers.
    start: Start
    epochs: int  # Those of `start` included.
    saves: bool  # Whether each epoch comes back as a .keras file.
    output_settings: "OutputSettings"

    def batches(self, epoch: int) -> list[NDArray[np.int32]]:
        return epoch_batches(self.training.rows, self.batch_size, self.start.seed, epoch)


def epoch_batches(rows: int, batch_size: int, seed: int, epoch: int) -> list[NDArray[np.int32]]:
    """The row numbers of each step. They do not depend on the workers."""
    order = np.random.default_rng([seed, epoch]).permutation(np.arange(rows, dtype=np.int32))
    return np.split(order, range(batch_size, rows, batch_size))


@dataclass(frozen=True)
class Rank:
    """One process's place in the group."""

    role: str  # TensorFlow's job names: "worker", "ps" or "chief".
    index: int
    addresses: dict[str, list[str]]  # By role.
    device: str  # What the workers compute on: "CPU", "GPU" or "TPU".

    @property
    def trains(self) -> bool:
        """Whether it runs the loop. With a parameter server, that is the chief alone."""
        return self.role == "chief" or "chief" not in self.addresses


@dataclass(frozen=True)
class Report:
    """What a process that trains says when it has built the model, and after each epoch."""

    notices: list[str]
    output: list["OutputItem"]
    logs: Logs | None = None
    checkpoint: bytes | None = None
    state: ModelState | None = None  # After the last epoch.


class Stepper(Protocol):
    """Takes training steps together with the other processes of the group."""

    def start(self, build: Callable[[], Any], job: TrainingJob) -> Any:
        """Call `build` so that its model is distributed, and return that model."""

    def run_epoch(self, epoch: int) -> Logs:
        """Take every step of an epoch, and leave the result in the model's variables."""
