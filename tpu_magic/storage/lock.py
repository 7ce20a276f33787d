"""One writer at a time, on disks that have no POSIX locks, hard links or symlinks."""

import hashlib
import os
import platform
import re
import secrets
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import psutil

from tpu_magic.common.errors import TpuMagicError

HEARTBEAT_SECONDS = 10
SILENCE_SECONDS = 60


class WriterLock:
    """An empty file whose name says who is writing, and which that process keeps touching.

    A writer makes its own and only then looks for others, so two can never both think that they are
    alone. For a refusal, `noun` says what writes here, and `way_out` what else its user can do.
    """

    def __init__(self, folder: Path, noun: str, way_out: str) -> None:
        self._noun, self._way_out = noun, way_out
        self._path = folder / f"writer-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}.lock"
        self._released = threading.Event()

    def __enter__(self) -> Self:
        self._path.touch()
        try:
            for other in set(self._path.parent.glob("writer-*")) - {self._path}:
                with suppress(FileNotFoundError):
                    self._refuse_if_alive(other)
                    other.unlink()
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
            raise TpuMagicError(
                f"This {self._noun} no longer holds {self._path.parent}: another took it over, or "
                "the folder was moved or unmounted. Run the cell again once the folder is free."
            )

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # `check` reports it, on the writer's own thread.
                os.utime(self._path)

    def _refuse_if_alive(self, other: Path) -> None:
        """A writer is dead once it falls silent, or on this machine once its process is gone."""
        patience = SILENCE_SECONDS - max(0.0, time.time() - other.stat().st_mtime)
        local = re.match(rf"writer-{_machine()}-(\d+)-", other.name)
        if patience > 0 and (not local or _is_running(int(local[1]))):
            who = f"process {local[1]}" if local else "on another machine"
            raise TpuMagicError(
                f"Another {self._noun} ({who}) is writing to {other.parent}. Stop it or wait for "
                f"it, or {self._way_out}. If it has died, try again in {patience:.0f} s."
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
