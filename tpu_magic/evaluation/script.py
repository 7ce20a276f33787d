"""What the winner heard from Keras, and a refit that hears the same.

A refit trains on its validation rows, so its own scores would mislead it. Given the winner's, each
callback and each loop of the function decides as it did then, whatever its kind.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.storage import Result

Heard = dict[str, Any]  # Logs, in which a score for each class is a list.
UNLIKE_THE_WINNER = (
    "The refit did not train as the winner did, so the function decides by something other than "
    "Keras's scores. Decide by `evaluate`, or by a score that a callback puts in the epoch's logs."
)


@dataclass
class FitRecord:
    """A `fit`, with the `evaluate` calls up to the next. The first call has only those."""

    epochs: list[Heard] = field(default_factory=list)
    scores: list[Heard] = field(default_factory=list)
    kept: int | None = None  # The epoch whose weights the function returned, if it is one of these.
    rows: int = 0  # How many it trained on, if they were arrays,
    sample: int = 0  # and a hash of some.
    is_own_fit: bool = False  # Whether the model's class has a `fit` of its own.


Script = list[FitRecord]


def script_of(result: Result) -> Script:
    """The commonest script, one `fit` that `history` tells, is stored without its epochs."""
    told = {"epochs": _epochs_in(result)}
    whole = (call | told if call.get("epochs", ()) is None else call for call in result.calls)
    return [FitRecord(**call) for call in whole] or [FitRecord()]


def stored_script(script: Script, result: Result) -> list[dict[str, Any]]:
    """The value for `result.calls`."""
    told, blank, calls = _epochs_in(result), vars(FitRecord()), []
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
