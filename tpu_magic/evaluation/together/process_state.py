"""What belongs to the whole process, yet must seem to belong to each evaluation."""

import copy
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from tpu_magic.backends.settings import Settings
from tpu_magic.evaluation.isolation import SharedKeras
from tpu_magic.evaluation.snapshots import Members, Snapshot
from tpu_magic.upstream import keras_state
from tpu_magic.upstream.tensorflow_seeds import seed_state, set_seed_state

# What `redirect_stdout`, `redirect_stderr` and `warnings.catch_warnings` replace.
_ATTRIBUTES = [(sys, "stdout"), (sys, "stderr"), (warnings, "filters"), (warnings, "showwarning")]
_ATTRIBUTES += [(warnings, name) for name in ["_showwarnmsg_impl"] if name in vars(warnings)]


@dataclass(frozen=True, slots=True)
class ProcessState:
    session: threading.local
    settings: Settings
    python_random: Any
    numpy_bits: np.random.BitGenerator
    numpy_random: Any
    tensorflow_random: Any
    attributes: list[Any]
    callbacks: list[Members]
    # Each part of a shared model that the evaluation has changed: before, and after.
    model_parts: tuple[tuple[Snapshot, Snapshot], ...] = ()


class StateSwitcher:
    """Exchanges the process's state as evaluations take turns."""

    def __init__(self, shared: SharedKeras) -> None:
        self.shared = shared
        self._installed = self._of_scan = self._save()
        self._jax_options = dict(jax.config.values)

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """The block in which evaluations may run. The scan's own state comes back after it."""
        self._of_scan = self._save()
        try:
            yield
        finally:
            self.back_to_the_scan()

    def back_to_the_scan(self) -> None:
        self.install(self._of_scan)

    def keep_callbacks_of(self, state: ProcessState) -> None:
        """A global callback ends up as the last evaluation has left it."""
        self._of_scan = replace(self._of_scan, callbacks=state.callbacks)

    def changed_option(self) -> str | None:
        """JAX's options cannot be exchanged, because they decide the program that all share."""
        return next((f"they set JAX's option `{name}`" for name in self._changed_options()), None)

    def restore_options(self) -> None:
        for name in self._changed_options():
            jax.config.update(name, self._jax_options[name])

    def _changed_options(self) -> list[str]:
        now = jax.config.values
        return [name for name, value in self._jax_options.items() if now[name] != value]

    def _save(self) -> ProcessState:
        """The state as it is now. If it may have changed, save it before installing another."""
        self._installed = ProcessState(
            keras_state.session(),
            Settings.current(),
            random.getstate(),
            np.random.get_bit_generator(),
            np.random.get_state(legacy=False),
            seed_state(),
            [getattr(module, name) for module, name in _ATTRIBUTES],
            self.shared.callback_states(),
        )
        return self._installed

    def fork(self) -> ProcessState:
        """The state that a new evaluation starts from."""
        self.back_to_the_scan()
        self.shared.fork()
        return replace(
            self._of_scan,
            session=keras_state.copy_of_session(),
            numpy_bits=copy.deepcopy(self._of_scan.numpy_bits),
            callbacks=self.shared.callback_states(),
        )

    def take_out(self, *, was_quiet: bool) -> ProcessState:
        """The state of the evaluation that has just run. The shared models are put back.

        Keras's own code between two passes changes only callbacks, and parts that it has before.
        """
        if was_quiet:
            state, parts = self._installed, [part for part, _ in self._installed.model_parts]
        else:
            state, parts = self._save(), self.shared.structure.changed()
        if parts or state.callbacks:
            own = tuple((part, part.again()) for part in parts)
            state = replace(state, callbacks=self.shared.callback_states(), model_parts=own)
            for part in parts:
                part.restore()
        return state

    def install(self, state: ProcessState) -> None:
        before, self._installed = self._installed, state
        keras_state.use_session(state.session)
        if state.settings != before.settings:
            state.settings.apply()
        random.setstate(state.python_random)
        np.random.set_bit_generator(state.numpy_bits)  # Much quicker than setting its state.
        if state.numpy_random["has_gauss"]:  # Normal values are drawn in pairs.
            np.random.set_state(state.numpy_random)
        set_seed_state(state.tensorflow_random)
        for (module, name), value in zip(_ATTRIBUTES, state.attributes, strict=True):
            setattr(module, name, value)
        for callback in state.callbacks:
            callback.restore()
        for _, own in state.model_parts:
            own.restore()
