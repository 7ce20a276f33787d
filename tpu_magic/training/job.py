"""What the caller and the processes of a training tell each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tpu_magic.cluster.output import OutputItem, OutputSettings
from tpu_magic.cluster.pickling import PackedFunction
from tpu_magic.data.table import Table

Logs = dict[str, float]
State = list[NDArray[Any]]  # The model's weights, then its optimizer's variables.


@dataclass(frozen=True)
class TrainingJob:
    """All that a process needs to build the model and to train it. Each gets the same."""

    build: PackedFunction
    training: Table
    validation: Table | None
    batch_size: int  # Over all workers.
    seed: int
    build_seed: int  # No checkpoint holds what `build` draws beside weights.
    saves: bool  # Whether each epoch comes back as a .keras file.
    resumes_from: bytes | None  # The .keras file of the last finished epoch.
    output_settings: OutputSettings


@dataclass(frozen=True)
class Rank:
    """One process's place in the group."""

    role: str  # TensorFlow's job names: "worker", "ps" or "chief".
    index: int
    addresses: dict[str, list[str]]  # By role.
    device: str  # What the workers compute on: "CPU", "GPU" or "TPU".

    @property
    def leads(self) -> bool:
        """Whether this is the one process that validates and saves."""
        return self.index == 0 and self.role == ("chief" if "chief" in self.addresses else "worker")


@dataclass(frozen=True)
class WorkerOutput:
    notices: list[str]
    items: list[OutputItem]


@dataclass(frozen=True)
class EpochResult:
    logs: Logs
    checkpoint: bytes | None
    output: WorkerOutput


class Stepper(Protocol):
    """Takes training steps together with the other processes of the group."""

    replicas: int  # In this process.

    def start(self, build: Callable[[], Any], job: TrainingJob) -> Any:
        """Call `build` so that its model is distributed, and return that model."""

    def run_epoch(self, epoch: int) -> Logs:
        """Take every step of an epoch, and leave the result in the model's variables."""


def derived_seed(*keys: int) -> int:
    """A seed for Keras, small enough to leave room in 31 bits for an offset."""
    return int(np.random.default_rng(keys).integers(2**30))
