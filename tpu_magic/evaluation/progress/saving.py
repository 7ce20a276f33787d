"""When an evaluation saves its state in mid-training, where, and in what form."""

import io
import itertools
import json
import math
import time
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

import keras
import numpy as np

from tpu_magic.common.notices import inform, notify
from tpu_magic.data.weights import array_digest, is_large, on_host, weight_digest
from tpu_magic.evaluation.context import EvaluationContext
from tpu_magic.storage.disk import remove, replace_durably

SECONDS_BETWEEN_SAVES = 60.0
LARGEST_SHARE_OF_TIME = 0.05
_FORMAT = 3  # A state of any other is not read: its trial starts again.
_INDEX = "index"


class NotExact(Exception):
    """Training could not go on from a saved state as if unbroken. The message says why."""


class ProgressStore(Protocol):
    """A worker may be on another machine, so this need not be a folder of its own disk."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None:
        """Replace the file whole, or raise OSError and leave it as it was."""

    def clear(self) -> None: ...


class ProgressFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except OSError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        replace_durably(self._path / name, content, aside=self._path / "unfinished")

    def clear(self) -> None:
        remove(self._path)


def pack(state: dict[str, Any], given: Container[str] = ()) -> bytes:
    """An .npz file, whose array "index" is JSON. Raises NotExact for what needs a pickle.

    Of an array whose digest is in `given`, it holds only that digest, wherever the array is.
    """
    arrays: dict[str, Any] = {}

    def put_aside(value: Any) -> dict[str, str | None]:
        may_be_given = given and hasattr(value, "shape") and is_large(value)
        if may_be_given and (digest := array_digest(value)) in given:
            return {"array": digest, "dtype": None}
        array, name = on_host(value), str(len(arrays))
        if array.dtype.hasobject:
            raise TypeError(f"a {type(value).__name__} is not a number or an array")
        arrays[name] = array
        return {"array": name, "dtype": str(array.dtype)}

    try:
        arrays[_INDEX] = np.frombuffer(json.dumps(state, default=put_aside).encode(), np.uint8)
    except (TypeError, ValueError) as error:
        raise NotExact(f"its state cannot be saved: {error}") from None
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def unpack(content: bytes, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` has arrays by their digests. The archive's checksums cover all others."""

    def take_up(entry: dict[str, Any]) -> Any:
        if entry.keys() != {"array", "dtype"}:
            return entry
        if entry["dtype"]:  # NumPy reads bfloat16 as plain bytes.
            return arrays[entry["array"]].view(entry["dtype"])[()]
        if entry["array"] not in given:
            raise NotExact("its frozen weights are not those that it had before")
        return np.array(on_host(given[entry["array"]]))

    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return dict(json.loads(arrays[_INDEX].tobytes(), object_hook=take_up))
    except NotExact:
        raise
    except Exception:  # NumPy, zipfile and zlib each have their own.
        raise NotExact("its saved state is damaged") from None


class SavingBudget:
    """The time that a scan spends on saving. Evaluations that train together share it."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._spent = self._last_cost = 0.0
        self._last_affordable = -math.inf

    def allows_a_save(self, unsaved_since: float) -> bool:
        """Whenever a save is affordable each evaluation gets one, so that none is left out."""
        now = time.monotonic()
        if self._spent + self._last_cost <= LARGEST_SHARE_OF_TIME * (now - self._started):
            self._last_affordable = now
        return unsaved_since <= self._last_affordable

    def spend(self, seconds: float) -> None:
        self._spent += seconds
        self._last_cost = seconds


class SavedProgress:
    """The saved states of one evaluation: a file for each of its fits.

    The `Resumer` of a fit takes the next of the `file_names`, tries to `load` it as training
    begins, and calls `save` after each epoch at which one `is_due`.
    """

    def __init__(
        self, context: EvaluationContext, store: ProgressStore, budget: SavingBudget
    ) -> None:
        self.context = context
        self._store, self._budget = store, budget
        self._started = self._last_saved = time.monotonic()
        self.file_names = (f"fit-{number}.npz" for number in itertools.count())
        self.obstacle = ""  # Why its state cannot be saved, once that has been tried.
        self._trained: WeakValueDictionary[int, keras.Variable] = WeakValueDictionary()

    def given_weights(self, model: keras.Model) -> dict[str, Any]:
        """The arrays, by digest, that the function will make again if it reruns up to this fit.

        They are those of the large weights that no fit so far has trained, and need no saving.
        """
        self._trained.update({id(weight): weight for weight in model.trainable_weights})
        frozen = (one for one in model.weights if id(one) not in self._trained and is_large(one))
        return {weight_digest(weight): weight.value for weight in frozen}

    def load(self, name: str, given: Mapping[str, Any]) -> dict[str, Any] | None:
        if (content := self._store.read(name)) is None:
            return None
        state = unpack(content, given)
        if state.get("format") != _FORMAT:
            raise NotExact("another version of tpu_magic saved its state")
        self._started -= SECONDS_BETWEEN_SAVES  # It has proved to be a long one.
        return state

    def start_again(self, reason: NotExact) -> None:
        self._store.clear()  # The states of later fits rest on this one.
        trial = self.context.evaluation.trial
        inform(f"Trial {trial} cannot go on where it stopped and starts again, because {reason}.")

    def is_due(self, *, ends_fit: bool) -> bool:
        """In a long evaluation the end of a fit is saved too, or its last epochs would be lost."""
        if self.obstacle or self.context.is_over:
            return False
        waited = time.monotonic() - (self._started if ends_fit else self._last_saved)
        return waited >= SECONDS_BETWEEN_SAVES and self._budget.allows_a_save(self._last_saved)

    def save(self, name: str, state: Callable[[], dict[str, Any]], given: Container[str]) -> None:
        started = time.monotonic()
        try:
            self._store.write(name, pack({"format": _FORMAT, **state()}, given))
        except NotExact as reason:
            self.obstacle = str(reason)  # For later fits too, which would rest on this one.
            inform(f"A trial's state in mid-training cannot be saved, because {reason}.")
        except OSError as error:
            notify(
                f"A trial's progress cannot be saved ({error.strerror or error}). It trains on, "
                "but a kill would lose its epochs."
            )
        self._last_saved = time.monotonic()
        self._budget.spend(self._last_saved - started)
