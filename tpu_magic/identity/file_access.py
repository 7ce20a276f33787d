"""The files that a run's evaluations read: hearing of them, and telling whether they are the same.

Every file counts by its size. Times never count, because a new machine downloads the files again.
Reading contents has a bound for each type of file, so that a folder of images leaves room for the
table of their labels.
"""

import inspect
import os
import re
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import cache, partial, wraps
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash

from tpu_magic.common.patching import wrapped
from tpu_magic.data.arrays import is_tf_dataset
from tpu_magic.identity.fingerprint import hash_of
from tpu_magic.identity.objects import pipeline_of
from tpu_magic.identity.parts import Kind, Part
from tpu_magic.identity.places import Places, files_among
from tpu_magic.identity.reach import is_users_file
from tpu_magic.storage import FilesUsed, StoredRun
from tpu_magic.storage.run_folder import JOURNAL

Hear = Callable[[str, tuple[Any, ...]], None]  # Takes an audit event and its arguments.

WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# Code counts by its bytecode, and tracebacks read its text.
_CODE = (".py", ".pyc")
MOST_FILES = 2000  # Of one type, whose contents are read.
MOST_BYTES = 2 << 30  # The same.
MOST_BLOCKS = 256  # Of one file. A larger one gives this many, evenly spaced.
BLOCK = 1 << 20
_SYSTEM = ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib", "/usr/local/lib")
_CACHES = ("XDG_CACHE_HOME", "KERAS_HOME", "HF_HOME", "MPLCONFIGDIR")
_DOWNLOADED_DATA = re.compile(r"/(data|competitions)[^/]*/")
_NO_INPUT = (".py", ".ipynb", "__pycache__")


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

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            access, given = Access.WRITE if arguments[2] & WRITING else Access.READ, arguments[0]
        else:
            access, place = _EVENTS[event]
            given = "." if arguments[place] is None else arguments[place]
        if isinstance(given, str | bytes | os.PathLike):  # And not a file that is open already.
            with suppress(OSError):  # The working directory is gone, which the caller will find.
                self.add(access, os.path.abspath(os.fsdecode(given)))

    def add(self, access: Access, path: str) -> None:
        if (access, path) not in self._seen and not path.endswith(_CODE) and not is_importing():
            self._seen.add((access, path))
            self._new.append((access, path))

    def take(self) -> Accesses:
        """The accesses since the last call."""
        return Accesses(self._new.popleft() for _ in range(len(self._new)))


_add_audit_hook = cache(sys.addaudithook)  # Once.
_listeners: list[tuple[Container[str], Hear]] = []
_logs: list[AccessLog] = []


@contextmanager
def auditing(events: Container[str], hear: Hear) -> Iterator[None]:
    """For a block, `hear` gets each of those audit events before it happens."""
    import h5py

    _add_audit_hook(_audit)
    _listeners.append((events, hear))
    try:
        with wrapped(h5py.File, "__init__", partial(preceded_by, _audit_hdf5)):
            yield
    finally:
        _listeners.remove((events, hear))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """A hook cannot be removed, and is called very often: it must cost next to nothing."""
    for events, hear in _listeners:
        if event in events:
            hear(event, arguments)


def _audit_hdf5(file: object, name: object, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    """HDF5 opens its files natively, and so raises no event itself."""
    _audit("open", (name, mode, {"r": os.O_RDONLY, "r+": os.O_RDWR}.get(mode, os.O_CREAT)))


def preceded_by(first: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    """A `function` whose arguments go to `first` before each call."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return function(*args, **kwargs)

    return call


@contextmanager
def listening(*, to_workers: bool = False) -> Iterator[AccessLog]:
    """`to_workers` hears only what is passed on: this process then opens files only for Ray."""
    _logs.append(log := AccessLog())
    try:
        with auditing(() if to_workers else {"open", *_EVENTS}, log.hear):
            yield log
    finally:
        _logs.remove(log)


def hear_stream(stream: object) -> None:
    """Count the files that a tf.data set names as read. No audit hook hears TensorFlow."""
    if _logs and is_tf_dataset(stream):
        for value in sys.modules["tensorflow"].nest.flatten(pipeline_of(stream)):
            if getattr(value, "dtype", None) == np.object_:  # As `tf.string` is too.
                pass_on((Access.READ, path) for path in files_among(np.ravel(value).tolist()))


def pass_on(accesses: Iterable[tuple[Access, str]]) -> None:
    for access, path in accesses:
        for log in _logs:
            log.add(access, path)


def is_importing(or_inside: str = "") -> bool:
    """Imports list the working directory, and libraries read and write their settings as they load.

    `or_inside` names a function whose calls count as imports do.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__package__") == "tpu_magic.evaluation":
            break  # The whole scan may be part of a module that is being imported.
        if "importlib" in frame.f_code.co_filename or frame.f_code.co_name == or_inside:
            return True
    return False


def is_system_folder(folder: str) -> bool:
    """Whether it belongs to the system or to an installed library."""
    is_system = _is_within(folder, (*_SYSTEM, sys.prefix + "/share")) or "/ray/session_" in folder
    return is_system or not is_users_file(folder)


class RunFiles:
    """What a run's `FilesUsed` records add up to, under the names that `places` gives."""

    def __init__(self, run: StoredRun, places: Places) -> None:
        self.sizes: dict[str, int] = {}
        self.digests: dict[str, str] = {}
        self.listings: dict[str, str] = {}
        self._written: set[str] = set()
        self._files_read: Counter[str] = Counter()  # By the type of file.
        self._bytes_read: Counter[str] = Counter()
        self._places, self._run = places, run.path.resolve()
        self._is_input_folder = cache(self._holds_inputs)
        for record in run.files_used:
            self.listings |= record.listings
            self._written.update(record.written)
            for name, size in record.sizes.items():
                self._add_file(name, size, record.digests.get(name))

    def changed(self) -> list[Part]:
        """Contents are read only if no size or list differs."""
        names = [name for name in self.sizes if name not in self._written]
        found = [Part(Kind.FILE, name) for name in names if self._has_other_size(name)]
        outputs = {parent for name in self._written for parent in PurePath(name).parents}
        for name, digest in self.listings.items():
            if PurePath(name) not in outputs and self._listing(name) != digest:
                found += [] if self._may_come_back(name) else [Part(Kind.FOLDER, name)]
        return found or [
            Part(Kind.FILE, name)
            for name in names
            if name in self.digests and self._contents(name) != self.digests[name]
            if not self._may_come_back(name)
        ]

    def differences(self, other: "RunFiles") -> list[Part]:
        """The files that both runs have read, in different states."""
        return [
            Part(Kind.FILE, name)
            for mine, theirs in ((self.sizes, other.sizes), (self.digests, other.digests))
            for name, state in mine.items()
            if theirs.get(name, state) != state and name not in self._written
        ]

    def add(self, accesses: Accesses) -> FilesUsed | None:
        """Take in the accesses, and give the record of what is new among them."""
        new = FilesUsed()
        heard = [(access, self._places.name_of(path), path) for access, path in accesses]
        for access, name, path in heard:
            if access is Access.WRITE and name not in self._written and self._is_input(path):
                self._written.add(name)
                if name in self.sizes or os.path.exists(path):  # Most temporary files are gone.
                    new.written.append(name)
        # In a scrambled order, so that the contents that are read are a fair sample.
        for access, name, path in sorted(heard, key=lambda each: hash_of(each[1])):
            if name in self.sizes or name in self.listings or self._is_output(name):
                continue
            if access is Access.LIST and self._is_input_folder(path) and os.path.isdir(path):
                new.listings[name] = self.listings[name] = self._listing(name)
            elif access is Access.READ and self._is_input(path) and os.path.isfile(path):
                with suppress(OSError):
                    new.sizes[name] = size = os.path.getsize(path)
                    if digest := self._has_room_for(name) and self._contents(name):
                        new.digests[name] = digest
                    self._add_file(name, size, digest or None)
        return None if new == FilesUsed() else new

    def _add_file(self, name: str, size: int, digest: str | None) -> None:
        self.sizes[name] = size
        if digest:
            self.digests[name] = digest
            self._files_read[_type_of(name)] += 1
            self._bytes_read[_type_of(name)] += min(size, MOST_BLOCKS * BLOCK)

    def _has_room_for(self, name: str) -> bool:
        kind = _type_of(name)
        return self._files_read[kind] < MOST_FILES and self._bytes_read[kind] < MOST_BYTES

    def _has_other_size(self, name: str) -> bool:
        try:
            return os.path.getsize(self._places.path_of(name)) != self.sizes[name]
        except OSError:
            return not self._may_come_back(name)

    def _may_come_back(self, name: str) -> bool:
        """Whether it is missing from a cache, into which the function will download it again."""
        path = self._places.path_of(name)
        return not os.path.exists(path) and self._is_cached(path)

    def _contents(self, name: str) -> str | None:
        digest = xxhash.xxh3_64()
        with suppress(OSError), open(self._places.path_of(name), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            step = max(BLOCK, (size - BLOCK) // (MOST_BLOCKS - 1))
            for start in range(0, size, step)[:MOST_BLOCKS]:
                file.seek(start)
                digest.update(file.read(BLOCK))
            return digest.hexdigest()
        return None

    def _listing(self, name: str) -> str:
        with suppress(OSError):
            folder = Path(self._places.path_of(name)).resolve()
            ours = [one.name for one in (self._run, *self._run.parents) if one.parent == folder]
            names = sorted(set(os.listdir(folder)) - set(ours))
            return hash_of([one for one in names if one[0] != "." and not one.endswith(_NO_INPUT)])
        return "missing"

    def _is_output(self, name: str) -> bool:
        """Whether trials wrote it, or made or moved a folder that it is in."""
        while name and name not in self._written:
            name = name.rpartition("/")[0]
        return bool(name)

    def _is_input(self, path: str) -> bool:
        folder, name = os.path.split(path)
        # Each scan adds to its journal, even if it reuses all trials.
        return name != JOURNAL and self._is_input_folder(folder)

    def _holds_inputs(self, folder: str) -> bool:
        """False for the run's own folder, and for those of libraries, the system and caches."""
        if "\0" in folder or is_system_folder(folder):
            return False
        if self._is_cached(folder) and not _DOWNLOADED_DATA.search(folder + "/"):
            return False
        return not Path(folder).resolve().is_relative_to(self._run)

    def _is_cached(self, path: str) -> bool:
        jax = sys.modules.get("jax")
        caches = [*map(os.environ.get, _CACHES), jax and jax.config.jax_compilation_cache_dir]
        is_hidden = self._places.name_of(path).startswith(("~/.", "<temporary>/."))
        return is_hidden or _is_within(path, tuple(os.path.abspath(str(c)) for c in caches if c))


def _type_of(name: str) -> str:
    """Without digits, as in "train.tfrecord-00001-of-00016"."""
    return re.sub(r"\d", "", os.path.splitext(name)[1].lower())


def _is_within(path: str, folders: tuple[str, ...]) -> bool:
    return (path + os.sep).startswith(tuple(folder + os.sep for folder in folders))
