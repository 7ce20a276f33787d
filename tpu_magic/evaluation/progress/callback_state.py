"""What the callbacks of a `fit` have learnt from its epochs so far."""

import glob
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.callbacks import (
    Callback,
    CSVLogger,
    History,
    LambdaCallback,
    ModelCheckpoint,
)

from tpu_magic.evaluation.progress.changes import CallbackWatch, settings_of

# Set by `fit`, or worked out again in the first epoch that runs.
_NOT_STATE = ("params", "monitor_op", "min_delta", "append_header")


class NotExact(Exception):
    """Training could not go on from a saved state as if unbroken. The message says why."""


class CallbackStates:
    """The callbacks of one `fit`. Keras's own can be saved, and others must not change."""

    def __init__(self, callbacks: Sequence[Callback], model: keras.Model) -> None:
        self._callbacks, self._model = callbacks, model
        self._own_code = [
            (callback, CallbackWatch(partial(_unsaved, callback), type(callback), model))
            for callback in callbacks
            if _unsaved(callback) or not _is_stock(type(callback))
        ]
        self._settings = settings_of(model) if self._own_code else []

    def state(self) -> list[dict[str, Any]]:
        for callback, watch in self._own_code:
            if watch.has_changed():
                raise NotExact(f"the callback {type(callback).__name__} has a state of its own")
        if self._own_code and settings_of(self._model) != self._settings:
            raise NotExact("a callback has changed a setting of the model or of its optimizer")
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
