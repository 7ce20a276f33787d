"""Files that survive kills, full disks and rival writers, on local disks and on Google Drive."""

import codecs
import hashlib
import json
import os
import platform
import re
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify_once_per_process

HEARTBEAT_SECONDS = 10
SILENCE_SECONDS = 60
_MOUNTS = Path("/proc/mounts")
_REMOTE = ("fuse", "nfs", "cifs")
_USUAL_MOUNT_POINTS = (Path("/content/drive"), Path("/content/gdrive"))
_DRIVE_FOLDERS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")


@contextmanager
def reporting_damage(path: Path, way_out: str) -> Iterator[None]:
    """For a block that reads `path`. `way_out` says what the user can do without that file."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise TpuMagicError(
            f"{path.parent} is damaged ({path.name}: {cause}). It was left as it is. Repair or "
            f"restore that file, or {way_out}."
        ) from None


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := json.loads(path.read_bytes()), dict):
        raise ValueError("it is not a JSON object")
    return content


def checked_format(folder: Path, header: dict[str, Any], newest: int, way_out: str) -> int:
    version = header.get("format")
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"`format` is {version!r}")
    if version > newest:
        raise TpuMagicError(
            f"{folder} has format {version}, and this tpu_magic reads up to format {newest}. "
            f"Upgrade tpu_magic, or {way_out}."
        )
    return version


def read_journal(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects with their line numbers. Raises ValueError, naming the line, for damage."""
    for number, line in enumerate(_finished_lines(path), start=1):
        if not line.removeprefix(codecs.BOM_UTF8).strip():
            continue
        try:
            entry = json.loads(line.decode("utf-8-sig"))
        except ValueError:
            entry = None
        if not isinstance(entry, dict):
            raise ValueError(f"line {number} is not JSON of an object, in UTF-8")
        yield number, entry


def _finished_lines(path: Path) -> list[bytes]:
    """All but what a kill or a power cut left at the end: zeros, and a torn line."""
    lines = path.read_bytes().rstrip(b"\0").splitlines(keepends=True)
    while lines and not lines[-1].strip(b"\0 \t\r\n"):
        lines.pop()
    return lines[:-1] if lines and _is_torn(lines[-1].removeprefix(codecs.BOM_UTF8)) else lines


def _is_torn(line: bytes) -> bool:
    """Whether an unfinished write explains `line`. A whole record that was spoilt is damage."""
    if b"\0" * 4 in line:  # Its blocks reached the disk out of order.
        return True
    with suppress(ValueError):
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
        return False
    return line.startswith(b"{") and not line.endswith((b"}\n", b"}\r\n"))


def mend_journal(path: Path) -> None:
    """Cut off a torn last line, and see that the next record starts on a line of its own."""
    finished = b"".join(_finished_lines(path))
    if path.stat().st_size > len(finished):
        os.truncate(path, len(finished))
    if finished and not finished.endswith((b"\r", b"\n")):
        write_durably(path, b"\n", mode="ab")


def append_to_journal(path: Path, *entries: dict[str, Any]) -> None:
    lines = "".join(json.dumps(entry, allow_nan=False) + "\n" for entry in entries).encode()
    size = path.stat().st_size
    try:
        # Opened for each record, because a mounted cloud drive uploads a file when it is closed.
        write_durably(path, lines, mode="ab")
    except BaseException:
        with suppress(OSError):  # Otherwise the next record would continue the torn line.
            os.truncate(path, size)
        raise


def write_durably(path: Path, content: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_durably(path: Path, content: bytes | Callable[[Path], object], aside: Path) -> None:
    """Write to `aside` and then rename, so that no reader sees half a file.

    `content` is the bytes, or a function that writes to the path that it is given.
    """
    try:
        if callable(content):
            content(aside)
            write_durably(aside, b"", mode="ab")
        else:
            write_durably(aside, content)
        aside.replace(path)
    except BaseException:
        with suppress(OSError):
            remove(aside)
        raise


@contextmanager
def locked(folder: Path, noun: str, way_out: str) -> Iterator[Callable[[], None]]:
    """Be the folder's only writer for a block. Yields a check, to call before each write.

    The lock is an empty file whose name says who is writing, and which that process keeps touching.
    A writer makes its own and only then looks for others, so two can never both think that they are
    alone. For a refusal, `noun` says what writes here, and `way_out` what else its user can do.
    """
    own = folder / f"writer-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}.lock"
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # `check` reports it, on the writer's own thread.
                os.utime(own)

    def check() -> None:
        if not own.exists():  # This process may have been silent for too long.
            raise TpuMagicError(
                f"This {noun} no longer holds {folder}: another took it over, or the folder was "
                "moved or unmounted. Run the cell again once the folder is free."
            )

    try:
        own.touch()
        for other in set(folder.glob("writer-*")) - {own}:
            with suppress(FileNotFoundError):
                _refuse_if_alive(other, noun, way_out)
                other.unlink()
        threading.Thread(target=beat, name="tpu_magic writer", daemon=True).start()
        yield check
    finally:
        released.set()
        with suppress(OSError):
            own.unlink()


def _refuse_if_alive(lock: Path, noun: str, way_out: str) -> None:
    """A writer is dead once it falls silent, or on this machine once its process is gone."""
    patience = SILENCE_SECONDS - max(0.0, time.time() - lock.stat().st_mtime)
    local = re.match(rf"writer-{_machine()}-(\d+)-", lock.name)
    if patience > 0 and (not local or _is_running(int(local[1]))):
        who = f"process {local[1]}" if local else "on another machine"
        raise TpuMagicError(
            f"Another {noun} ({who}) is writing to {lock.parent}. Stop it or wait for it, or "
            f"{way_out}. If it has died, try again in {patience:.0f} s."
        )


@cache
def _machine() -> str:
    """A name for the set of processes in which a process id means the same as it does here."""
    signs = [platform.node()]
    with suppress(OSError):
        signs.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        signs.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(" ".join(signs).encode()).hexdigest()[:12]


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def refuse_unmounted_drive(folder: Path) -> None:
    """A folder made in Drive's place would hide the stored runs, and then block the mount."""
    if not _is_colab() or _is_on(_REMOTE, folder):
        return
    for place in reversed([folder, *folder.parents]):
        mount_point = place.parent if place.name in _DRIVE_FOLDERS else place
        if mount_point != place or place in _USUAL_MOUNT_POINTS:
            if mount_point != mount_point.parent and os.path.ismount(mount_point):
                return
            raise TpuMagicError(
                f"{folder} is on Google Drive, which is not mounted at {mount_point}. Nothing was "
                "created. Run `from google.colab import drive; "
                f"drive.mount({str(mount_point)!r})`, and then this cell again."
            )


def warn_if_ephemeral(run: Path) -> None:
    if _is_on(_REMOTE, run):
        return
    if _is_colab():
        notify_once_per_process(
            "This run is stored on a disk that Colab erases with the machine. To resume on a new "
            "one, mount Google Drive and pass `directory='/content/drive/MyDrive/scans'`."
        )
    elif os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Interactive":  # A saved version keeps files.
        notify_once_per_process(
            "This run is stored on a disk that Kaggle erases with the session. To resume in a new "
            "one, keep it under /kaggle/working, and turn on Persistence for files in the "
            "notebook's session options."
        )


def remove(path: Path) -> None:
    """Remove a file, or as much of a folder as can be, and free its space. It may be missing.

    Drive moves a deleted file to the trash, where it still takes room unless it is empty.
    """
    if not os.path.lexists(path):
        return
    is_folder = path.is_dir() and not path.is_symlink()
    if _is_on(("fuse",), path.parent.resolve()):
        inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
        for file in inside if is_folder else [path]:
            with suppress(OSError):
                # Through a link, this would empty a file that stays.
                if not file.is_symlink() and file.stat().st_nlink <= 1:
                    os.truncate(file, 0)
    if is_folder:
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_colab() -> bool:
    # Kaggle's images are built on Colab's, and inherit its variable.
    is_kaggle = any(name in os.environ for name in ("KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE"))
    return not is_kaggle and ("COLAB_RELEASE_TAG" in os.environ or "google.colab" in sys.modules)


def _is_on(file_systems: tuple[str, ...], folder: Path) -> bool:
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in _MOUNTS.read_text().splitlines()]
        return any(
            kind.startswith(file_systems) and folder.is_relative_to(place.replace(r"\040", " "))
            for place, kind in mounts
        )
    return False
