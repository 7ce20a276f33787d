"""The one order of a run's trials. Whatever names a winner, or lists the best, reads it here."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from tpu_magic.storage.records import Confirmation, Constraint, Result, Session
from tpu_magic.storage.trials import TrialRecord

# The tiers, best first. Trials in the first three can win.
_CONFIRMED, _COMPLETED, _FAILED_AGAIN, _BREAKS_A_CONSTRAINT, _PRUNED, _UNSCORED = range(6)

# A name tells a direction only by its ending: `error_accuracy` is no error, `loss_gap` no loss.
_ENDING = (
    r"(_?(\d+|top|class|score|metric|fn|coeff?|coefficient|correlation|index|rate|roc|pr"
    r"|mean|avg|macro|micro|weighted|train|val|valid|test))*$"
)
_LOWER_IS_BETTER = re.compile(
    r"(loss|error|cross_?entropy|hinge|divergence|poisson|log_?cosh|perplexity"
    r"|false_(posi|nega)tives?|(^|_)(mae|mse|rmse|mape|msle|rmsle|rmae|kld)|^(val_)?(fp|fn))"
    + _ENDING
)
_HIGHER_IS_BETTER = re.compile(
    r"(^|_)(accuracy|acc|precision|recall|sensitivity|specificity|similarity|true_(posi|nega)tives?"
    r"|matthews|auc|f1|f_?beta|r2|m?io_?u|dice_(coeff?|coefficient|score)|psnr|ssim|tp|tn)"
    + _ENDING
)
_NEGATED_BY_SKLEARN = re.compile(
    r"(^|_)neg_(log_loss|brier_score|(mean|median|root|max)\w*_error)$"
)
_MAY_REVERSE = re.compile(
    r"(?<!true)(?<!false)(^|_)(neg|negative|negated|minus|inv|inverse|delta|diff|std|var|to)_"
    r"|(^|_)1_?[-/]|^(val_)?-"
)
_HAS_EITHER_SIGN = re.compile(r"r2|matthews|similarity|ssim|psnr|poisson", re.IGNORECASE)

Standing = tuple[int, float, float, int]


def infer_direction(metric: str) -> str | None:
    """None unless the name leaves no doubt."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", metric).lower()
    name = re.split("_at_|@", name)[0]  # `precision_at_recall` is a precision.
    if _NEGATED_BY_SKLEARN.search(name):
        return "max"
    if _MAY_REVERSE.search(name):
        return None
    if _LOWER_IS_BETTER.search(name):
        return "min"
    return "max" if _HIGHER_IS_BETTER.search(name) else None


def bounds_of(metric: str, scores: Sequence[float]) -> tuple[float, float]:
    """The values that a metric can have, as far as its name tells and its scores agree."""
    direction = infer_direction(metric)
    if direction is None or min(scores, default=0) < 0 or _HAS_EITHER_SIGN.search(metric):
        return -math.inf, math.inf
    return 0.0, 1.0 if direction == "max" and max(scores, default=0) <= 1 else math.inf


@dataclass(frozen=True)
class Ranking:
    """What makes one trial better than another: a metric, constraints and any confirmation.

    Changing it reorders the stored trials, and trains nothing. The winner is the first of:

        Ranking("val_accuracy", "max").contenders(trials)
    """

    metric: str = "val_loss"
    direction: str | None = "min"  # None while it is not known, and then no trial wins.
    confirmation: Confirmation | None = None
    constraints: tuple[Constraint, ...] = ()

    @classmethod
    def of(cls, session: Session) -> "Ranking":
        """By the search's own scores."""
        return cls(session.metric, session.direction, None, session.parsed_constraints())

    @property
    def sign(self) -> int:
        """The factor that makes lower better."""
        return -1 if self.direction == "max" else 1

    def score(self, result: Result) -> float | None:
        """None unless it completed with a finite one."""
        value = self._value(result)
        return value if result.status == "completed" and math.isfinite(value) else None

    def badness(self, result: Result) -> float:
        """Lower is better, and infinity where there is no score."""
        score = self.score(result)
        return math.inf if score is None else self.sign * score

    def broken(self, trial: TrialRecord) -> list[Constraint]:
        return [each for each in self.constraints if not each.allows(each.value_in(trial))]

    def shortfalls(self, trial: TrialRecord) -> list[float]:
        return [each.shortfall(each.value_in(trial)) for each in self.constraints]

    def ranks(self, trial: TrialRecord) -> bool:
        return self.direction is not None and self.score(trial) is not None

    def is_evidence(self, trial: TrialRecord) -> bool:
        """Whether it tells how good its parameters are: it has a score, or was pruned for one."""
        return trial.status in ("completed", "pruned") and math.isfinite(self._value(trial))

    def percentiles(self, trials: Sequence[TrialRecord]) -> np.ndarray:
        """Each trial's place by the metric alone, from 0, the best, to 1. Equals share theirs.

        Scores of different epochs cannot be compared, but places can: the survivors of pruning
        are all good, and only the pruned trials show why.
        """
        by_metric = Ranking(self.metric, self.direction)
        standings = np.array([by_metric.standing(trial)[:-1] for trial in trials])
        _, group, sizes = np.unique(standings, axis=0, return_inverse=True, return_counts=True)
        return (np.cumsum(sizes) - sizes / 2)[group.ravel()] / len(standings)

    def can_win(self, trial: TrialRecord) -> bool:
        return self.ranks(trial) and not self.broken(trial)

    def has_failed_again(self, trial: TrialRecord) -> bool:
        """Whether it is a finalist that failed in the confirmation, where another did not."""
        return self.standing(trial)[0] == _FAILED_AGAIN

    def could_have_won(self, trial: TrialRecord) -> bool:
        """Whether only a pruner's verdict is known to keep it from winning."""
        if trial.pruned_by != "pruner":
            return False
        columns = {each.column for each in self.broken(trial)} - trial.metrics.keys()
        return all(column.removeprefix("param__") not in trial.params for column in columns)

    def standing(self, trial: TrialRecord) -> Standing:
        """A key that sorts the best first. The earlier trial wins a tie.

        Confirmed finalists lead, and one that failed when it ran again follows all others that
        can win. Next are those that break a constraint, nearest first, and then the pruned:
        the further one got, the higher it stands.
        """
        value = self.sign * self._value(trial)
        if not self.is_evidence(trial):
            return _UNSCORED, 0, 0.0, trial.number
        if trial.status == "pruned":
            return _PRUNED, -_distance(trial), value, trial.number
        if shortfall := sum(self.shortfalls(trial)):
            return _BREAKS_A_CONSTRAINT, min(shortfall, sys.float_info.max), value, trial.number
        table = self.confirmation
        if table is None or trial.number not in table.numbers or not table.ranking:
            return _COMPLETED, 0, value, trial.number
        if trial.number in table.ranking:
            return _CONFIRMED, table.ranking.index(trial.number), value, trial.number
        return _FAILED_AGAIN, 0, value, trial.number

    def order(self, trials: Iterable[TrialRecord]) -> list[TrialRecord]:
        """All the trials, best first."""
        return sorted(trials, key=self.standing)

    def contenders(self, trials: Iterable[TrialRecord]) -> list[TrialRecord]:
        """The trials that can win, best first."""
        return self.order(filter(self.can_win, trials))

    def _value(self, result: Result) -> float:
        value = result.metrics.get(self.metric)
        return float(value) if isinstance(value, Real) else math.nan


def _distance(pruned: TrialRecord) -> float:
    """How far it got, in what its pruner counts: folds, reported steps or epochs."""
    *earlier, last = pruned.evaluations or (pruned,)
    steps = last.reported[-1][0] if last.reported else last.epochs
    return len(earlier) + (1 if last.status == "completed" else steps / (steps + 1))
