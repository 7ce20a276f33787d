"""What evaluations share, and how each is kept from the changes of another.

One evaluation's `x_train /= 255` must not reach the next, which is handed the same arrays.

Keras's objects that exist before a scan, such as a pretrained base or an optimizer, may be trained,
frozen, built or compiled by a trial. They are put back afterwards, so that each trial and each
later scan finds them as this scan did. A callback stays as the last trial has left it, but Keras's
own forget what they judge an epoch by.
"""

import copy
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import keras
import numpy as np
import psutil
from keras.callbacks import Callback, History, ModelCheckpoint

from tpu_magic.common.errors import UnsoundScan
from tpu_magic.common.notices import inform
from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation.snapshots import Members, Snapshots, Weight, own_copy
from tpu_magic.upstream.keras_trainer import CALLS, TRACKER

ARGUMENT_NAMES = ("x_train", "y_train", "x_val", "y_val")
_LARGEST_COPIED_ARRAY = 256 << 20
_CURE = "Change a copy, as `x = x / 255` does, or change the data before the scan."

_TRACKING = (keras.Layer, keras.Optimizer, keras.Metric)
_HOLDERS = (*_TRACKING, keras.Loss, keras.random.SeedGenerator)
_ROOTS = (keras.Layer, keras.Optimizer, keras.Variable, keras.random.SeedGenerator)
_MONITORS = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau, ModelCheckpoint)
_OF_EVERY_CALLBACK = frozenset(vars(Callback()))


class SharedData:
    """`takes_turns` says that no evaluation goes on beside one that has changed the data."""

    def __init__(self, *, takes_turns: bool = True) -> None:
        self._takes_turns = takes_turns
        self._in_use: WeakValueDictionary[tuple[int, ...], Snapshots] = WeakValueDictionary()
        self._last: Snapshots | None = None  # Held, as the next call is likely to need them.

    @contextmanager
    def lent(self, arguments: Arguments) -> Iterator[Arguments]:
        """What to hand the function. A change in place is undone afterwards, or else refused."""
        key = tuple(map(id, arguments))
        snapshots = self._in_use.get(key) or _snapshots_of(arguments)
        self._last = self._in_use[key] = snapshots
        handed = protected(arguments)
        try:
            yield handed
        except ValueError as error:
            # NumPy has no error of its own for this.
            if handed is not arguments and "read-only" in str(error):
                raise UnsoundScan(
                    "The model function changes its data in place, and an array over "
                    f"{_LARGEST_COPIED_ARRAY >> 20} MB is not copied for each trial. {_CURE}"
                ) from error
            raise
        finally:
            changed = snapshots.restore()
            _require_endless(arguments[0])
        if leaked := [one for one in changed if not (one.is_whole and self._takes_turns)]:
            raise UnsoundScan(
                f"The model function changes `{leaked[0].name}` in place, so other trials would "
                f"get changed data. {_CURE}"
            )
        if changed:
            inform(
                f"The model function changes `{changed[0].name}` in place. Each call gets the "
                "original values."
            )


def _snapshots_of(arguments: Arguments) -> Snapshots:
    """Large arrays are read-only instead. Frames and sparse matrices cannot be made so."""
    snapshots = Snapshots(room=psutil.virtual_memory().available // 4)
    snapshots.add("", list(arguments))  # It holds them, so that their ids stay their own.
    waiting = list(zip(ARGUMENT_NAMES, arguments, strict=True))
    for name, value in waiting:  # It grows.
        if not _is_large(value):
            snapshots.add(name, value)
        if isinstance(value, dict | list | tuple):
            parts = value.values() if isinstance(value, dict) else value
            waiting += [(name, part) for part in parts]
    return snapshots


def protected(arguments: Arguments) -> Arguments:
    """The arguments with read-only views of large arrays, which then need no snapshot."""
    has_large = any(map(_is_large, leaves(arguments)))
    return map_leaves(_read_only_if_large, arguments) if has_large else arguments


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes > _LARGEST_COPIED_ARRAY


def _read_only_if_large(value: Any) -> Any:
    if _is_large(value):
        value = value.view()
        value.flags.writeable = False
    return value


def _require_endless(x: Any) -> None:
    # An interrupt inside a generator ends it too.
    is_interrupted = not isinstance(sys.exception(), Exception | None)
    if inspect.isgenerator(x) and x.gi_frame is None and not is_interrupted:
        raise UnsoundScan(
            "The generator in `x` has ended, so the trials would not get equally many batches. "
            "Put its body in `while True:`, or pass a `keras.utils.PyDataset`."
        )


class SharedKeras:
    """A snapshot of the Keras objects among `objects`, with a copy of their weights on the host."""

    def __init__(self, objects: list[tuple[str, Any]]) -> None:
        self.structure = Snapshots()  # All but the values of variables.
        self._weights: dict[int, Weight] = {}
        self._generators: list[keras.random.SeedGenerator] = []
        self._seen: set[int] = set()
        self._names_taken: Counter[str] = Counter()
        self._callbacks = [value for _, value in objects if isinstance(value, Callback)]
        self._memories = {id(callback): _memory(callback) for callback in self._callbacks}
        waiting = [(name, value) for name, value in objects if isinstance(value, _ROOTS)][::-1]
        while waiting:
            name, value = waiting.pop()
            if id(value) not in self._seen:
                waiting += [(name, part) for part in self._note(name, value)]

    def __contains__(self, value: Any) -> bool:
        """Whether `restore` puts it back."""
        return id(value) in self._seen

    def reserve_names(self) -> None:
        """After `clear_session()` a new layer would be "dense" too, and no model can hold both."""
        for prefix, count in self._names_taken.items():
            while keras.backend.get_uid(prefix) < count:
                pass

    def restore(self) -> None:
        self.structure.restore()
        for weight in self._weights.values():
            weight.restore()

    def make_forget(self, callback: Callback) -> None:
        """Take away what an earlier trial, or a call by hand, has taught `callback`."""
        if getattr(callback, "params", None) is None:  # No `fit` has had it yet.
            return
        vars(callback).update(own_copy(self._memories.get(id(callback), _memory(callback))))
        if isinstance(callback, ModelCheckpoint) and callback.save_best_only:
            inform(
                f"The trials share a ModelCheckpoint, so each writes its own best epoch to "
                f"{callback.filepath}. The best trial's model is `best_model()`."
            )

    def callback_states(self) -> list[Members]:
        """What Keras has put in the callbacks so far."""
        return [Members("", callback, set_by_keras) for callback in self._callbacks]

    def fork(self) -> None:
        """Give Keras seeds to count in, and lists to add to, that no other evaluation has."""
        for callback in self._callbacks:
            vars(callback).update(own_copy(set_by_keras(callback)))
        for generator in self._generators:
            seed = np.array(generator.state)
            generator.state = copy.copy(generator.state)
            generator.state.assign(seed)

    def changed_by(self, variables: Iterable[keras.Variable]) -> str | None:
        """The name of one whose weights have changed, or are among `variables`."""
        if not self._weights:
            return None
        trained = (self._weights[id(one)] for one in variables if id(one) in self._weights)
        changed = (weight for weight in self._weights.values() if not weight.is_same())
        first = next(trained, None) or next(changed, None)
        return first.name if first else None

    def _note(self, name: str, value: Any) -> Iterable[Any]:
        """Remember `value`, and return what it holds."""
        if isinstance(value, tuple):
            return value
        if isinstance(value, keras.Variable):
            self._seen.add(id(value))
            self._weights[id(value)] = Weight(name, value)
            self.structure.append(Members(name, value, lambda one: {"trainable": one.trainable}))
        elif isinstance(value, _HOLDERS):
            self._seen.add(id(value))
            if isinstance(value, keras.random.SeedGenerator):
                self._generators.append(value)
            if isinstance(value, keras.Layer):
                # These only grow, and a trial's model that the user keeps needs its entries.
                self._seen.add(id(CALLS.of(value)))
                for operation in (value, *getattr(value, "operations", ())):
                    self._names_taken |= _automatic_name(operation)
            trackers = [TRACKER.of(value)] if isinstance(value, _TRACKING) else []
            return [vars(owner) for owner in (value, *trackers)]
        elif isinstance(value, dict | list | set) and self.structure.add(name, value):
            self._seen.add(id(value))
            return value.values() if isinstance(value, dict) else value
        return ()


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


def _automatic_name(operation: Any) -> Counter[str]:
    """How many names Keras had given out when it called a Dense layer "dense_2": three."""
    parts = re.fullmatch(r"(.*?)(?:_(\d{1,5}))?", operation.name, re.DOTALL)
    assert parts is not None
    prefix, number = parts.groups("0")
    is_automatic = prefix.replace("_", "") == type(operation).__name__.replace("_", "").lower()
    return Counter({prefix: int(number) + 1} if is_automatic else {})
