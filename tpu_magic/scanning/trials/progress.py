"""Resuming inside an evaluation.

The model function simply runs again. Each `fit` for which a state was saved takes it up when
training begins, and runs only the epochs after it.
"""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np

from tpu_magic.backends.seeding import random_state, set_random_state
from tpu_magic.common.notices import inform, notify
from tpu_magic.fitting.context import RunningFit
from tpu_magic.scanning.trials.callback_state import CallbackStates, NotExact
from tpu_magic.scanning.trials.changes import draws_from_tensorflow
from tpu_magic.scanning.trials.context import EvaluationContext
from tpu_magic.scanning.trials.progress_files import ProgressStore, pack, unpack
from tpu_magic.scanning.trials.watcher import Watcher
from tpu_magic.upstream.keras_training import set_initial_epoch

SECONDS_BETWEEN_SAVES = 60.0
LARGEST_SHARE_OF_TIME = 0.05
_FORMAT = 1
_REASON = "reason.txt"


class SavingBudget:
    """The time that a scan spends on saving. Evaluations that train together share it."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._spent = self._last_cost = 0.0

    def allows_a_save(self) -> bool:
        elapsed = time.monotonic() - self._started
        return self._spent + self._last_cost <= LARGEST_SHARE_OF_TIME * elapsed

    def spend(self, seconds: float) -> None:
        self._spent += seconds
        self._last_cost = seconds


class Progress:
    """The saved states of one evaluation: a file for each of its fits."""

    def __init__(
        self, context: EvaluationContext, store: ProgressStore, budget: SavingBudget
    ) -> None:
        self.context = context
        self._store, self._budget = store, budget
        self._started = self._last_saved = time.monotonic()
        self._fit_count = 0
        self._has_given_up = False

    @cached_property
    def earlier_obstacle(self) -> str | None:
        """Why the evaluation could save no state when it ran before."""
        reason = self._store.read(_REASON)
        return reason.decode(errors="replace") if reason else None

    def next_file(self, *, has_backup: bool) -> str:
        if self._fit_count == 0 and self.earlier_obstacle and not has_backup:
            self._tell_of_restart(self.earlier_obstacle)
        self._fit_count += 1
        return f"fit-{self._fit_count - 1}.npz"

    def load(self, name: str) -> dict[str, Any] | None:
        if (content := self._store.read(name)) is None:
            return None
        try:
            state = unpack(content)
        except ValueError:
            raise NotExact("its saved state is damaged") from None
        if state.get("format") != _FORMAT:
            raise NotExact("another version of tpu_magic saved its state")
        self._started -= SECONDS_BETWEEN_SAVES  # It has proved to be a long one.
        return state

    def start_again(self, reason: NotExact) -> None:
        self._store.clear()  # The states of later fits rest on this one.
        self._tell_of_restart(str(reason))

    def is_due(self, *, ends_fit: bool) -> bool:
        """In a long evaluation the end of a fit is saved too, or its last epochs would be lost."""
        if self._has_given_up or self.context.is_over:
            return False
        waited = time.monotonic() - (self._started if ends_fit else self._last_saved)
        return waited >= SECONDS_BETWEEN_SAVES and self._budget.allows_a_save()

    def save(self, name: str, resumer: "Resumer") -> None:
        started = time.monotonic()
        try:
            self._write(name, resumer)
        except OSError as error:
            notify(
                f"A trial's progress cannot be saved ({error.strerror or error}). It trains on, "
                "but a kill would lose its epochs."
            )
        self._last_saved = time.monotonic()
        self._budget.spend(self._last_saved - started)

    def _write(self, name: str, resumer: "Resumer") -> None:
        try:
            self._store.write(name, _packed({"format": _FORMAT, **resumer.state()}))
        except NotExact as reason:
            self._has_given_up = True  # For later fits too, which would rest on this one.
            inform(f"A trial's state in mid-training cannot be saved, because {reason}.")
            self._store.write(_REASON, str(reason).encode())

    def _tell_of_restart(self, reason: str) -> None:
        trial = self.context.evaluation.trial
        inform(f"Trial {trial} cannot go on where it stopped and starts again, because {reason}.")


class Resumer(keras.callbacks.Callback):
    """It comes after `watcher` and `callbacks`, so that it sees them at the end of their epoch."""

    def __init__(
        self,
        progress: Progress,
        watcher: Watcher,
        call: RunningFit,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        super().__init__()
        self._progress, self._watcher, self._call = progress, watcher, call
        self._callbacks = callbacks
        has_backup = any(isinstance(one, keras.callbacks.BackupAndRestore) for one in callbacks)
        self._file = progress.next_file(has_backup=has_backup)
        self._epochs: dict[int, Mapping[str, Any]] = {}
        self._has_skipped_epochs = False

    def on_train_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        self._began = time.monotonic()
        self._callback_states = CallbackStates(self._callbacks, self.model)
        try:
            if state := self._progress.load(self._file):
                self._check(state)
                self._restore(state)
        except NotExact as reason:
            self._progress.start_again(reason)

    def on_epoch_begin(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self._leave_later_fits_alone()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self._epochs[epoch] = dict(logs or {})
        ends_fit = self.model.stop_training or epoch + 1 == self.params["epochs"]
        if self._progress.is_due(ends_fit=ends_fit):
            self._progress.save(self._file, self)

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        self._leave_later_fits_alone()

    def state(self) -> dict[str, Any]:
        return {
            "fit": self._description(),
            "seconds": time.monotonic() - self._began,
            "epochs": list(self._epochs.items()),
            "is_stopped": bool(self.model.stop_training),
            "callbacks": self._callback_states.state(),
            "watcher": self._watcher.state(),
            "variables": [np.asarray(variable.numpy()) for variable in self._variables()],
            "random": random_state(),
        }

    def _check(self, state: Mapping[str, Any]) -> None:
        now = self._description()
        if changed := [what for what in now if now[what] != state["fit"].get(what)]:
            raise NotExact(f"`fit` now has other {changed[0]} than when its state was saved")
        self._callback_states.check(state["callbacks"])

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._epochs = dict(state["epochs"])
        for variable, value in zip(self._variables(), state["variables"], strict=True):
            variable.assign(value)
        self._callback_states.restore(state["callbacks"], self._epochs)
        self._watcher.restore(state["watcher"], list(self._epochs.values()))
        set_random_state(state["random"])
        self._began -= state["seconds"]
        self._progress.context.resumed_seconds += state["seconds"]

        self.model.stop_training = state["is_stopped"]
        epoch = self.params["epochs"] if state["is_stopped"] else max(self._epochs) + 1
        set_initial_epoch(self.model, epoch)
        self._has_skipped_epochs = True
        if epoch < self.params["epochs"]:
            inform(f"Trial {self._progress.context.evaluation.trial} goes on after epoch {epoch}.")

    def _leave_later_fits_alone(self) -> None:
        if self._has_skipped_epochs:
            self._has_skipped_epochs = False
            set_initial_epoch(self.model, None)

    def _description(self) -> dict[str, Any]:
        """What must be the same for a saved state to belong to this `fit`."""
        if (rows := self._call.rows_digest()) is None:
            raise NotExact("its `fit` reads a stream, whose place cannot be saved")
        if draws_from_tensorflow(self.model):
            raise NotExact("its model uses TensorFlow's random numbers, and not `keras.random`")
        return {
            "rows": rows,
            "epochs": self.params["epochs"],
            "weights": [f"{one.dtype}{list(one.shape)}" for one in self._variables()],
            "callbacks": [type(callback).__name__ for callback in self._callbacks],
        }

    def _variables(self) -> list[keras.Variable]:
        """Those of the model include the seeds of its dropout."""
        model = self.model
        optimizers = [model.optimizer, *vars(model).values()]  # A GAN has two of its own.
        found = {id(one): one for one in optimizers if isinstance(one, keras.Optimizer)}.values()
        slots = [variable for optimizer in found for variable in optimizer.variables]
        return [*model.variables, *slots, *model.metrics_variables]


def _packed(state: dict[str, Any]) -> bytes:
    try:
        return pack(state)
    except (TypeError, ValueError) as error:
        raise NotExact(f"its state cannot be saved: {error}") from None
