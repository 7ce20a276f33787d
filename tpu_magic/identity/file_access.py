"""Hearing which files this process opens while a scan runs, on any of its threads."""

import functools
import inspect
import os
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.data.kinds import is_tf_dataset
from tpu_magic.identity import datasets

_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# Code counts by its bytecode, and tracebacks read its text.
_CODE = (".py", ".pyc")


class Access(Enum):
    READ = auto()
    LIST = auto()
    WRITE = auto()


# Audit events other than "open": what each does, and the place of its path.
_EVENTS = {
    "os.listdir": (Access.LIST, 0),
    "os.scandir": (Access.LIST, 0),
    "os.rename": (Access.WRITE, 1),
    "tempfile.mkdtemp": (Access.WRITE, 0),
}


class Accesses(list[tuple[Access, str]]):
    """Absolute paths, with what was done to each. A worker sends them to the scan's process."""


class AccessLog:
    """Each access once. All else waits for `take`, so that a repeated `open` costs a look-up."""

    def __init__(self) -> None:
        self._seen: set[tuple[Access, str]] = set()
        self._new: deque[tuple[Access, str]] = deque()  # Any thread may add to it.

    def add(self, access: Access, path: str) -> None:
        if (access, path) not in self._seen and not _is_importing():
            self._seen.add((access, path))
            self._new.append((access, path))

    def take(self) -> Accesses:
        """The accesses since the last call."""
        return Accesses(self._new.popleft() for _ in range(len(self._new)))


_add_audit_hook = functools.cache(sys.addaudithook)  # Once.
_logs: list[AccessLog] = []
_worker_logs: list[AccessLog] = []


@contextmanager
def listening(*, to_workers: bool = False) -> Iterator[AccessLog]:
    """`to_workers` hears only what is passed on: this process then opens files only for Ray."""
    import h5py

    _add_audit_hook(_audit)
    open_hdf5 = h5py.File.__init__

    def hdf5_file(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        _hear(Access.READ if mode in ("r", "r+") else Access.WRITE, name)  # It opens natively.
        open_hdf5(file, name, mode, *args, **kwargs)

    logs = _worker_logs if to_workers else _logs
    logs.append(log := AccessLog())
    try:
        with patched(h5py.File, "__init__", hdf5_file):
            yield log
    finally:
        logs.remove(log)


def hear_stream(stream: object) -> None:
    """Count the files of a tf.data set as read."""
    if _logs and is_tf_dataset(stream):
        for path in datasets.files_of(stream):
            _hear(Access.READ, path)


def pass_on(accesses: Accesses) -> None:
    for access, path in accesses:
        _worker_logs[-1].add(access, path)


def _hear(access: Access, given: object) -> None:
    if isinstance(given, str | bytes | os.PathLike):  # And not a file that is open already.
        with suppress(OSError):  # The working directory is gone, which the caller will find.
            if not (path := os.path.abspath(os.fsdecode(given))).endswith(_CODE):
                for log in _logs:
                    log.add(access, path)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """A hook cannot be removed, and is called very often: it must cost next to nothing."""
    if not _logs:
        return
    if event == "open":
        _hear(Access.WRITE if arguments[2] & _WRITING else Access.READ, arguments[0])
    elif event in _EVENTS:
        access, place = _EVENTS[event]
        _hear(access, "." if arguments[place] is None else arguments[place])


def _is_importing() -> bool:
    """Imports list the working directory, and libraries read their settings as they load."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__package__") == "tpu_magic.evaluation":
            break  # The whole scan may be part of a module that is being imported.
        if "importlib" in frame.f_code.co_filename:
            return True
    return False
