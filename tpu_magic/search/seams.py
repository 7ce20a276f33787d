"""What a search asks of whatever chooses its points, and of whatever stops its trials early."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from tpu_magic.data.splits import Splits
from tpu_magic.search.space import Point
from tpu_magic.storage import Place, Ranking, Result, StoredRun, TrialRecord


class Searcher(Protocol):
    """Chooses points, by ask and tell. Several may be asked for before the first is told.

    The grid, Optuna's samplers and KerasTuner's oracles are searchers. A search comes down to this:

        while point := searcher.ask():
            searcher.tell(run_trial(point))
    """

    @property
    def remaining(self) -> int:
        """How many more points `ask` will give, at most."""

    @property
    def needs_results(self) -> bool:
        """Whether its next point depends on how the earlier trials ended."""

    def ask(self) -> Point | None:
        """The next point to try, or None when there is none until a running trial is told."""

    def tell(self, trial: TrialRecord) -> None:
        """Learn from a finished trial, of this scan or of an earlier one."""


class Sampler(ABC):
    """A value of `scan`'s `search` that brings its own searcher, as a KerasTuner does."""

    name: str
    settings: dict[str, Any]  # What decides its trials. A change starts a new run.
    source: Any  # The user's function that the model function runs, for people to read.
    expects_failures: bool  # Whether the scan goes on when its first trials all fail.

    @abstractmethod
    def searcher(self, run: StoredRun, splits: Splits, ranking: Ranking) -> Searcher: ...


class Pruner:
    """Stops hopeless trials, which it knows by their numbers. This base stops none.

    Between `start` and `finish` it hears a trial's scores, and each `after_` method says whether
    to prune it.
    """

    def remember(self, trial: TrialRecord) -> None:
        """Take in a trial of an earlier scan."""

    def start(self, number: int, stored: Result | None) -> None:
        """`stored` is the trial's first evaluation, if an earlier scan finished that."""

    def watches(self, place: Place) -> bool:
        """Whether it judges that evaluation of each trial while it trains."""
        return False

    def after_epoch(
        self, number: int, model: int, epoch: int, logs: Mapping[str, float], left: int
    ) -> bool:
        return False

    def after_report(self, number: int, step: int, value: float) -> bool:
        return False

    def settle(self, number: int, result: Result) -> Result | None:
        """A watched result as it counts. None until other trials have got far enough to tell."""
        return result

    def after_fold(self, number: int, evaluations: Sequence[Result]) -> bool:
        return False

    def finish(self, trial: TrialRecord) -> None:
        """Take in how the trial ended."""

    def overturned(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        """The pruned trials that must finish after all, as those that beat them cannot win."""
        return []


def unjudged(metric: str) -> str:
    return (
        f"`fit` does not log {metric!r} in the trials' epochs, so none is pruned. Log it, or pass "
        "it to `tpu_magic.trial().report(value, step)`."
    )
