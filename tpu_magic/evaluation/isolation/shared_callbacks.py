"""Callbacks that outlive a trial. Keras's own forget each trial."""

import copy
from collections.abc import Iterable
from typing import Any

import keras
from keras.callbacks import Callback, History, ModelCheckpoint

from tpu_magic.common.notices import inform
from tpu_magic.evaluation.isolation.snapshots import Members, Snapshot, own_copy

_MONITORS = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau, ModelCheckpoint)
_OF_EVERY_CALLBACK = frozenset(vars(Callback()))


class SharedCallbacks:
    """The callbacks among `objects`, which the model function can reach when the scan begins."""

    def __init__(self, objects: Iterable[tuple[str, Any]]) -> None:
        self._at_start = {
            id(value): (value, _memory(value))
            for _, value in objects
            if isinstance(value, Callback)
        }

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._at_start

    def states(self) -> list[Snapshot]:
        """What Keras has put in them so far."""
        return [Members("", callback, set_by_keras) for callback, _ in self._at_start.values()]

    def copy_lists(self) -> None:
        """Give Keras lists and dicts to add to that no other evaluation has."""
        for callback, _ in self._at_start.values():
            vars(callback).update(own_copy(set_by_keras(callback)))

    def make_forget(self, callback: Callback) -> None:
        """Take away what an earlier trial, or a call by hand, has taught `callback`."""
        if getattr(callback, "params", None) is None:  # No `fit` has had it yet.
            return
        _, memory = self._at_start.get(id(callback)) or (callback, _memory(callback))
        vars(callback).update({name: copy.copy(value) for name, value in memory.items()})
        if isinstance(callback, ModelCheckpoint) and callback.save_best_only:
            inform(
                f"The trials share a ModelCheckpoint, so each writes its own best epoch to "
                f"{callback.filepath}. The best trial's model is `best_model()`."
            )


def set_by_keras(callback: Callback) -> dict[str, Any]:
    """All attributes of Keras's own callbacks. Of any other, the model and the params."""
    if type(callback).__module__.startswith("keras."):
        return dict(vars(callback))
    return {name: value for name, value in vars(callback).items() if name in _OF_EVERY_CALLBACK}


def _memory(callback: Callback) -> dict[str, Any]:
    """The attributes by which Keras's own code judges an epoch, as they are before its first.

    The user's stay, because a callback may be there to compare or to collect all trials.
    """
    if isinstance(callback, History):
        return {"history": {}}
    if isinstance(callback, _MONITORS):
        return {"best": callback.best if callback.params is None else None}
    return {}
