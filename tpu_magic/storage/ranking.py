"""The one order of a run's trials. Whatever names a winner, or lists the best, reads it here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Protocol, TypeVar

from tpu_magic.storage.records import Confirmation, Result

# The tiers, best first. Trials in the first three can win.
_CONFIRMED, _COMPLETED, _FAILED_AGAIN, _PRUNED, _UNSCORED = range(5)

Standing = tuple[int, int, float, int]


class Ranked(Protocol):
    """A stored trial, or its row in the explorer."""

    @property
    def number(self) -> int: ...
    @property
    def status(self) -> str: ...
    @property
    def metrics(self) -> dict[str, float]: ...
    @property
    def epochs(self) -> int: ...


T = TypeVar("T", bound=Ranked)


@dataclass(frozen=True)
class Ranking:
    metric: str = "val_loss"
    direction: str = "min"
    confirmation: Confirmation | None = None

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        return -1 if self.direction == "max" else 1

    def score(self, result: Result | Ranked) -> float | None:
        """None for one that cannot win."""
        value = self._value(result)
        return value if result.status == "completed" and math.isfinite(value) else None

    def badness(self, result: Result | Ranked) -> float:
        """Lower is better, and infinity cannot win."""
        score = self.score(result)
        return math.inf if score is None else self.sign * score

    def standing(self, trial: Ranked) -> Standing:
        """A key that sorts the best first. The earlier trial wins a tie.

        Confirmed finalists lead, and one that failed when it ran again follows all completed
        trials. Then come the pruned: the further one got, the higher it stands.
        """
        value = self.sign * self._value(trial)
        if trial.status not in ("completed", "pruned") or not math.isfinite(value):
            return _UNSCORED, 0, 0.0, trial.number
        if trial.status == "pruned":
            return _PRUNED, -trial.epochs, value, trial.number
        table = self.confirmation
        if table is None or trial.number not in table.numbers or not table.ranking:
            return _COMPLETED, 0, value, trial.number
        if trial.number in table.ranking:
            return _CONFIRMED, table.ranking.index(trial.number), value, trial.number
        return _FAILED_AGAIN, 0, value, trial.number

    def order(self, trials: Iterable[T]) -> list[T]:
        """All of them, best first."""
        return sorted(trials, key=self.standing)

    def contenders(self, trials: Iterable[T]) -> list[T]:
        """Those that can win, best first."""
        return self.order(trial for trial in trials if self.score(trial) is not None)

    def _value(self, result: Result | Ranked) -> float:
        value = result.metrics.get(self.metric)
        return float(value) if isinstance(value, Real) else math.nan
