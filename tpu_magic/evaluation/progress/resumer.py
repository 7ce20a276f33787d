"""Resuming inside an evaluation.

The model function simply runs again. Each `fit` for which a state was saved takes it up when
training begins, and runs only the epochs after it.
"""

import time
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import keras

from tpu_magic.backends.seeding import random_state, set_random_state
from tpu_magic.common.notices import inform
from tpu_magic.data.weights import array_digest, is_large, weight_digest
from tpu_magic.evaluation.progress.callback_state import CallbackStates, NotExact
from tpu_magic.evaluation.progress.saving import Progress
from tpu_magic.evaluation.watcher import Watcher
from tpu_magic.fitting.context import RunningFit
from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import is_users
from tpu_magic.identity.reach import reach
from tpu_magic.identity.variables import variables_of
from tpu_magic.upstream.keras_trainer import all_layers
from tpu_magic.upstream.keras_training import set_initial_epoch


class Resumer(keras.callbacks.Callback):
    """The callback that saves one `fit`'s state, and takes it up again.

    It comes after `watcher` and `callbacks`, so that it sees them at the end of their epoch.
    """

    def __init__(
        self,
        progress: Progress,
        watcher: Watcher,
        call: RunningFit,
        callbacks: Sequence[keras.callbacks.Callback],
    ) -> None:
        super().__init__()
        self.progress, self._watcher, self._call = progress, watcher, call
        self._callbacks = callbacks
        self._file = progress.next_file()
        self._epochs: dict[int, Mapping[str, Any]] = {}
        self._has_skipped_epochs = False

    def on_train_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        self._began = time.monotonic()
        self._callback_states = CallbackStates(self._callbacks, self.model)
        given = self.progress.given_weights(self.model)
        self._given = set(given)
        try:
            if state := self.progress.load(self._file, given):
                self._check(state)
                self._restore(state)
        except NotExact as reason:
            self.progress.start_again(reason)

    def on_epoch_begin(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self._leave_later_fits_alone()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self._epochs[epoch] = dict(logs or {})
        ends_fit = self.model.stop_training or epoch + 1 == self.params["epochs"]
        if self.progress.is_due(ends_fit=ends_fit):
            self.progress.save(self._file, self.state, self._given)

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
            "variables": [variable.value for variable in self._variables()],
            "random": random_state(),
        }

    def _check(self, state: Mapping[str, Any]) -> None:
        now = self._description()
        if changed := [what for what in now if now[what] != state["fit"][what]]:
            raise NotExact(f"`fit` now has other {changed[0]} than when its state was saved")
        self._callback_states.check(state["callbacks"])

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._epochs = dict(state["epochs"])
        for variable, value in zip(self._variables(), state["variables"], strict=True):
            # A frozen weight keeps its array, which other trials may share.
            if not is_large(variable) or array_digest(value) != weight_digest(variable):
                variable.assign(value)
        self._callback_states.restore(state["callbacks"], self._epochs)
        self._watcher.restore(state["watcher"], list(self._epochs.values()))
        self._skip_passes()
        set_random_state(state["random"])
        self._began -= state["seconds"]
        self.progress.context.resumed_seconds += state["seconds"]

        self.model.stop_training = state["is_stopped"]
        epoch = self.params["epochs"] if state["is_stopped"] else max(self._epochs) + 1
        set_initial_epoch(self.model, epoch)
        self._has_skipped_epochs = True
        if epoch < self.params["epochs"]:
            inform(f"Trial {self.progress.context.evaluation.trial} goes on after epoch {epoch}.")
        if self._call.feeds["train"].table is None:
            inform(
                "A resumed `fit` reads its stream from the start, so its rows, and their order, "
                "may differ from those of an unbroken run."
            )

    def _skip_passes(self) -> None:
        for logs in self._epochs.values():
            for phase, feed in self._call.feeds.items():
                if phase == "train" or any(name.startswith("val_") for name in logs):
                    feed.skip_pass()

    def _leave_later_fits_alone(self) -> None:
        if self._has_skipped_epochs:
            self._has_skipped_epochs = False
            set_initial_epoch(self.model, None)

    def _description(self) -> dict[str, Any]:
        """What must be the same for a saved state to belong to this `fit`."""
        if _draws_from_tensorflow(self.model):
            raise NotExact("its model uses TensorFlow's random numbers, and not `keras.random`")
        return {
            "rows": ", ".join(feed.digest() for feed in self._call.feeds.values()),
            "epochs": self.params["epochs"],
            "weights": [f"{one.dtype}{list(one.shape)}" for one in self._variables()],
            "callbacks": [type(callback).__name__ for callback in self._callbacks],
        }

    def _variables(self) -> list[keras.Variable]:
        """All that training changes. The model's variables include the seeds of its dropout."""
        model = self.model
        optimizers = [model.optimizer, *vars(model).values()]  # A GAN has two of its own.
        found = {id(one): one for one in optimizers if isinstance(one, keras.Optimizer)}.values()
        slots = [variable for optimizer in found for variable in optimizer.variables]
        # Keras lists neither a stateful layer's state nor the variables that a loss reads.
        recurrent = (one for one in all_layers(model) if isinstance(one, keras.layers.RNN))
        unlisted = reach(model.loss, {"states": [list(one.states or ()) for one in recurrent]})
        outside = [one for _, one in unlisted.objects if isinstance(one, keras.Variable)]
        return [*model.variables, *slots, *model.metrics_variables, *outside]


def _draws_from_tensorflow(model: keras.Model) -> bool:
    """Whether the user's own layers seem to call the likes of `tf.random.normal`.

    Their state is inside TensorFlow's kernels, where nothing can read it.
    """
    if keras.config.backend() != "tensorflow":
        return False
    layers = all_layers(model)
    code = [model.loss, *map(type, layers), *(getattr(one, "function", None) for one in layers)]
    for _, function in reach(code).objects:
        if isinstance(function, FunctionType) and is_users(function):
            modules = {getattr(one.value, "__name__", None) for one in variables_of(function)}
            names = bytecode.names(function.__code__)
            if "tensorflow" in modules and any(n.startswith(("random", "dropout")) for n in names):
                return True
    return False
