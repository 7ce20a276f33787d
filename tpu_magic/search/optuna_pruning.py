"""Stopping hopeless trials early, with an Optuna pruner. Importing it imports Optuna.

Only like is judged against like, so each kind of curve has a study of its own: the epochs of a
trial's first model, those of its second, the scores that it reports, the means over its folds.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import optuna
from optuna.trial import TrialState

from tpu_magic.common.notices import notify
from tpu_magic.search.seams import Pruner, unjudged
from tpu_magic.search.studies import new_study
from tpu_magic.storage import Place, Ranking, Result, TrialRecord

_REPORTED = "reported"
_SIZED_AT_FIRST = (optuna.pruners.HyperbandPruner, optuna.pruners.SuccessiveHalvingPruner)


@dataclass
class _Told:
    asked: optuna.Trial
    positions: list[int] = field(default_factory=list)  # The epochs or steps that it was told of.


class OptunaPruning(Pruner):
    def __init__(
        self, prune: Any, ranking: Ranking, finalists: int, *, between_folds: bool
    ) -> None:
        named = {"median": optuna.pruners.MedianPruner, "hyperband": optuna.pruners.HyperbandPruner}
        self._is_named = isinstance(prune, str)
        self._make_pruner = named[prune] if self._is_named else lambda: prune
        self._judges_by_best_step = isinstance(self._make_pruner(), optuna.pruners.PercentilePruner)
        self._pairs_folds = isinstance(self._make_pruner(), optuna.pruners.WilcoxonPruner)
        self._ranking, self._finalists, self._between_folds = ranking, finalists, between_folds
        self._studies: dict[str, optuna.Study] = {}
        self._running: dict[int, dict[str, _Told]] = {}

    def remember(self, trial: TrialRecord) -> None:
        score, state = self._verdict(trial)
        for name, values in self._curves_of(trial):
            self._study(name).add_trial(
                optuna.trial.create_trial(
                    state=state,
                    value=score,
                    intermediate_values=values,
                    system_attrs=dict(trial.pruner_notes.get(self._label(name), {})),
                )
            )
            # Some pruners size their rungs by the trials that they find when first asked. Ask as
            # an unbroken scan would have, about a step at which none of them prunes.
            study = self._study(name)
            if isinstance(study.pruner, _SIZED_AT_FIRST):
                study.pruner.prune(study, _at_step_zero())

    def watches(self, place: Place) -> bool:
        return not self._between_folds

    def start(self, number: int, stored: Result | None) -> None:
        self._running[number] = {}
        if not self._between_folds:
            self._curve(number, "")

    def after_epoch(
        self, number: int, model: int, epoch: int, logs: Mapping[str, float], left: int
    ) -> bool:
        """Whether to prune. A function that reports scores of its own is judged by those alone."""
        if self._ranking.metric not in logs or _REPORTED in self._studies:
            return False
        curve = self._curve(number, _name_of_model(model))
        return _judge(curve, epoch, len(curve.positions) + 1, logs[self._ranking.metric])

    def after_report(self, number: int, step: int, value: float) -> bool:
        return _judge(self._curve(number, _REPORTED), step, step, value)

    def after_fold(self, number: int, evaluations: Sequence[Result]) -> bool:
        if not self._between_folds or not (scores := self._fold_scores(evaluations)):
            return False
        step = len(evaluations)
        return _judge(self._curve(number, self._name_of_fold(step)), step, step, scores[-1])

    def finish(self, trial: TrialRecord) -> dict[str, Any]:
        """What the pruner noted of the trial, such as the rungs it reached, for the journal."""
        curves = self._running.pop(trial.number)
        was_judged = self._between_folds or any(curve.positions for curve in curves.values())
        if not was_judged and self._ranking.metric in trial.metrics:
            notify(unjudged(self._ranking.metric))
        notes = {
            self._label(name): self._studies[name].tell(c.asked, *self._verdict(trial)).system_attrs
            for name, c in curves.items()
        }
        return {label: attributes for label, attributes in notes.items() if attributes}

    def overturned(self, trials: Collection[TrialRecord]) -> list[TrialRecord]:
        """The best of the pruned trials, where too few others can win."""
        if all(trial.status == "pruned" for trial in trials):  # Then none lost to a rival.
            return []
        missing = self._finalists - sum(map(self._ranking.can_win, trials))
        return self._ranking.order(filter(self._ranking.could_have_won, trials))[: max(0, missing)]

    def _curves_of(self, trial: TrialRecord) -> Iterator[tuple[str, dict[int, float]]]:
        """What the pruner was told of a stored trial, or would have been."""
        if self._between_folds:
            curves: dict[str, dict[int, float]] = {}
            for step, score in enumerate(self._fold_scores(trial.evaluations), start=1):
                curves.setdefault(self._name_of_fold(step), {})[step] = score
            yield from curves.items()
            return
        for model, history in enumerate(trial.curves or [trial.history]):
            values = history.get(self._ranking.metric, ())
            if values or model == 0:
                yield _name_of_model(model), dict(enumerate(values, start=1))
        if trial.reported:
            yield _REPORTED, {int(step): value for step, value in trial.reported}

    def _fold_scores(self, evaluations: Sequence[Result]) -> list[float]:
        """The mean after each fold, or each fold's own score for a pruner that pairs them."""
        own = [score for score in map(self._ranking.score, evaluations) if score is not None]
        means = [total / count for count, total in enumerate(accumulate(own), start=1)]
        return own if self._pairs_folds else means

    def _name_of_fold(self, step: int) -> str:
        # Such a pruner would hold a trial's easiest fold against the others' mean over several.
        return f"fold {step}" if self._judges_by_best_step else "folds"

    def _label(self, name: str) -> str:
        return f"{self._ranking.metric} {name}".strip()

    def _curve(self, number: int, name: str) -> _Told:
        curves = self._running[number]
        if name not in curves:
            curves[name] = _Told(self._study(name).ask())
        return curves[name]

    def _study(self, name: str) -> optuna.Study:
        if name not in self._studies:
            self._studies[name] = new_study(
                self._ranking,
                forgets=self._is_named,
                pruner=self._make_pruner(),
                sampler=optuna.samplers.RandomSampler(0),
            )
        return self._studies[name]

    def _verdict(self, trial: TrialRecord) -> tuple[float | None, TrialState]:
        if self._ranking.can_win(trial):  # No other is a rival.
            return self._ranking.score(trial), TrialState.COMPLETE
        return None, TrialState.PRUNED if trial.status == "pruned" else TrialState.FAIL


def _at_step_zero() -> optuna.trial.FrozenTrial:
    return optuna.trial.create_trial(state=TrialState.RUNNING, intermediate_values={0: 0.0})


def _name_of_model(model: int) -> str:
    return f"model {model}" if model else ""


def _judge(curve: _Told, position: int, step: int, value: float) -> bool:
    if curve.positions and position <= curve.positions[-1]:  # Again, after its worker died.
        return False
    curve.positions.append(position)
    curve.asked.report(value, step)
    return bool(curve.asked.should_prune())
