"""What the callbacks of a `fit` have learnt from its epochs so far."""

import glob
import io
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback, CSVLogger, History, LambdaCallback, ModelCheckpoint

from tpu_magic.evaluation.isolation.snapshots import SCALARS, Members, Snapshots, Weight
from tpu_magic.identity.provenance import has_users_state, is_users, members_of, state_of
from tpu_magic.identity.reach import reach
from tpu_magic.upstream.keras_trainer import all_layers

# Set by `fit`, or worked out again in the first epoch that runs.
_NOT_STATE = ("params", "monitor_op", "min_delta", "append_header")
# Any use changes these, and their state is not read.
_CONSUMED = (Iterator, random.Random, np.random.RandomState, np.random.Generator)


class NotExact(Exception):
    """Training could not go on from a saved state as if unbroken. The message says why."""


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

    def check(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Raise NotExact if `restore` would not do."""
        for callback, state in zip(self._callbacks, states, strict=True):
            if missing := set(state.get("files", ())) - set(_numbered_files(callback)):
                raise NotExact(f"the checkpoint {min(missing)} is gone")

    def restore(
        self, states: Sequence[Mapping[str, Any]], epochs: Mapping[int, Mapping[str, Any]]
    ) -> None:
        for callback, state in zip(self._callbacks, states, strict=True):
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
        snapshots += [Members(reason, callback, read) for read in (_unsaved, _variables_named)]
        for _, value in reach(type(callback), _unsaved(callback)).objects:
            if snapshots.add(reason, value) or isinstance(value, FunctionType | ModuleType):
                continue
            if isinstance(value, keras.Variable | keras.Layer):
                variables = getattr(value, "variables", [value])
                snapshots += [Weight(reason, one) for one in variables if id(one) not in saved]
            elif isinstance(value, _CONSUMED) and not isinstance(value, io.IOBase):
                self._unwatched.append(reason)
            elif isinstance(value, type) and is_users(value):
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


def _variables_named(callback: Callback) -> dict[str, Any]:
    """The globals and enclosing variables of its code, such as a counter."""
    variables = reach(type(callback), _unsaved(callback)).variables
    return {f"{one.scope} {one.name}": one.value for one in variables}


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
