"""The guards, which notice what would make training together end otherwise than one at a time.

One compares snapshots of what evaluations can reach in memory, and can undo a change. The other
hears what an evaluation is about to do outside the process, before that happens.
"""

import functools
import inspect
import logging
import math
import os
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax
import keras
import numpy as np
import pandas as pd
import psutil
import tqdm

from tpu_magic.common.patching import patched
from tpu_magic.data.arrays import only_describes
from tpu_magic.evaluation.isolation import ARGUMENT_NAMES, SharedKeras, protected, set_by_keras
from tpu_magic.evaluation.runner import Evaluation, Setup
from tpu_magic.evaluation.snapshots import Members, Snapshots
from tpu_magic.evaluation.together.tasks import Task, TaskQueue
from tpu_magic.identity import bytecode
from tpu_magic.identity.file_access import (
    WRITING,
    auditing,
    is_importing,
    is_system_folder,
    preceded_by,
)
from tpu_magic.identity.fingerprint import KNOWN_BY_REPR
from tpu_magic.identity.reach import (
    PROCESS_GENERATORS,
    has_users_state,
    is_users,
    reach,
    variables_of,
)
from tpu_magic.storage.disk import remove

_TIMERS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
_CLOCKS = {*_TIMERS, *(f"{name}_ns" for name in _TIMERS), "default_timer", "now", "utcnow", "today"}
_READS_A_CLOCK = "they read a clock, `{}`, which would run on while others train"
# Up to the first, comparing everything takes about a millisecond.
_SMALL_TOTAL_BYTES, _SMALL_VALUE_BYTES = 8 << 20, 256 << 10
_STATELESS = (
    *(*KNOWN_BY_REPR, np.generic, np.ufunc, jax.Array, pd.Index, tuple, frozenset),
    *(types.EllipsisType, types.MappingProxyType, types.GenericAlias),
    *(type, types.ModuleType, property, functools.partial, functools.cached_property),
    np.ndarray,  # One that was not copied is read-only.
    logging.Logger,  # Its records are put in order.
)
_WITH_VARIABLES = (keras.Variable, keras.Layer, keras.Optimizer, keras.Metric)

# Audit events, by what they do to the paths among their arguments.
_REMOVALS = {"os.remove", "os.rmdir", "shutil.rmtree"}
_WRITES = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.truncate", "sqlite3.connect"}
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
_EVENTS = frozenset({"open", *_REMOVALS, *_WRITES, *_READS, *_TEMPORARIES, *_OTHERS})


class ValueGuard:
    """Snapshots of what evaluations can reach, from when a second joins until one is left."""

    def __init__(self, setup: Setup, shared: SharedKeras) -> None:
        self._setup, self._shared = setup, shared
        self.snapshots = Snapshots(room=psutil.virtual_memory().available // 4)
        self._seen: dict[int, Any] = {}
        self._homes: set[types.ModuleType] = set()  # The modules of the user's functions.
        self.is_overdue = False  # Whether the last look left out the large values.

    def watch(self, evaluation: Evaluation) -> str | None:
        """Add snapshots of what it can reach. If some of that cannot be watched, says what."""
        data = protected(self._setup.splits.arguments(evaluation.split))
        named = {
            "the model function": self._setup.model,
            "keras.saving.get_custom_objects()": keras.saving.get_custom_objects(),
            **dict(zip(ARGUMENT_NAMES, data, strict=True)),
            **{f"params[{name!r}]": value for name, value in evaluation.params.items()},
        }
        unseen = {name: value for name, value in named.items() if id(value) not in self._seen}
        waiting = reach(None, unseen)
        for name, value in waiting:  # It grows.
            if id(value) in self._seen or value in self._shared or id(value) in PROCESS_GENERATORS:
                continue  # Each evaluation has its own view of the last two.
            self._seen[id(value)] = value
            if inspect.isroutine(value) and getattr(value, "__name__", "") in _CLOCKS:
                return _READS_A_CLOCK.format(name)
            if inspect.isfunction(value) and is_users(value) and (reason := hazard_in(value)):
                return reason
            if (hidden := self._snapshot(name, value)) is None:
                kind = type(value).__name__
                return f"they share `{name}`, and a change to a {kind} cannot be undone"
            waiting += [(name, part) for _, part in reach(hidden)] if hidden else []
        if not all(one.is_whole for one in self.snapshots):
            return "their data is too large to be watched for changes"
        return None

    def change(self, *, may_put_off: bool = False) -> str | None:
        """What has changed. Large values are compared once for all younger ones in a row."""
        self.is_overdue = may_put_off and self.snapshots.size > _SMALL_TOTAL_BYTES
        for one in self.snapshots.changed(_SMALL_VALUE_BYTES if self.is_overdue else math.inf):
            if isinstance(one, Members) and isinstance(one.value, types.ModuleType):
                return f"they change the global `{one.differing()[0]}`"
            return f"they change `{one.name}`"
        return None

    def _snapshot(self, name: str, value: Any) -> tuple[Any, ...] | None:
        """Copy the state of `value` itself, and return what it holds that `reach` leaves out.

        None if its state is out of reach.
        """
        if self.snapshots.add(name, value):
            return (vars(value),) if has_users_state(value) and hasattr(value, "__dict__") else ()
        if isinstance(value, types.FunctionType) and is_users(value):
            if (home := sys.modules.get(value.__module__)) and home not in self._homes:
                self._homes.add(home)
                self.snapshots.append(Members(name, home, _defined_in))
            return (vars(value),)
        if isinstance(value, type | types.ModuleType) and is_users(value):
            self.snapshots.append(Members(name, value, _defined_in))
        elif inspect.isbuiltin(value):
            return (value.__self__,)  # As in `note = scores.append`.
        elif isinstance(value, keras.callbacks.Callback):
            self.snapshots.append(Members(name, value, _not_set_by_keras))
            functions = (one for one in vars(value).values() if callable(one))
            return tuple(one for one in functions if not isinstance(one, keras.Layer))
        elif not _is_stateless(value):
            return (vars(value),) if _has_only_attributes(value) else None
        return ()


def hazard_in(function: types.FunctionType) -> str | None:
    """Why evaluations that call `function` must run one at a time, if its bytecode shows it.

    The rules go by names. A false alarm costs only speed.
    """
    code = function.__code__
    if clocks := _CLOCKS & bytecode.attributes_read(code):
        return _READS_A_CLOCK.format(min(clocks))
    values = {variable.name: variable.value for variable in variables_of(function)}
    for name, is_load, path, sets_attribute in bytecode.uses(code):
        if name in ("eval", "exec", "globals"):
            return f"they call `{name}`, which can reach any global"
        # A snapshot would show this too, but only after all the training.
        appends = isinstance(values.get(name), list) and path == ("append",)
        # Each evaluation has its own settings of a global layer, such as `trainable`.
        sets = sets_attribute and not isinstance(values.get(name), keras.Layer)
        if appends or sets or not is_load:
            return f"they change `{name}`"
    return None


def _defined_in(owner: type | types.ModuleType) -> dict[str, Any]:
    """Its members, without those that Python adds, such as `__warningregistry__` and submodules."""
    items = vars(owner).items()
    return {k: v for k, v in items if type(v) is not types.ModuleType and str(k)[:2] != "__"}


def _not_set_by_keras(callback: keras.callbacks.Callback) -> dict[str, Any]:
    own = set_by_keras(callback)
    return {name: value for name, value in vars(callback).items() if name not in own}


def _is_stateless(value: Any) -> bool:
    if isinstance(value, _STATELESS) or only_describes(value):
        return True
    if inspect.isroutine(value) or inspect.isdatadescriptor(value):
        return not hasattr(value, "cache_info")  # A cache hands everyone the same object.
    library = type(value).__module__.partition(".")[0]
    return library in ("tpu_magic", "typing", "_abc") or (library == "jax" and callable(value))


def _has_only_attributes(value: Any) -> bool:
    """An object that is larger than one of a plain class has slots, or a state in native code."""
    is_small = type(value).__basicsize__ <= ValueGuard.__basicsize__
    is_plain = is_small or type(value) is types.SimpleNamespace
    return is_plain and hasattr(value, "__dict__") and not isinstance(value, _WITH_VARIABLES)


class EffectGuard:
    """Hears what a task is about to do outside its own folder, and abandons the younger tasks."""

    def __init__(self, queue: TaskQueue) -> None:
        self._queue = queue
        caches = (os.path.expanduser("~/.cache/matplotlib"), jax.config.jax_compilation_cache_dir)
        self._caches = [_real(folder) for folder in caches if folder]
        tempfile.gettempdir()  # Its first call writes a file.
        # What an attempt may have made, and the next one must not find.
        self._made: WeakKeyDictionary[Task, list[Path]] = WeakKeyDictionary()

    @contextmanager
    def listening(self) -> Iterator[None]:
        drawing = functools.partial(self._effect, "draw with pyplot")
        pyplot = sys.modules.get("matplotlib.pyplot")  # Keras imports it, if it can.
        # These raise no audit event. TensorBoard opens its files natively.
        calls: list[tuple[Any, str, Callable[..., None]]] = [
            (keras.callbacks.TensorBoard, "set_model", self._tensorboard),
            (tqdm.tqdm, "__new__", functools.partial(self._effect, "show a progress bar of tqdm")),
            *((pyplot, name, drawing) for name in _OF_PYPLOT if pyplot),
        ]
        with ExitStack() as stack:
            stack.enter_context(auditing(_EVENTS, self._hear))
            for owner, name, hear in calls:
                stack.enter_context(patched(owner, name, preceded_by(hear, getattr(owner, name))))
            yield

    def begin(self, task: Task) -> None:
        folder, progress = task.evaluation.folder, task.evaluation.progress_folder
        self._made[task] = [_real(progress)] + ([] if folder.exists() else [_real(folder)])

    def undo(self, task: Task) -> None:
        """Remove what an attempt has made. It may rest on a wrong view."""
        for path in self._made.pop(task, ()):
            with suppress(OSError):
                remove(path)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (task := self._queue.current()) is None:
            return
        if event == "open":
            writes = bool(arguments[2] & (WRITING | os.O_RDWR))
            self._file(arguments[0], writes=writes, spares_folders=True)
        elif event in _READS:
            self._file(arguments[0], writes=False)
        elif event in _TEMPORARIES:
            self._made[task].append(_real(os.fsdecode(arguments[0])))
        elif event in _REMOVALS:
            # A name within an open directory is a step of `rmtree`, which has its own event.
            if arguments[1] in (None, -1):
                self._file(arguments[0], writes=True)
        elif event in _WRITES:
            for argument in arguments:
                self._file(argument, writes=True, spares_folders=event == "os.mkdir")
        # Code that seeds everything sets the same variables in each trial.
        elif event != "os.putenv" or not (self._queue.is_alone(task) or _is_set(*arguments)):
            self._effect(_OTHERS[event])

    def _tensorboard(self, callback: keras.callbacks.TensorBoard, model: keras.Model) -> None:
        self._file(os.path.join(callback.log_dir, "train"), writes=True)

    def _file(self, given: Any, *, writes: bool, spares_folders: bool = False) -> None:
        """`spares_folders` says that the call changes nothing if the path is a folder already."""
        task = self._queue.current()
        if task is None or not isinstance(given, str | bytes | os.PathLike):
            return
        name = os.fsdecode(given)
        if name in (":memory:", "") or os.path.dirname(name) == "/dev":
            return
        path, folder = _real(name), _real(task.evaluation.folder)
        own = [folder, *self._made[task], *self._caches]
        if any(map(path.is_relative_to, own)) or is_system_folder(str(path.parent)):
            return
        if spares_folders and (os.path.isdir(path) or any(path in one.parents for one in own)):
            return
        if writes:
            self._effect(f"write the file {name!r}, outside `trial().folder`")
        elif path.is_relative_to(folder.parent):
            self._effect("read the folders of other trials")

    def _effect(self, what: str, /, *args: Any, **kwargs: Any) -> None:
        # An import, or a download from Hugging Face, gives the same whoever comes first. An error
        # would also leave it half done.
        if self._queue.current() and not is_importing(or_inside="hf_hub_download"):
            self._queue.abandon_younger(f"they {what}")


def _is_set(name: bytes, value: bytes) -> bool:
    return os.environ.get(os.fsdecode(name)) == os.fsdecode(value)


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
