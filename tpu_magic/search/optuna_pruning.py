"""Stopping hopeless trials early, with an Optuna pruner. Importing it imports Optuna.

Only like is judged against like, so each kind of curve has a study of its own: the epochs of a
trial's first model, those of its second, the scores that it reports, the means over its folds.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import optuna
from optuna.trial import TrialState

from tpu_magic.common.notices import notify
from tpu_magic.search.optuna_search import new_study
from tpu_magic.search.seams import Pruner, unjudged
from tpu_magic.storage import Place, Ranking, Result, TrialRecord

_REPORTED = "reported"
_NAMED = {"median": optuna.pruners.MedianPruner, "hyperband": optuna.pruners.HyperbandPruner}


class _Curve(NamedTuple):
    asked: optuna.Trial
    heard: set[int]  # The epochs or steps that it was told of.


class OptunaPruning(Pruner):
    def __init__(
        self, prune: Any, ranking: Ranking, finalists: int, *, between_folds: bool
    ) -> None:
        self._is_named = isinstance(prune, str)
        self._make_pruner = _NAMED[prune] if self._is_named else lambda: prune
        self._is_percentile = isinstance(self._make_pruner(), optuna.pruners.PercentilePruner)
        self._pairs_folds = isinstance(self._make_pruner(), optuna.pruners.WilcoxonPruner)
        self._ranking, self._finalists, self._between_folds = ranking, finalists, between_folds
        self._studies: dict[str, optuna.Study] = {}
        self._running: dict[int, dict[str, _Curve]] = {}  # By their studies' names.
        self._asks = True

    def remember(self, trial: TrialRecord) -> None:
        """Hear it again, since a pruner may note rungs and size them as it judges."""
        number, metric = trial.number, self._ranking.metric
        self.start(number, None)
        self._asks = not self._is_percentile  # That kind notes nothing, and is slow to ask.
        if self._between_folds:
            for count in range(sum(each.status == "completed" for each in trial.evaluations)):
                self.after_fold(number, trial.evaluations[: count + 1])
        else:
            for model, history in enumerate(trial.curves or [trial.history]):
                for epoch, value in enumerate(history.get(metric, ())):
                    self.after_epoch(number, model, epoch, {metric: value}, 0)
            for step, value in trial.reported:
                self.after_report(number, int(step), value)
        self._asks = True
        self.finish(trial)

    def watches(self, place: Place) -> bool:
        return not self._between_folds

    def start(self, number: int, stored: Result | None) -> None:
        self._running[number] = {}
        if not self._between_folds:  # Hyperband's brackets follow the order of a study's trials.
            self._curve(number, "model 0")

    def after_epoch(
        self, number: int, model: int, epoch: int, logs: Mapping[str, float], left: int
    ) -> bool:
        """Whether to prune. A function that reports scores of its own is judged by those alone."""
        if self._ranking.metric not in logs or _REPORTED in self._studies:
            return False
        curve = self._curve(number, f"model {model}")
        return self._judge(curve, epoch, len(curve.heard) + 1, logs[self._ranking.metric])

    def after_report(self, number: int, step: int, value: float) -> bool:
        return self._judge(self._curve(number, _REPORTED), step, step, value)

    def after_fold(self, number: int, evaluations: Sequence[Result]) -> bool:
        """By the mean so far, or by the fold's own score for a pruner that pairs them."""
        scores = [score for score in map(self._ranking.score, evaluations) if score is not None]
        if not self._between_folds or not scores:
            return False
        # A percentile would hold a trial's easiest fold against the others' mean over several.
        step = len(evaluations)
        curve = self._curve(number, f"fold {step}" if self._is_percentile else "folds")
        value = scores[-1] if self._pairs_folds else sum(scores) / len(scores)
        return self._judge(curve, step, step, value)

    def finish(self, trial: TrialRecord) -> None:
        curves = self._running.pop(trial.number)
        was_judged = self._between_folds or any(curve.heard for curve in curves.values())
        if not was_judged and self._ranking.metric in trial.metrics:
            notify(unjudged(self._ranking.metric))
        score, state = None, TrialState.PRUNED if trial.status == "pruned" else TrialState.FAIL
        if self._ranking.can_win(trial):  # No other is a rival.
            score, state = self._ranking.score(trial), TrialState.COMPLETE
        for name, curve in curves.items():
            self._studies[name].tell(curve.asked, score, state)

    def overturned(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        """The best of the pruned trials, where too few others can win."""
        if all(trial.status == "pruned" for trial in trials):  # Then none lost to a rival.
            return []
        missing = self._finalists - sum(map(self._ranking.can_win, trials))
        return self._ranking.order(filter(self._ranking.could_have_won, trials))[: max(0, missing)]

    def _judge(self, curve: _Curve, position: int, step: int, value: float) -> bool:
        if position in curve.heard:  # Again, after its worker died.
            return False
        curve.heard.add(position)
        curve.asked.report(value, step)
        return self._asks and bool(curve.asked.should_prune())

    def _curve(self, number: int, name: str) -> _Curve:
        if name not in self._studies:
            settings = {"pruner": self._make_pruner(), "sampler": optuna.samplers.RandomSampler(0)}
            self._studies[name] = new_study(self._ranking, forgets=self._is_named, **settings)
        if name not in self._running[number]:
            self._running[number][name] = _Curve(self._studies[name].ask(), set())
        return self._running[number][name]
