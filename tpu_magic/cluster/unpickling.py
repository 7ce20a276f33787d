"""Bringing a user's own objects, such as layer classes and exceptions, back from a worker."""

import io
import linecache
import pickle
import re
from typing import Any

from ray import cloudpickle

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.upstream.ray_internals import FILL_CLASS, SENT_CLASSES

_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


class WorkerTraceback(Exception):
    """Shown as the cause of a worker's exception, whose own frames do not travel."""


def pack(value: object) -> bytes | None:
    """The pickled value, or None if that fails: the result that it belongs to must still arrive."""
    try:
        return cloudpickle.dumps(value)
    except Exception:  # Whatever some class's __reduce__ chooses to raise.
        return None


def unpack(packed: bytes | None) -> Any:
    """The value, or None if its class exists only on the worker or refuses its own arguments."""
    try:
        return packed and _KeepingOurClasses(io.BytesIO(packed)).load()
    except TpuMagicError:
        raise
    except Exception:
        return None


def with_source(traceback: str) -> str:
    """Fill in the lines of notebook cells, which only this process has."""

    def complete(frame: re.Match[str]) -> str:
        source = linecache.getline(frame[1], int(frame[2])).strip()
        return f"{frame[0]}    {source}\n" if source else frame[0]

    return _FRAME_WITHOUT_SOURCE.sub(complete, traceback)


class _KeepingOurClasses(pickle.Unpickler):
    """Leaves alone the classes that this process sent.

    Cloudpickle recognises such a class, and then overwrites its methods with the returning
    copies, which read the worker's snapshot of the notebook's globals instead of the live ones.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is not FILL_CLASS.get():
            return found
        return lambda cls, state: cls if cls in self._ours else found(cls, state)

    def load(self) -> Any:
        self._ours = set(SENT_CLASSES.get())
        return super().load()
