"""What belongs to the whole process, yet must seem to belong to each evaluation."""

import random
import sys
import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any, TextIO

import numpy as np

from tpu_magic.backends.settings import Settings
from tpu_magic.upstream.keras_session import Sessions

# What `warnings.catch_warnings` replaces.
_OF_WARNINGS = [n for n in ("filters", "showwarning", "_showwarnmsg_impl") if n in vars(warnings)]


@dataclass(frozen=True, slots=True)
class ProcessState:
    session: threading.local
    settings: Settings
    python_random: Any
    numpy_random: Any
    streams: tuple[TextIO, TextIO]
    warnings: list[Any]


class Switchboard:
    """Exchanges the process's state as evaluations take turns."""

    def __init__(self) -> None:
        self._sessions = Sessions()
        self._installed = self.save()

    def save(self, *, same_settings: bool = False) -> ProcessState:
        """The state as it is now. It must be saved before another is installed."""
        self._installed = ProcessState(
            self._sessions.current(),
            self._installed.settings if same_settings else Settings.current(),
            random.getstate(),
            np.random.get_state(),
            (sys.stdout, sys.stderr),
            [getattr(warnings, name) for name in _OF_WARNINGS],
        )
        return self._installed

    def fork(self, streams: tuple[TextIO, TextIO]) -> ProcessState:
        """The state that a new evaluation starts from."""
        return replace(self._installed, session=self._sessions.copy(), streams=streams)

    def install(self, state: ProcessState) -> None:
        before, self._installed = self._installed, state
        self._sessions.use(state.session)
        if state.settings != before.settings:
            state.settings.apply()
        random.setstate(state.python_random)
        np.random.set_state(state.numpy_random)
        sys.stdout, sys.stderr = state.streams
        vars(warnings).update(zip(_OF_WARNINGS, state.warnings, strict=True))
