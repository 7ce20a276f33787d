"""Hearing of what Python code is about to do outside its own objects, before it does it."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Protocol

import h5py
import tqdm

from tpu_magic.common.patching import patched

# "create" opens a file to write, "make" makes a directory, and "own" a temporary one of either.
Access = Literal["read", "list", "create", "write", "make", "own"]


class Observer(Protocol):
    def file(self, path: Any, access: Access) -> None: ...

    def other(self, what: str, *, is_visible: bool) -> None:
        """`is_visible` says that another evaluation could tell whether it has happened."""


_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events: the access, the places of the paths, and that of a directory descriptor.
_OF_FILES: dict[str, tuple[Access, tuple[int, ...], int | None]] = {
    "os.listdir": ("list", (0,), None),
    "os.scandir": ("list", (0,), None),
    "os.mkdir": ("make", (0,), 2),
    "os.remove": ("write", (0,), 1),
    "os.rmdir": ("write", (0,), 1),
    "os.rename": ("write", (0, 1), 2),
    "os.link": ("write", (1,), 3),
    "os.symlink": ("write", (1,), 2),
    "os.truncate": ("write", (0,), None),
    "shutil.rmtree": ("write", (0,), 1),
    "sqlite3.connect": ("write", (0,), None),
    "tempfile.mkdtemp": ("own", (0,), None),
    "tempfile.mkstemp": ("own", (0,), None),
}
_OTHERS = {
    "os.chdir": "the working directory",
    "os.putenv": "environment variables",
    "os.unsetenv": "environment variables",
    "os.system": "other programs",
    "os.forkpty": "other programs",
    "subprocess.Popen": "other programs",
    "socket.connect": "the network",
    "builtins.input": "the keyboard",
}
_EVENTS = frozenset({"open", *_OF_FILES, *_OTHERS})
_observers: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[Callable[[], None]]:
    """Yields a function to call now and then, which takes in libraries imported since."""
    _add_audit_hook()
    open_hdf5 = h5py.File.__init__

    def hdf5_file(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        observer.file(name, "read" if mode == "r" else "write")  # HDF5 opens its files natively.
        open_hdf5(file, name, mode, *args, **kwargs)

    with ExitStack() as stack:

        def announce(owner: Any, name: str, what: str) -> None:
            original = getattr(owner, name)

            @functools.wraps(original)
            def call(*args: Any, **kwargs: Any) -> Any:
                observer.other(what, is_visible=False)
                return original(*args, **kwargs)

            stack.enter_context(patched(owner, name, call))

        @functools.cache
        def watch_figures() -> None:
            for name in ("figure", "gcf"):
                announce(sys.modules["matplotlib.pyplot"], name, "pyplot's current figure")

        _observers.append(observer)
        stack.callback(_observers.remove, observer)
        stack.enter_context(patched(h5py.File, "__init__", hdf5_file))
        stack.enter_context(patched(os, "stat", _Stat(os.stat, observer)))
        announce(tqdm.tqdm, "__new__", "a progress bar")
        yield lambda: watch_figures() if "matplotlib.pyplot" in sys.modules else None


class _Stat:
    """`os.stat` has no audit event, and is how code asks whether a file exists."""

    def __init__(self, stat: Callable[..., os.stat_result], observer: Observer) -> None:
        self._stat, self._observer = stat, observer

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        if options.get("dir_fd") is None and self._observer in _observers:
            self._observer.file(path, "read")
        return self._stat(path, **options)

    # `shutil` looks the function up in sets such as `os.supports_follow_symlinks`.
    def __eq__(self, other: object) -> bool:
        return other is self or other == self._stat

    def __hash__(self) -> int:
        return hash(self._stat)


@functools.cache
def _add_audit_hook() -> None:
    """A hook cannot be removed, and is called very often: it must cost next to nothing."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _observers and event in _EVENTS:
            _report(_observers[-1], event, arguments)

    sys.addaudithook(hook)


def _report(observer: Observer, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        observer.file(path, "create" if flags & _WRITING else "read")
    elif event in _OF_FILES:
        access, places, directory = _OF_FILES[event]
        # A name within an open directory is a step of `rmtree`, which has its own event.
        if directory is None or arguments[directory] in (None, -1):
            for place in places:
                observer.file("." if arguments[place] is None else arguments[place], access)
    elif not (event == "os.putenv" and _is_set(*arguments)):
        observer.other(_OTHERS[event], is_visible=True)


def _is_set(name: bytes, value: bytes) -> bool:
    return os.environ.get(os.fsdecode(name)) == os.fsdecode(value)
