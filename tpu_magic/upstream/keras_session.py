"""The objects in which Keras keeps its state for a thread, so that they can be exchanged."""

import threading
from importlib import import_module

from tpu_magic.upstream.names import PrivateName

_TRACKER = PrivateName(
    "keras.src.backend.common.global_state",
    "GLOBAL_STATE_TRACKER",
    speeds_up="training together",
)


class Sessions:
    """A session holds the layer names in use, the global seed generator and any open scopes."""

    def __init__(self) -> None:
        self.is_available = _TRACKER.get() is not None
        self._module = vars(import_module(_TRACKER.home)) if self.is_available else {}

    def current(self) -> threading.local:
        return self._module[_TRACKER.name]

    def use(self, session: threading.local) -> None:
        self._module[_TRACKER.name] = session

    def copy(self) -> threading.local:
        """Of the current one. Its lists are stacks of open scopes, which must not be shared."""
        session = threading.local()
        for name, value in vars(self.current()).items():
            setattr(session, name, list(value) if type(value) is list else value)
        return session
