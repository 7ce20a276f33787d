"""Resuming inside an evaluation.

The model function simply runs again. Each `fit` for which a state was saved takes it up when
training begins, and runs only the epochs after it.
"""

import glob
import io
import random
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback, CSVLogger, History, LambdaCallback, ModelCheckpoint

from tpu_magic.backends.settings import random_state, set_random_state
from tpu_magic.common.notices import inform
from tpu_magic.data.weights import array_digest, is_large, weight_digest
from tpu_magic.evaluation.progress.saving import NotExact, SavedProgress
from tpu_magic.evaluation.snapshots import SCALARS, Members, Snapshots, Weight
from tpu_magic.evaluation.watcher import Watcher
from tpu_magic.fitting.context import RunningFit
from tpu_magic.identity import bytecode
from tpu_magic.identity.reach import (
    has_users_state,
    is_users,
    is_users_code,
    members_of,
    reach,
    state_of,
    variables_of,
)
from tpu_magic.upstream.keras_trainer import RESTORED_EPOCH, all_layers

# Set by `fit`, or worked out again in the first epoch that runs.
_NOT_STATE = ("params", "monitor_op", "min_delta", "append_header")
# Any use changes these, and their state is not read.
_CONSUMED = (Iterator, random.Random, np.random.RandomState, np.random.Generator)


class Resumer(Callback):
    """The callback that saves one `fit`'s state, and takes it up again.

    It comes after `watcher` and `callbacks`, so that it sees them at the end of their epoch.
    """

    def __init__(
        self,
        progress: SavedProgress,
        watcher: Watcher,
        call: RunningFit,
        callbacks: Sequence[Callback],
    ) -> None:
        super().__init__()
        self.progress, self._watcher, self._call = progress, watcher, call
        self._callbacks = callbacks
        self._file = next(progress.file_names)
        self._epochs: dict[int, Mapping[str, Any]] = {}
        self._has_skipped_epochs = False

    def on_train_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        self._began = time.monotonic()
        self._callback_states = CallbackStates(self._callbacks, self.model)
        given = self.progress.given_weights(self.model)
        self._given = set(given)
        try:
            if state := self.progress.load(self._file, given):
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

    def _restore(self, state: Mapping[str, Any]) -> None:
        """Raises NotExact, before it changes anything, if the state does not fit."""
        now = self._description()
        if changed := [what for what in now if now[what] != state["fit"][what]]:
            raise NotExact(f"`fit` now has other {changed[0]} than when its state was saved")
        self._callback_states.restore(state["callbacks"], dict(state["epochs"]))
        self._epochs = dict(state["epochs"])
        for variable, value in zip(self._variables(), state["variables"], strict=True):
            # A frozen weight keeps its array, which other trials may share.
            if not is_large(variable) or array_digest(value) != weight_digest(variable):
                variable.assign(value)
        self._watcher.restore(state["watcher"], list(self._epochs.values()))
        self._skip_passes()
        set_random_state(state["random"])
        self._began -= state["seconds"]
        self.progress.context.resumed_seconds += state["seconds"]

        self.model.stop_training = state["is_stopped"]
        epoch = self.params["epochs"] if state["is_stopped"] else max(self._epochs) + 1
        RESTORED_EPOCH.set(self.model, epoch)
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
            RESTORED_EPOCH.set(self.model, None)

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
        unlisted = reach([model.loss, *(list(one.states or ()) for one in recurrent)])
        outside = [one for _, one in unlisted if isinstance(one, keras.Variable)]
        return [*model.variables, *slots, *model.metrics_variables, *outside]


def _draws_from_tensorflow(model: keras.Model) -> bool:
    """Whether the user's own layers seem to call the likes of `tf.random.normal`.

    Their state is inside TensorFlow's kernels, where nothing can read it.
    """
    if keras.config.backend() != "tensorflow":
        return False
    layers = all_layers(model)
    code = [model.loss, *map(type, layers), *(getattr(one, "function", None) for one in layers)]
    for _, function in reach(code):
        if isinstance(function, FunctionType) and is_users(function):
            modules = {getattr(one.value, "__name__", None) for one in variables_of(function)}
            names = bytecode.names(function.__code__)
            if "tensorflow" in modules and any(n.startswith(("random", "dropout")) for n in names):
                return True
    return False


class CallbackStates:
    """The callbacks of one `fit`. Keras's own can be saved, and others must not change."""

    def __init__(self, callbacks: Sequence[Callback], model: keras.Model) -> None:
        self._callbacks, self._model = callbacks, model
        # Each is named by what a change means. They are samples: a callback may hold a data set.
        self._snapshots = Snapshots(room=0)
        self._unwatched: list[str] = []  # The same for what may change unseen.
        with_own_code = [one for one in callbacks if _unsaved(one) or not _is_stock(type(one))]
        for callback in with_own_code:
            self._watch(callback)
        if with_own_code:
            reason = "a callback has changed a setting of the model or of its optimizer"
            for owner in (*all_layers(model), model.optimizer):
                self._snapshots.append(Members(reason, owner, _settings_of))

    def state(self) -> list[dict[str, Any]]:
        if reasons := self._unwatched or [one.name for one in self._snapshots.changed()]:
            raise NotExact(reasons[0])
        return [{"attributes": _saved(one), **_checkpoint_files(one)} for one in self._callbacks]

    def restore(
        self, states: Sequence[Mapping[str, Any]], epochs: Mapping[int, Mapping[str, Any]]
    ) -> None:
        pairs = list(zip(self._callbacks, states, strict=True))
        for callback, state in pairs:
            if gone := set(state.get("files", ())) - set(_numbered_files(callback)):
                raise NotExact(f"the checkpoint {min(gone)} is gone")
        for callback, state in pairs:
            vars(callback).update(state["attributes"])
            if "file" in state:  # Another fit or trial may have written there since.
                Path(callback.filepath).parent.mkdir(parents=True, exist_ok=True)
                Path(callback.filepath).write_bytes(state["file"].tobytes())
            is_emptied = isinstance(callback, CSVLogger) and not callback.append
            if is_emptied or isinstance(callback, History):
                for epoch, logs in epochs.items():
                    callback.on_epoch_end(epoch, dict(logs))

    def _watch(self, callback: Callback) -> None:
        """Take snapshots of all that its code can reach, but for the model that is saved."""
        reason = f"the callback {type(callback).__name__} has a state of its own"
        snapshots, model = self._snapshots, self._model
        saved = set(map(id, (*model.variables, *getattr(model.optimizer, "variables", ()))))
        snapshots.append(Members(reason, callback, _unsaved))
        for _, value in reach(type(callback), _unsaved(callback)):
            if snapshots.add(reason, value):
                continue
            if is_users_code(value):
                snapshots.append(Members(reason, value, _variables_named))
            elif isinstance(value, keras.Variable | keras.Layer):
                variables = getattr(value, "variables", [value])
                snapshots += [Weight(reason, one) for one in variables if id(one) not in saved]
            elif isinstance(value, _CONSUMED) and not isinstance(value, io.IOBase):
                self._unwatched.append(reason)
            elif isinstance(value, type | ModuleType) and is_users(value):
                snapshots.append(Members(reason, value, members_of))
            elif has_users_state(value):
                snapshots.append(Members(reason, value, state_of))


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("keras.")


def _saved(callback: Callback) -> dict[str, Any]:
    """The counters, scores and weights in one of Keras's callbacks, or in a subclass of one."""
    stock = next(filter(_is_stock, type(callback).__mro__), Callback)
    if stock in (Callback, LambdaCallback, History, keras.callbacks.ProgbarLogger):
        return {}
    state = vars(callback).items()
    return {name: value for name, value in state if name not in _NOT_STATE and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, np.ndarray | str) for item in value)
    return value is None or isinstance(value, int | float | np.generic)


def _unsaved(callback: Callback) -> dict[str, Any]:
    """The attributes that may hold a state of the user's own, such as a schedule's closure."""
    saved, is_stock = _saved(callback), _is_stock(type(callback))
    return {
        name: value
        for name, value in vars(callback).items()
        if name not in saved and name not in _NOT_STATE and value is not callback.model
        if callable(value) or not is_stock
    }


def _variables_named(function: FunctionType) -> dict[str, Any]:
    """Its globals and enclosing variables, such as a counter."""
    return {variable.name: variable.value for variable in variables_of(function)}


def _settings_of(owner: keras.Layer | keras.Optimizer | None) -> dict[str, Any]:
    """What a callback may set, such as `layer.trainable`, `dropout.rate` or `optimizer.beta_1`."""
    settings = {name: getattr(owner, name, None) for name in ("trainable", "optimizer")}
    for name, value in getattr(owner, "__dict__", {}).items():
        # Keras sets flags such as `stop_training` in every `fit`.
        if isinstance(value, SCALARS) and not name.startswith(("_", "stop_")):
            settings[name] = value
    return settings


def _checkpoint_files(callback: Callback) -> dict[str, Any]:
    """The function may load them after `fit`, and the disk may be a new one by then."""
    if not isinstance(callback, ModelCheckpoint):
        return {}
    path = Path(callback.filepath)
    if path.is_file():
        return {"file": np.fromfile(path, np.uint8)}
    return {"files": _numbered_files(callback)}


def _numbered_files(callback: Callback) -> list[str]:
    """The files that match a path such as "epoch-{epoch:02d}.keras"."""
    path = str(getattr(callback, "filepath", ""))
    return glob.glob(re.sub(r"\{.*?\}", "*", glob.escape(path)))
