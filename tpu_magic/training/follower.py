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
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tpu_magic.backends import choose_backend, load_backend
from tpu_magic.common.arguments import refusing_unknown_options
from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.common.notices import counted, inform, notify, notify_once_per_process
from tpu_magic.data.arrays import map_leaves
from tpu_magic.data.digest import digest_of
from tpu_magic.data.table import Table
from tpu_magic.storage import disk
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.storage.values import with_named_floats
from tpu_magic.training.run import read_rows
from tpu_magic.upstream.worker_internals import custom_objects_in_scope

# Not the 0 of "5epoch-0.31.keras", which is a loss.
_EPOCH = re.compile(r"epoch[-_=]?(\d++)(?!\.\d)", re.IGNORECASE)
_PARTS = {"config.json", "model.weights.h5"}
# TensorFlow takes its devices as it is imported, which Keras may do on either backend.
_NO_ACCELERATOR = {
    "CUDA_VISIBLE_DEVICES": "",
    "TPU_LOAD_LIBRARY": "0",
    "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": "",
}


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
    data, objects = read_data(x, y), custom_objects_in_scope()

    # An inner generator, so that bad arguments are refused by the call, and so that the rows
    # have the call's scope of custom objects, wherever they are asked for.
    def rows() -> Iterator[dict[str, Any]]:
        time.sleep(delay)
        record = _Record(folder.path / "followed" / f"{data_digest(data)}.jsonl")
        before: list[_ModelFile] = []
        last_news = time.monotonic()
        while True:
            # The mark first: if it is there, the listing that follows has the last checkpoint.
            ended, files = folder.ended(), _look(folder.path)
            for file in files:
                if file.fingerprint is None or record.has(file):
                    continue
                metrics = _evaluate_copy(file, data, objects)
                # Another follower may have been at the same file.
                if metrics is not None and not record.has(file):
                    record.add(file, metrics)  # First, because the caller may never come back.
                    yield {"checkpoint": file.path.name, "epoch": file.epoch, **metrics}
            if files != before:
                before, last_news = files, time.monotonic()
            left = patience - (time.monotonic() - last_news)
            if ended or left <= 0:
                _say_what_is_missing(folder.path, ended, files, record)
                return
            time.sleep(min(every, left))

    return rows()


def _seconds(name: str, value: object, *, zero: bool = True) -> float:
    seconds = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= seconds < math.inf or (seconds == 0 and not zero):
        least = "of 0 or more" if zero else "above 0"
        raise TpuMagicError(f"`{name}` is {value!r}. Pass a number of seconds {least}.")
    return seconds


def read_data(x: Any, y: Any) -> Table:
    table = read_rows({"x": x, "y": y})
    return replace(table, arrays=map_leaves(_in_native_order, table.arrays))


def _in_native_order(array: Any) -> Any:
    """IDX and FITS files are big-endian, which the backends refuse."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def data_digest(data: Table) -> str:
    """A digest that names a follower's record, so it must never change for the same data."""
    arrays = sorted(dict(data.named_arrays()).items())
    return digest_of((f"{name} {a.dtype.str} {a.shape}", a) for name, a in arrays)[:16]


@dataclass(frozen=True)
class _ModelFile:
    """A model file as it was at one look. `ModelCheckpoint` may write over it at any time."""

    path: Path
    written: int
    size: int
    fingerprint: str | None  # None while it is incomplete.

    @property
    def epoch(self) -> int | None:
        match = _EPOCH.search(self.path.name)
        return int(match[1]) if match else None


def _look(folder: Path) -> list[_ModelFile]:
    files = []
    for path in folder.glob("[!.]*.keras"):
        try:
            status = path.stat()
            files.append(_ModelFile(path, status.st_mtime_ns, status.st_size, _fingerprint(path)))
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


class _Record:
    """The checkpoints that have been evaluated on one data set, by this follower or any other.

    A line is `{"format": 1, "checkpoint": NAME, "fingerprint": ..., "epoch": ..., "metrics": ...}`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._done: set[tuple[str, str | None]] = set()
        self._read()
        if self._done:
            inform(
                f"Skipping {counted(len(self._done), 'checkpoint')} evaluated on this data before. "
                f"The rows are in {path}."
            )

    def has(self, file: _ModelFile) -> bool:
        if (file.path.name, file.fingerprint) not in self._done:
            self._read()
        return (file.path.name, file.fingerprint) in self._done

    def add(self, file: _ModelFile, metrics: dict[str, Any]) -> None:
        self._done.add((file.path.name, file.fingerprint))
        entry = {"format": 1, "checkpoint": file.path.name, "fingerprint": file.fingerprint}
        entry |= {"epoch": file.epoch, "metrics": with_named_floats(metrics)}
        try:
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch()
            disk.mend_journal(self._path)
            disk.append_to_journal(self._path, entry)
        except OSError as error:
            notify_once_per_process(
                f"Cannot write to {self._path.parent}: {error.strerror}. Following goes on, "
                "but a restart will evaluate these checkpoints again."
            )

    def _read(self) -> None:
        try:
            for number, entry in disk.read_journal(self._path) if self._path.exists() else ():
                match entry:
                    case {"format": 1, "checkpoint": str(name), "fingerprint": str(fingerprint)}:
                        self._done.add((name, fingerprint))
                    case _:
                        raise ValueError(f"line {number} is no row of format 1")
        except (OSError, ValueError) as error:
            raise TpuMagicError(
                f"Cannot read {self._path}: {error}. Upgrade tpu_magic if a newer one wrote it. "
                "Otherwise delete that line or the file, and its checkpoints are evaluated again."
            ) from None


def _say_what_is_missing(
    folder: Path, ended: str | None, files: list[_ModelFile], record: _Record
) -> None:
    if ended not in (None, "finished"):
        notify(f"The training in {folder} did not finish: its mark says {ended!r}.")
    if unread := [file.path.name for file in files if not record.has(file)]:
        notify(f"Not evaluated, because incomplete or damaged: {', '.join(unread)} in {folder}.")
    if not files:
        hint = " It has .h5 files: save whole models as .keras." if any(folder.glob("*.h5")) else ""
        notify(f"No .keras checkpoint appeared in {folder}.{hint}")


def _evaluate_copy(file: _ModelFile, data: Table, objects: dict[str, Any]) -> dict[str, Any] | None:
    """Evaluate a private copy, which no trainer writes over. None if the file was not whole."""
    with tempfile.TemporaryDirectory(prefix="tpu_magic-") as scratch:
        try:
            copy = Path(shutil.copyfile(file.path, Path(scratch, file.path.name)))
        except FileNotFoundError:
            return None
        if _fingerprint(copy, verify=True) != file.fingerprint:
            return None
        name = choose_backend()
        # Only for the block: a trainer that this process starts later must inherit its accelerator.
        with mock.patch.dict(os.environ, _NO_ACCELERATOR), load_backend(name).on_cpu():
            return evaluate(copy, data, objects | custom_objects_in_scope())


def evaluate(path: Path, data: Table, objects: dict[str, Any]) -> dict[str, Any]:
    """The metrics of the model in `path`, as floats, or as lists where there is one per class."""
    import keras

    try:
        model = keras.saving.load_model(path, objects)
    except Exception as error:
        raise TpuMagicError(
            f"Cannot load {path.name}. If it has layers, losses or metrics of your own, call "
            "`follow` from Python, after registering them or inside "
            f"`keras.saving.custom_object_scope`. Keras said: {first_cause(error)}"
        ) from error
    try:
        logs = model.evaluate(*data.arrays, verbose=0, return_dict=True)
    except Exception as error:  # Each backend has its own errors for a wrong shape or type.
        raise TpuMagicError(
            f"Cannot evaluate {path.name} on this data. Compile the model before saving it, and "
            f"pass `x` and `y` in the form that it was trained on. Keras said: {error}"
        ) from error
    return {name: np.asarray(value, float).tolist() for name, value in logs.items()}
