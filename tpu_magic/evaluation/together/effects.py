"""The guard that hears what an evaluation is about to do outside its own objects and folder."""

import functools
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import h5py
import jax
import keras
import tqdm

from tpu_magic.common.patching import patched
from tpu_magic.evaluation.together.tasks import Task, TaskQueue
from tpu_magic.storage.drive import remove

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events, by what they do to the paths among their arguments.
_REMOVALS = ("os.remove", "os.rmdir")
_WRITES: tuple[str, ...] = (
    *_REMOVALS,
    "os.mkdir",
    "os.rename",
    "os.link",
    "os.symlink",
    "os.truncate",
)
_WRITES += ("shutil.rmtree", "sqlite3.connect")
_READS = ("os.listdir", "os.scandir")
_TEMPORARIES = ("tempfile.mkdtemp", "tempfile.mkstemp")
_OTHERS = {
    "os.chdir": "change the working directory",
    "os.putenv": "set environment variables",
    "os.unsetenv": "set environment variables",
    "os.system": "run other programs",
    "os.forkpty": "run other programs",
    "subprocess.Popen": "run other programs",
    "socket.connect": "use the network",
    "builtins.input": "read the keyboard",
}
_OF_PYPLOT = ("figure", "gcf", "new_figure_manager")
_EVENTS = frozenset({"open", *_WRITES, *_READS, *_TEMPORARIES, *_OTHERS})
_add_audit_hook = functools.cache(sys.addaudithook)  # Once.
_listening: list["EffectGuard"] = []


class EffectGuard:
    """Hears an effect through an audit hook before it happens, and abandons the younger tasks."""

    def __init__(self, queue: TaskQueue) -> None:
        self._queue = queue
        self._ignored = _library_folders()
        # What an attempt may have made, and the next one must not find.
        self._made: WeakKeyDictionary[Task, list[Path]] = WeakKeyDictionary()

    @contextmanager
    def listening(self) -> Iterator[None]:
        _add_audit_hook(_audit)
        drawing = functools.partial(self._effect, "draw with pyplot")
        pyplot = sys.modules.get("matplotlib.pyplot")  # Keras imports it, if it can.
        # These raise no audit event. The first two open their files natively.
        calls: list[tuple[Any, str, Callable[..., None]]] = [
            (h5py.File, "__init__", self._hdf5),
            (keras.callbacks.TensorBoard, "set_model", self._tensorboard),
            (tqdm.tqdm, "__new__", functools.partial(self._effect, "show a progress bar of tqdm")),
            *((pyplot, name, drawing) for name in _OF_PYPLOT if pyplot),
        ]
        with ExitStack() as stack:
            _listening.append(self)
            stack.callback(_listening.remove, self)
            for owner, name, hear in calls:
                stack.enter_context(_heard_by(hear, owner, name))
            yield

    def begin(self, task: Task) -> None:
        folder, progress = task.evaluation.folder, task.evaluation.progress_folder
        self._made[task] = [_real(progress)] + ([] if folder.exists() else [_real(folder)])

    def undo(self, task: Task) -> None:
        """Remove what an attempt has made. It may rest on a wrong view."""
        for path in self._made.pop(task, ()):
            with suppress(OSError):
                remove(path)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (task := self._queue.current()) is None:
            return
        if event == "open":
            self._file(arguments[0], writes=bool(arguments[2] & _WRITING), spares_folders=True)
        elif event in _READS:
            self._file(arguments[0], writes=False)
        elif event in _TEMPORARIES:
            self._made[task].append(_real(os.fsdecode(arguments[0])))
        elif event in _WRITES:
            # A name within an open directory is a step of `rmtree`, which has its own event.
            if event not in _REMOVALS or arguments[-1] in (None, -1):
                for argument in arguments:
                    self._file(argument, writes=True, spares_folders=event == "os.mkdir")
        # Code that seeds everything sets the same variables in each trial.
        elif event != "os.putenv" or not (self._queue.is_alone(task) or _is_set(*arguments)):
            self._effect(_OTHERS[event])

    def _hdf5(self, _: h5py.File, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        self._file(name, writes=mode != "r")

    def _tensorboard(self, callback: keras.callbacks.TensorBoard, model: keras.Model) -> None:
        self._file(os.path.join(callback.log_dir, "train"), writes=True)

    def _file(self, given: Any, *, writes: bool, spares_folders: bool = False) -> None:
        """`spares_folders` says that the call changes nothing if the path is a folder already."""
        task = self._queue.current()
        if task is None or not isinstance(given, str | bytes | os.PathLike):
            return
        name = os.fsdecode(given)
        if name.startswith(self._ignored) or name in (":memory:", "") or "\0" in name:
            return
        path, folder = _real(name), _real(task.evaluation.folder)
        own = [folder, *self._made[task]]
        if any(map(path.is_relative_to, own)) or str(path).startswith(self._ignored):
            return
        if spares_folders and (os.path.isdir(path) or any(path in one.parents for one in own)):
            return
        if writes:
            self._effect(f"write the file {name!r}, outside `trial().folder`")
        elif path.is_relative_to(folder.parent):
            self._effect("read the folders of other trials")

    def _effect(self, what: str, /, *args: Any, **kwargs: Any) -> None:
        if self._queue.current() and not _is_filling_a_cache():
            self._queue.abandon_younger(f"they {what}")


def _heard_by(hear: Callable[..., None], owner: Any, name: str) -> AbstractContextManager[None]:
    """For a block, `hear` gets the arguments of each call of `owner.name` first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        hear(*args, **kwargs)
        return original(*args, **kwargs)

    return patched(owner, name, call)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """A hook cannot be removed, and is called very often: it must cost next to nothing."""
    if _listening and event in _EVENTS:
        _listening[-1].hear(event, arguments)


def _is_set(name: bytes, value: bytes) -> bool:
    return os.environ.get(os.fsdecode(name)) == os.fsdecode(value)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _library_folders() -> tuple[str, ...]:
    """Where libraries read and write for their own ends."""
    tempfile.gettempdir()  # Its first call writes a file.
    installed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    folders = ["/proc", "/sys", "/dev", os.path.dirname(os.__file__), *installed]
    folders += [os.path.expanduser("~/.cache/matplotlib"), jax.config.jax_compilation_cache_dir]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders if folder)


def _is_filling_a_cache() -> bool:
    """An import, or a download from Hugging Face, gives the same whoever comes first.

    An error would also leave it half done.
    """
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(
        code.co_filename.startswith("<frozen importlib") or code.co_name == "hf_hub_download"
        for code in codes
    )
