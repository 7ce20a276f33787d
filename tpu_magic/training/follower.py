"""Following a folder of checkpoints: one row of metrics for each, as it arrives."""

import hashlib
import math
import os
import re
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from tpu_magic.common.arguments import refusing_unknown_options
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.common.words import counted
from tpu_magic.data.table import Table
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.training.follower_record import FollowerRecord
from tpu_magic.training.follower_scoring import evaluate, fingerprint, objects_in_scope, read_data

# Not the 0 of "5epoch-0.31.keras", which is a loss.
_EPOCH = re.compile(r"epoch[-_=]?(\d++)(?!\.\d)", re.IGNORECASE)
_PARTS = {"config.json", "model.weights.h5"}


@refusing_unknown_options()
def follow(
    checkpoints: str | os.PathLike[str],
    x: Any,
    y: Any,
    *,
    every: float = 1.0,
    delay: float = 0.0,
    timeout: float | None = None,
) -> Iterator[dict[str, Any]]:
    """Evaluate each checkpoint of a folder on `x` and `y`, on the CPU, and yield its row.

    The folder is `train`'s, or one that Keras's `ModelCheckpoint` writes `.keras` files to, and
    need not exist yet. A row is a dict of `checkpoint` (the file's name), `epoch` (None if the
    name does not say) and the model's metrics. Rows are recorded in the folder, and a later call
    with the same data yields only new ones.

    It waits `delay` seconds, then looks `every` so many seconds. It ends when `train` has ended,
    or after `timeout` seconds without news.
    """
    folder = CheckpointFolder(checkpoints)
    every = _seconds("every", every, zero=False)
    delay = _seconds("delay", delay)
    patience = math.inf if timeout in (None, math.inf) else _seconds("timeout", timeout)
    # Not itself a generator, so that bad arguments are refused by the call, and so that
    # the rows have the call's scope of custom objects, wherever they are asked for.
    return _rows(folder, read_data(x, y), objects_in_scope(), every, delay, patience)


@dataclass(frozen=True)
class _CheckpointFile:
    """A model file as it was at one look. `ModelCheckpoint` may write over it at any time."""

    path: Path
    written: int
    size: int
    fingerprint: str | None  # None while it is incomplete.

    @property
    def epoch(self) -> int | None:
        match = _EPOCH.search(self.path.name)
        return int(match[1]) if match else None


def _rows(
    folder: CheckpointFolder,
    data: Table,
    objects: dict[str, Any],
    every: float,
    delay: float,
    patience: float,
) -> Iterator[dict[str, Any]]:
    time.sleep(delay)
    record = FollowerRecord(folder.path, fingerprint(data))
    if record.earlier:
        inform(
            f"Skipping {counted(record.earlier, 'checkpoint')} evaluated on this data before. "
            f"The rows are in {record.path}."
        )
    before: list[_CheckpointFile] = []
    last_news = time.monotonic()
    while True:
        # The mark first: if it is there, the listing that follows has the last checkpoint.
        ended = folder.ended()
        files = _look(folder.path)
        for file in files:
            if file.fingerprint is None or record.has(file.path.name, file.fingerprint):
                continue
            metrics = _evaluate_copy(file, data, objects)
            # Another follower may have been at the same file.
            if metrics is not None and not record.has(file.path.name, file.fingerprint):
                # Before the yield, because the caller may never come back.
                record.add(file.path.name, file.fingerprint, file.epoch, metrics)
                yield {"checkpoint": file.path.name, "epoch": file.epoch, **metrics}
        if files != before:
            before, last_news = files, time.monotonic()
        left = patience - (time.monotonic() - last_news)
        if ended or left <= 0:
            _say_what_is_missing(folder.path, ended, files, record)
            return
        time.sleep(min(every, left))


def _look(folder: Path) -> list[_CheckpointFile]:
    files = []
    for path in folder.glob("[!.]*.keras"):
        try:
            status = path.stat()
            files.append(
                _CheckpointFile(path, status.st_mtime_ns, status.st_size, _fingerprint(path))
            )
        except FileNotFoundError:
            continue  # A trainer may keep only its last few.
        except OSError as error:
            raise TpuMagicError(
                f"Cannot read {path}: {error.strerror}. Make it a readable file, or move it away."
            ) from None
    return sorted(files, key=lambda file: (file.epoch or 0, file.written, file.path))


def _fingerprint(path: Path, *, verify: bool = False) -> str | None:
    """Identify a model by the checksums in its archive's index, which is written last."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            if not _PARTS.issubset(archive.namelist()) or (verify and archive.testzip()):
                return None
        except Exception:  # A file that changes as it is read fails in many ways.
            return None
    index = sorted((part.filename, part.file_size, part.CRC) for part in archive.filelist)
    return hashlib.sha256(repr(index).encode()).hexdigest()[:16]


def _evaluate_copy(
    file: _CheckpointFile, data: Table, objects: dict[str, Any]
) -> dict[str, Any] | None:
    """Evaluate a private copy, which no trainer writes over. None if the file was not whole."""
    with tempfile.TemporaryDirectory(prefix="tpu_magic-") as scratch:
        copy = Path(scratch, file.path.name)
        try:
            shutil.copyfile(file.path, copy)
        except FileNotFoundError:
            return None
        if _fingerprint(copy, verify=True) != file.fingerprint:
            return None
        return evaluate(copy, data, objects)


def _say_what_is_missing(
    folder: Path, ended: str | None, files: list[_CheckpointFile], record: FollowerRecord
) -> None:
    if ended not in (None, "finished"):
        notify(f"The training in {folder} did not finish: its mark says {ended!r}.")
    if unread := [f.path.name for f in files if not record.has(f.path.name, f.fingerprint)]:
        notify(f"Not evaluated, because incomplete or damaged: {', '.join(unread)} in {folder}.")
    if not files:
        hint = " It has .h5 files: save whole models as .keras." if any(folder.glob("*.h5")) else ""
        notify(f"No .keras checkpoint appeared in {folder}.{hint}")


def _seconds(name: str, value: object, *, zero: bool = True) -> float:
    seconds = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= seconds < math.inf or (seconds == 0 and not zero):
        least = "of 0 or more" if zero else "above 0"
        raise TpuMagicError(f"`{name}` is {value!r}. Pass a number of seconds {least}.")
    return seconds
