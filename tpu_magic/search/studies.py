"""The studies of a scan's sampler and pruner. Importing this module imports Optuna."""

import bisect
from collections import deque
from collections.abc import Container, Sequence
from copy import deepcopy as deep_copy
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tpu_magic.storage import Ranking

CONSTRAINTS = "constraints"  # The attribute of a trial in which Optuna looks for them.
_RECENT = 200
_BEST = 25  # All that TPE ever counts as good.


def new_study(ranking: Ranking, *, forgets: bool, **settings: Any) -> optuna.Study:
    """One that `forgets` shows only the best and the latest trials, so its cost stays flat."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        # Hyperband draws its brackets from the name, so a resumed scan needs the same one.
        return optuna.create_study(
            study_name="tpu_magic",
            direction="minimize" if ranking.direction == "min" else "maximize",
            storage=_ForgetfulStorage(ranking.direction) if forgets else None,
            **settings,
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


class _ForgetfulStorage(optuna.storages.InMemoryStorage):
    """Samplers and pruners read every trial that a storage lists, at each of their steps."""

    def __init__(self, direction: str | None) -> None:
        super().__init__()
        self._sign = 1 if direction == "min" else -1
        self._unfinished: set[int] = set()
        self._best: list[tuple[float, int]] = []
        self._recent: dict[TrialState, deque[int]] = {
            state: deque(maxlen=_RECENT) for state in (TrialState.COMPLETE, TrialState.PRUNED)
        }
        self._finished: dict[int, FrozenTrial] = {}

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        trial_id = super().create_new_trial(study_id, template_trial)
        self._note(trial_id)
        return trial_id

    def set_trial_state_values(
        self, trial_id: int, state: TrialState, values: Sequence[float] | None = None
    ) -> bool:
        changed = super().set_trial_state_values(trial_id, state, values)
        self._note(trial_id)
        return changed

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        trials = [*self._finished.values(), *map(self.get_trial, sorted(self._unfinished))]
        trials = [trial for trial in trials if states is None or trial.state in states]
        return deep_copy(trials) if deepcopy else trials

    def _note(self, trial_id: int) -> None:
        trial = self.get_trial(trial_id)
        if not trial.state.is_finished():
            self._unfinished.add(trial_id)
            return
        self._unfinished.discard(trial_id)
        if trial.state not in self._recent:
            return
        self._recent[trial.state].append(trial_id)
        is_feasible = not any(trial.system_attrs.get(CONSTRAINTS) or ())
        if trial.state == TrialState.COMPLETE and trial.value is not None and is_feasible:
            bisect.insort(self._best, (self._sign * trial.value, trial_id))
            del self._best[_BEST:]
        shown = {each for _, each in self._best}.union(*self._recent.values())
        self._finished = {each: self._finished.get(each, trial) for each in sorted(shown)}
