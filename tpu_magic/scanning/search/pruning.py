"""Stopping hopeless trials between epochs, with an Optuna pruner. It serves any search."""

from collections.abc import Mapping
from typing import Any

from tpu_magic.common.notices import notify
from tpu_magic.scanning.options import require_one_of
from tpu_magic.scanning.search.objective import Objective
from tpu_magic.scanning.search.optuna_search import curve_of, import_optuna, new_study
from tpu_magic.storage import TrialRecord


def check_pruner(prune: Any) -> None:
    if not hasattr(prune, "prune") or isinstance(prune, type):
        names = ("median", "hyperband")
        require_one_of("prune", prune, names, ", or an instance of an Optuna pruner")
    import_optuna("prune")


class Pruning:
    def __init__(self, prune: Any, objective: Objective) -> None:
        self._optuna = optuna = import_optuna("prune")
        if prune == "median":
            prune = optuna.pruners.MedianPruner()
        elif prune == "hyperband":
            prune = optuna.pruners.HyperbandPruner()
        sampler = optuna.samplers.RandomSampler(0)
        self._study = new_study(optuna, objective, pruner=prune, sampler=sampler)
        self._objective = objective
        # For each trial in flight: Optuna's trial, and the epochs that it was told of.
        self._running: dict[int, tuple[Any, list[int]]] = {}

    def remember(self, trial: TrialRecord) -> None:
        """Take in a trial of an earlier scan."""
        score, state = self._verdict(trial)
        notes = trial.pruner_notes.get(self._objective.metric, {})
        self._study.add_trial(
            self._optuna.trial.create_trial(
                state=state,
                value=score,
                intermediate_values=curve_of(trial, self._objective),
                system_attrs=dict(notes),
            )
        )

    def start(self, number: int) -> None:
        self._running[number] = self._study.ask(), []

    def should_prune(self, number: int, epoch: int, logs: Mapping[str, float]) -> bool:
        if self._objective.metric not in logs:
            return False
        asked, reported = self._running[number]
        if reported and epoch <= reported[-1]:  # Again, after its worker died.
            return False
        reported.append(epoch)
        asked.report(logs[self._objective.metric], len(reported))
        return bool(asked.should_prune())

    def finish(self, number: int, trial: TrialRecord) -> dict[str, Any]:
        """What the pruner noted of the trial, such as the rungs it reached, for the journal."""
        asked, reported = self._running.pop(number)
        if not reported and self._objective.metric in trial.metrics:
            notify(
                f"`fit` does not log {self._objective.metric!r} in the trials' epochs, so none is "
                "pruned. Compute it in a Keras metric or a callback."
            )
        notes = self._study.tell(asked, *self._verdict(trial)).system_attrs
        return {self._objective.metric: notes} if notes else {}

    def _verdict(self, trial: TrialRecord) -> tuple[float | None, Any]:
        states = self._optuna.trial.TrialState
        if (score := self._objective.score(trial)) is not None:
            return score, states.COMPLETE
        return None, states.PRUNED if trial.status == "pruned" else states.FAIL
