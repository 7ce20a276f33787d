"""What the winner heard from Keras, and a refit that hears the same.

A refit trains on its validation rows, so its own scores would mislead it. Given the winner's, each
callback and each loop of the function decides as it did then, whatever its kind.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpu_magic.storage import Result

Heard = dict[str, Any]  # Logs, in which a score for each class is a list.


@dataclass
class FitRecord:
    """A `fit`, with the `evaluate` calls up to the next. The first call has only those."""

    epochs: list[Heard] = field(default_factory=list)
    scores: list[Heard] = field(default_factory=list)
    kept: int | None = None  # The epoch whose weights the function returned, if it is one of these.
    rows: int = 0  # How many it trained on, if they were arrays,
    sample: int = 0  # and a hash of some.
    is_own_fit: bool = False  # Whether the model's class has a `fit` of its own.


@dataclass(frozen=True)
class Script:
    calls: list[FitRecord]

    @classmethod
    def of(cls, result: Result) -> "Script":
        """The commonest script, one `fit` that `history` tells, is stored without its epochs."""
        calls = result.calls or [{}]
        told = {"epochs": _epochs_in(result)}
        whole = (call | told if call.get("epochs", ()) is None else call for call in calls)
        return cls([FitRecord(**call) for call in whole])

    def stored_with(self, result: Result) -> list[dict[str, Any]]:
        """The value for `result.calls`."""
        told = _epochs_in(result)
        calls = [{name: it for name, it in vars(call).items() if it} for call in self.calls]
        for stored, call in zip(calls, self.calls, strict=True):
            stored |= {"epochs": None} if told and call.epochs == told else {}
            stored |= {"kept": 0} if call.kept == 0 else {}
        return calls

    @property
    def length(self) -> int:
        """The epochs up to the weights that were kept."""
        done = 0
        for call in self.calls:
            if call.kept is not None:
                return done + call.kept + 1
            done += len(call.epochs)
        return done

    def difference_from(self, winner: "Script", rows: int) -> str | None:
        """Why this refit, which was given that many rows, is not the winner on all of them."""
        pairs = list(zip(self.calls[1:], winner.calls[1:], strict=False))
        has_kept = all(any(c.kept is not None for c in each.calls) for each in (self, winner))
        if len(self.calls) != len(winner.calls) or (has_kept and self.length != winner.length):
            return UNLIKE_THE_WINNER
        if pairs and all(
            0 < own.rows < rows and (own.rows, own.sample) == (other.rows, other.sample)
            for own, other in pairs
        ):
            return (
                f"The refit was given {rows:,} rows, and trained on the same {pairs[-1][0].rows:,} "
                "as the search. Pass the function's own `x_train` and `y_train` to `fit`."
            )
        return None


UNLIKE_THE_WINNER = (
    "The refit did not train as the winner did, so the function decides by something other than "
    "Keras's scores. Decide by `evaluate`, or by a score that a callback puts in the epoch's logs."
)


def median_script(evaluations: Sequence[Result]) -> Script:
    scripts = sorted(map(Script.of, evaluations), key=lambda script: script.length)
    return scripts[len(scripts) // 2]


def as_heard(logs: Mapping[str, Any]) -> Heard:
    """Without what is no number, such as a callback's figure."""
    heard = {}
    for name, value in logs.items():
        try:
            heard[name] = value if type(value) is float else np.asarray(value, float).tolist()
        except (TypeError, ValueError):
            continue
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
