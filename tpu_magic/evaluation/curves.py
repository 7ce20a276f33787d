"""What Keras logged in an evaluation: a curve for each model, and a script for a refit.

A refit trains on its validation rows, so its own scores would mislead it. Given the winner's, each
callback and each loop of the function decides as it did then, whatever its kind.
"""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.weights import weight_digest
from tpu_magic.storage import Result
from tpu_magic.storage.records import Logs, history_of

if TYPE_CHECKING:
    from keras import Model

Heard = dict[str, Any]  # Logs, in which a score for each class is a list.
History = dict[str, list[float]]
WeightDigests = list[str]  # One for each weight of a model.
# Beyond this, the columns of single classes would bury the table.
_MOST_CLASSES = 20
_ROUNDING = 1e-3  # The share by which two computations of one score may differ.
UNLIKE_THE_WINNER = (
    "The refit did not train as the winner did, so the function decides by something other than "
    "Keras's scores. Decide by `evaluate`, or by a score that a callback puts in the epoch's logs."
)


@dataclass
class Fit:
    """A `fit`, with the `evaluate` calls up to the next. The first call has only those."""

    epochs: list[Heard] = field(default_factory=list)
    scores: list[Heard] = field(default_factory=list)
    kept: int | None = None  # The epoch whose weights the function returned, if it is one of these.
    rows: int = 0  # How many it trained on, if they were arrays,
    sample: int = 0  # and a hash of some.
    is_own_fit: bool = False  # Whether the model's class has a `fit` of its own.


Script = list[Fit]  # All that an evaluation heard from Keras, in its order.


@dataclass
class Curve:
    """All fits of one model. It outlives the model, which a loop over folds must free."""

    number: int
    shapes: list[tuple[int, ...]]  # Of the model's weights.
    fits: list[Fit] = field(default_factory=list)
    epochs: list[Logs] = field(default_factory=list)  # Of all those fits.
    kept: Logs = field(default_factory=dict)  # The scores of the weights that the last fit left.
    # The weights that each fit left, and those of any epochs that may be put back later.
    scored: list[tuple[WeightDigests, Logs]] = field(default_factory=list)
    # What its last fit validated on: how many rows, and a hash of some.
    validation_rows: int = 0
    validation_sample: int = 0

    def history(self) -> History:
        return history_of(self.epochs)

    def scores_of(self, digests: WeightDigests) -> Logs | None:
        """The logs of any epoch that ended with these weights, as after `load_weights`."""
        for scored, logs in reversed(self.scored):
            # The model may be a part of the one that was fitted, or have it as a part.
            fewer, more = sorted((digests, scored), key=len)
            if fewer == more or (0 < len(fewer) < len(more) and Counter(fewer) <= Counter(more)):
                return logs
        return None

    def mark_kept(self, kept: Logs | None) -> None:
        """Tell the script which epoch had these scores, those of the weights that were returned."""
        places = ((fit, number) for fit in self.fits for number in range(len(fit.epochs)))
        for (fit, number), logs in zip(places, self.epochs, strict=True):
            if logs is kept:
                fit.kept = number

    def completed(self, validated: Logs) -> Logs:
        """The scores of a validation, with the other logs of the epoch that had the same scores.

        There is one where a checkpoint holds its weights in another form, as with LoRA.
        """

        def distance(logs: Logs) -> float:
            gaps = (
                abs(logs.get(name, math.inf) - value) / (abs(value) or 1)
                for name, value in validated.items()
            )
            return max(gaps, default=math.inf)

        nearest = min(self.epochs, key=distance)
        return (nearest if distance(nearest) < _ROUNDING else self.kept) | validated


def digests_of(model: "Model") -> WeightDigests:
    return [weight_digest(weight) for weight in model.weights]


def validated(model: "Model", arguments: Mapping[str, Any]) -> Logs:
    """`evaluate`'s scores, named as `fit` names them. Empty where the model cannot be scored."""
    try:
        logs = model.evaluate(**arguments, verbose=0, return_dict=True)
    except Exception:  # Whatever the user's model or stream raises.
        return {}
    return as_numbers({f"val_{name}": value for name, value in logs.items()})


def has_diverged(logs: Mapping[str, float]) -> bool:
    return not all(math.isfinite(logs.get(name, 0.0)) for name in ("loss", "val_loss"))


def as_numbers(logs: Mapping[str, Any], taken: Container[str] | None = None) -> Logs:
    """Floats. A value for each class becomes their mean, beside `name_0`, `name_1` and so on.

    `taken` has the names of other columns, if `logs` are not all.
    """
    numbers, taken = {}, logs if taken is None else taken
    for name, value in logs.items():
        if type(value) is float:
            numbers[name] = value
        elif values := _floats(value):
            numbers[name] = sum(values) / len(values)
            if 1 < len(values) <= _MOST_CLASSES:
                numbers |= zip(_class_names(name, len(values), taken), values, strict=True)
    return numbers


def _class_names(name: str, count: int, taken: Container[str]) -> list[str]:
    """Keras calls a second metric of a kind `name_1`."""
    names = [f"{name}_{index}" for index in range(count)]
    return _class_names(f"{name}_class", count, taken) if any(n in taken for n in names) else names


def _floats(value: Any) -> list[float]:
    try:
        return [] if value is None else np.asarray(value).astype(float).ravel().tolist()
    except (TypeError, ValueError):
        return []


def script_of(result: Result) -> Script:
    """The commonest script, one `fit` that `history` tells, is stored without its epochs."""
    told = {"epochs": _epochs_in(result)}
    whole = (call | told if call.get("epochs", ()) is None else call for call in result.calls)
    return [Fit(**call) for call in whole] or [Fit()]


def stored_script(script: Script, result: Result) -> list[dict[str, Any]]:
    """The value for `result.calls`."""
    told, blank, calls = _epochs_in(result), vars(Fit()), []
    for call in script:
        stored = {name: it for name, it in vars(call).items() if it != blank[name]}
        calls.append(stored | {"epochs": None} if told and call.epochs == told else stored)
    return calls


def median_script(evaluations: Sequence[Result]) -> Script:
    return sorted(map(script_of, evaluations), key=_length)[len(evaluations) // 2]


def check_refit(refit: Script, winner: Script, rows: int) -> None:
    """Refuse a refit that was given that many rows, and is not the winner on all of them."""
    has_kept = all(any(call.kept is not None for call in each) for each in (refit, winner))
    if len(refit) != len(winner) or (has_kept and _length(refit) != _length(winner)):
        raise TpuMagicError(UNLIKE_THE_WINNER)
    if refit[1:] and all(
        0 < own.rows < rows and (own.rows, own.sample) == (other.rows, other.sample)
        for own, other in zip(refit[1:], winner[1:], strict=True)
    ):
        raise TpuMagicError(
            f"The refit was given {rows:,} rows, and trained on the same {refit[-1].rows:,} "
            "as the search. Pass the function's own `x_train` and `y_train` to `fit`."
        )


def _length(script: Script) -> int:
    """The epochs up to the weights that were kept."""
    done = 0
    for call in script:
        if call.kept is not None:
            return done + call.kept + 1
        done += len(call.epochs)
    return done


def as_heard(logs: Mapping[str, Any]) -> Heard:
    """Without what is no number, such as a callback's figure."""
    heard = {}
    for name, value in logs.items():
        with suppress(TypeError, ValueError):
            heard[name] = value if type(value) is float else np.asarray(value, float).tolist()
    return heard


def as_logs(heard: Heard) -> dict[str, Any]:
    return {name: np.array(it) if isinstance(it, list) else it for name, it in heard.items()}


def _epochs_in(result: Result) -> list[Heard]:
    epochs: list[Heard] = [{} for _ in range(result.epochs)]
    for name, series in result.history.items():
        numbers = result.logged_epochs.get(name) or range(1, result.epochs + 1)
        for number, value in zip(numbers, series, strict=False):
            epochs[number - 1][name] = value
    return epochs
