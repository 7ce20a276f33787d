"""An oracle as the scan's `Searcher`."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import Any

from keras_tuner import HyperParameters, Oracle
from keras_tuner.engine.trial import Trial, TrialStatus

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import muted
from tpu_magic.data.splits import Splits
from tpu_magic.evaluation.runner import Setup
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.scanning.result.replay import TRAINING, Replay
from tpu_magic.search.space import GrowingSpace, Point
from tpu_magic.storage import StoredRun, TrialRecord
from tpu_magic.tuning import oracles
from tpu_magic.upstream import tuner_internals


class OracleSearch:
    """Draws the trials that KerasTuner would draw one at a time, but ahead where it can.

    The oracle starts empty, and its trial 7 is the run's trial 7. It draws the stored trials again
    and hears their stored scores, which leaves it as an unbroken search would have.
    """

    needs_results = False  # Only at times. Then `ask` gives None until they have come.

    def __init__(
        self,
        oracle: Oracle,
        space: GrowingSpace,
        model: Callable[..., Any],
        run: StoredRun,
        splits: Splits,
    ) -> None:
        self.oracle, self.run = oracle, run
        self._space, self._model, self._splits = space, model, splits
        self._stored = {number: start.params for number, start in run.started.items()}
        self._trials: list[Trial] = []
        self._told: dict[int, TrialRecord] = {}
        self._is_exhausted = False

    @property
    def remaining(self) -> int:
        if self._is_exhausted:
            return 0
        planned = oracles.planned_trials(self.oracle, self._space.size)
        numbers = range(len(self._trials), planned or len(self._trials) + 1)
        return len(numbers) - sum(number in numbers for number in self._stored)

    def ask(self) -> Point | None:
        self._catch_up()
        if len(self._trials) in self._stored or (values := self._draw()) is None:
            return None
        return Point(values, {name: digest_of(value) for name, value in values.items()})

    def tell(self, trial: TrialRecord) -> None:
        self._told[trial.number] = trial
        if trial.number < len(self._trials):
            self._score(self._trials[trial.number], trial)
        self._catch_up()

    def trials(self) -> dict[int, Trial]:
        """The oracle's trials by their numbers, with the stored ones that it has not reached."""
        trials = dict(enumerate(self._trials))
        for number in sorted(self._told.keys() - trials.keys()):
            hp = self.oracle.get_space()
            hp.values = dict(self._stored[number])
            trial = Trial(hp, str(number).zfill(len(str(self.oracle.max_trials))))
            trials[number] = self.oracle.trials[trial.trial_id] = trial
            self._score(trial, self._told[number])
        return trials

    def _catch_up(self) -> None:
        while len(self._trials) in self._stored and self._draw() is not None:
            pass

    def _draw(self) -> dict[str, Any] | None:
        oracle, number = self.oracle, len(self._trials)
        unfinished = [each for each in self._trials if each.status == TrialStatus.RUNNING]
        if self._is_exhausted or oracles.needs_results(oracle, unfinished):
            return None
        with tuner_internals.in_memory(oracle):
            trial = oracle.create_trial("tpu_magic")
            if trial.status != TrialStatus.RUNNING:
                self._is_exhausted = True
                return None
            hp = trial.hyperparameters
            known = {each.name for each in hp.space} | hp.values.keys()
            hp.values = dict(self._stored.get(number, hp.values))
            if number not in self._stored or not hp.values.keys() <= known:
                self._rehearse(hp)
            values = dict(hp.values)
            # Still without a score. The oracle learns the new names, and a grid moves on.
            try:
                oracle.end_trial(trial)
            except RuntimeError as error:
                raise TpuMagicError(f"{error}. Add them to the `hyperparameters`.") from None
        self._trials.append(trial)
        self._space.grow(oracles.as_params(oracle.hyperparameters))
        if number in self._told:
            self._score(trial, self._told[number])
        return values

    def _rehearse(self, hp: HyperParameters) -> None:
        """Names such as `units_3` appear only as the code runs, so run it up to its `fit`."""
        setup = Setup(model=partial(self._model, rehearsed=hp), splits=self._splits)
        replay = Replay(setup, {}, seed=0, row=len(self._trials), fold=0, repeat=0, split=0)
        # The evaluation will show the output and report the error.
        with suppress(Exception), muted(), redirect_stdout(io.StringIO()):
            replay.until(lambda stop: True, TRAINING)

    def _score(self, trial: Trial, record: TrialRecord) -> None:
        objective = self.oracle.objective
        trial.metrics, trial.score = type(trial.metrics)(), None
        if record.status != "completed" or objective.name not in record.metrics:
            trial.status = TrialStatus.FAILED
            trial.message = record.traceback or record.error or f"It was {record.status}."
            return
        steps = [_best_step(each.history, objective) for each in record.evaluations]
        with tuner_internals.in_memory(self.oracle):
            self.oracle.update_trial(trial.trial_id, record.metrics, sum(steps) // len(steps))
        self.oracle.score_trial(trial)
        trial.status, trial.message = TrialStatus.COMPLETED, None


def _best_step(history: dict[str, list[float]], objective: Any) -> int:
    scores = history.get(objective.name) or [0.0]
    return scores.index((min if objective.direction == "min" else max)(scores))
