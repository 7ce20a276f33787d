"""What belongs to the whole process, yet must seem to belong to each evaluation."""

import copy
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
    numpy_bits: np.random.BitGenerator
    numpy_random: Any
    streams: tuple[TextIO, TextIO]
    warnings: list[Any]


class Switchboard:
    """Exchanges the process's state as evaluations take turns."""

    def __init__(self) -> None:
        self._sessions = Sessions()
        self._installed = self.save()

    def save(self) -> ProcessState:
        """The state as it is now. If it may have changed, save it before installing another."""
        self._installed = ProcessState(
            self._sessions.current(),
            Settings.current(),
            random.getstate(),
            np.random.get_bit_generator(),
            np.random.get_state(legacy=False),
            (sys.stdout, sys.stderr),
            [getattr(warnings, name) for name in _OF_WARNINGS],
        )
        return self._installed

    def fork(self, streams: tuple[TextIO, TextIO]) -> ProcessState:
        """The state that a new evaluation starts from."""
        bits = copy.deepcopy(self._installed.numpy_bits)
        session = self._sessions.copy()
        return replace(self._installed, session=session, numpy_bits=bits, streams=streams)

    def install(self, state: ProcessState) -> None:
        before, self._installed = self._installed, state
        self._sessions.use(state.session)
        if state.settings != before.settings:
            state.settings.apply()
        random.setstate(state.python_random)
        np.random.set_bit_generator(state.numpy_bits)  # Much quicker than setting its state.
        if state.numpy_random["has_gauss"]:  # Normal values are drawn in pairs.
            np.random.set_state(state.numpy_random)
        sys.stdout, sys.stderr = state.streams
        vars(warnings).update(zip(_OF_WARNINGS, state.warnings, strict=True))
