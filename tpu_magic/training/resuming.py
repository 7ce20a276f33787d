"""Going on from a `checkpoints` folder, which holds one training and is refused to any other."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.common.words import counted, listed
from tpu_magic.data.arrays import leaves
from tpu_magic.data.digest import digest_of
from tpu_magic.data.table import Table
from tpu_magic.identity import fingerprint
from tpu_magic.storage.checkpoints import CheckpointFolder

Logs = dict[str, float]
NEW_FOLDER = (
    "Undo the change to go on, or pass a new `checkpoints` folder. To start there from these "
    "weights, call `model.load_weights` on a checkpoint in `build`, before `compile`."
)
_IN_WORDS = {
    "data": "other data",
    "validation": "other `validation_data`",
    "build": "other code or values in `build`",
    "batch_size": "another `batch_size`",
    "seed": "another `seed`",
}


@dataclass(frozen=True)
class Start:
    """Where a call of `train` begins: at the first epoch, or after those that a folder has."""

    seed: int
    build_seed: int  # It differs from `seed` in a folder that 0.1 went on with under a new one.
    history: list[Logs] = field(default_factory=list)
    checkpoint: bytes | None = None  # The .keras file of the last epoch in `history`.


def stored_digest(table: Table) -> str:
    """A digest that checkpoint folders hold, so it must never change for the same data."""
    return digest_of((f"{array.shape}{array.dtype}", array) for array in leaves(table.arrays))


@contextmanager
def resuming(
    folder: CheckpointFolder | None,
    build: Callable[[], Any],
    training: Table,
    validation: Table | None,
    batch_size: int,
    seed: int | None,
    epochs: int,
) -> Iterator[Start]:
    """Hold the folder, if there is one, for this training, and yield where it begins."""
    stored = (folder and folder.latest() and folder.settings()) or {}
    if seed is None:
        seed = int(stored.get("seed", secrets.randbelow(2**31)))
    if folder is None:
        yield Start(seed, seed)
        return
    settings = {
        "data": stored_digest(training),
        "validation": None if validation is None else stored_digest(validation),
        "build": fingerprint.digest_of(build),
        "batch_size": batch_size,
        "seed": seed,
    }
    if changes := [_IN_WORDS[k] for k, value in settings.items() if stored.get(k, value) != value]:
        raise TpuMagicError(
            f"The model in {folder.path} was trained with {listed(changes)}. {NEW_FOLDER}"
        )
    with folder.training(stored or settings):
        yield Start(seed, stored.get("build_seed", seed), *_finished_epochs(folder, epochs))


def _finished_epochs(folder: CheckpointFolder, epochs: int) -> tuple[list[Logs], bytes | None]:
    files = {checkpoint.epoch: checkpoint.path for checkpoint in folder.checkpoints()}
    if not files:
        return [], None
    done = min(max(files), epochs)
    held = f"{folder.path} holds {counted(max(files), 'epoch')}"
    if done not in files:
        raise TpuMagicError(
            f"{held}, but no longer the model of epoch {epochs}. Pass `epochs={max(files)}` or "
            "more, or a new `checkpoints` folder."
        )
    if done == epochs:
        inform(f"{held}, so nothing is trained: this is the model of epoch {done}.")
    else:
        inform(f"{held}, so training goes on with epoch {done + 1}.")
    columns = folder.history()
    history = [{name: values[epoch] for name, values in columns.items()} for epoch in range(done)]
    return history, files[done].read_bytes()
