"""One writer at a time, on disks that have no POSIX locks, hard links or symlinks.

A writer makes an empty file whose name says who it is, and only then looks for others, so two
can never both think that they are alone. A writer on this machine is alive while its process
is. One on another machine is alive while it keeps touching its file.
"""

import hashlib
import os
import platform
import re
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tpu_magic.common.errors import TpuMagicError

HEARTBEAT_SECONDS = 10
SILENCE_SECONDS = 60
_NAME = re.compile(r"writer-(?P<machine>\w+)-(?P<pid>\d+)-(?P<start>\w+)-\w+\.lock")


@dataclass(frozen=True)
class Writer:
    """The words of a refusal: what writes to the folder, and what else its user can do."""

    noun: str
    way_out: str


_SCAN = Writer("scan", "pass `fresh=True` for a separate run. `tpu_magic.load` reads it meanwhile")


class WriterLock:
    def __init__(self, folder: Path, writer: Writer = _SCAN) -> None:
        self._writer = writer
        pid = os.getpid()
        name = f"writer-{_machine()}-{pid}-{_start_of(pid)}-{secrets.token_hex(4)}.lock"
        self._path = folder / name
        self._released = threading.Event()

    def __enter__(self) -> "WriterLock":
        self._path.touch()
        try:
            others = [path for path in self._path.parent.glob("writer-*") if path != self._path]
            for other in others:
                _refuse_if_alive(other, self._writer)
                other.unlink(missing_ok=True)
            threading.Thread(target=self._beat, name="tpu_magic writer", daemon=True).start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._released.set()
        with suppress(OSError):
            self._path.unlink()

    def check(self) -> None:
        """Refuse to go on if this process was silent for so long that another took its place."""
        if not self._path.exists():
            noun = self._writer.noun
            raise TpuMagicError(
                f"This {noun} no longer holds {self._path.parent}: another {noun} took it over, or "
                "the folder was moved or unmounted. Run the cell again once the folder is free."
            )

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # `check` reports it, on the writer's own thread.
                os.utime(self._path)


def _refuse_if_alive(path: Path, writer: Writer) -> None:
    owner = _NAME.fullmatch(path.name)
    cure = f"or {writer.way_out}."
    if owner and owner["machine"] == _machine() and os.name == "posix":
        if _start_of(int(owner["pid"])) == owner["start"]:
            raise TpuMagicError(
                f"Another {writer.noun} (process {owner['pid']}) is writing to {path.parent}. "
                f"Stop it or wait for it, {cure}"
            )
        return
    with suppress(FileNotFoundError):
        silence = max(0.0, time.time() - path.stat().st_mtime)
        if silence < SILENCE_SECONDS:
            raise TpuMagicError(
                f"A {writer.noun} on another machine was writing to {path.parent} {silence:.0f} s "
                f"ago. If it has died, try again in {SILENCE_SECONDS - silence:.0f} s, {cure}"
            )


@cache
def _machine() -> str:
    """A name for the set of processes in which a process id means the same as it does here."""
    signs = [platform.node()]
    with suppress(OSError):
        signs.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        signs.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(" ".join(signs).encode()).hexdigest()[:12]


def _start_of(pid: int) -> str | None:
    """What tells a live process from a later one with its id. None if there is none."""
    if os.path.exists("/proc/self/stat"):
        try:
            status = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return None
        return None if status[0] in "ZX" else status[19]
    if pid != os.getpid():
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return None
        except PermissionError:
            pass
    return "0"
