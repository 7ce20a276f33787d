"""A tuner's oracle as the scan's `Searcher`."""

import copy
import io
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import Any

from keras_tuner import HyperModel, HyperParameters, Tuner
from keras_tuner.engine.hyperparameters import Fixed, Float, Int
from keras_tuner.engine.trial import Trial, TrialStatus
from keras_tuner.oracles import BayesianOptimizationOracle, HyperbandOracle

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import muted
from tpu_magic.data.splits import Splits
from tpu_magic.evaluation.runner import Setup
from tpu_magic.scanning.result.replay import TRAINING, Replay
from tpu_magic.search.limits import MOST_TRIALS
from tpu_magic.search.seams import Sampler
from tpu_magic.search.space import GrowingSpace, Point
from tpu_magic.storage import Ranking, StoredRun, TrialRecord
from tpu_magic.tuning.model_function import Parents, SearchCall, model_function
from tpu_magic.tuning.project import Project
from tpu_magic.upstream import tuner_internals

# These change which trial comes next. The others only say when to stop, or count elsewhere.
_STEERING = ("tune_new_entries", "max_epochs", "factor", "num_initial_points", "alpha", "beta")
_USUAL_FAILURES = 3  # The default of `max_consecutive_failed_trials`.


class OracleSearch(Sampler):
    """Draws the trials that KerasTuner would draw one at a time, but ahead where it can.

    The oracle starts empty, and its trial 7 is the run's trial 7. It draws the stored trials again
    and hears their stored scores, which leaves it as an unbroken search would have.
    """

    needs_results = False  # Only at times. Then `ask` gives None until they have come.

    def __init__(self, tuner: Tuner, call: SearchCall) -> None:
        hypermodel, self.project = tuner.hypermodel, Project(tuner)
        oracle = self.oracle = self.project.new_oracle()
        declared = oracle.get_space()
        hypermodel.declare_hyperparameters(declared)
        tuner_internals.explore_space(oracle, hypermodel)
        self._parents = Parents() if isinstance(oracle, HyperbandOracle) else None
        self.space = GrowingSpace(_as_params(oracle.hyperparameters))
        self.model = model_function(tuner, call, declared, self._parents)
        self.name = type(tuner).__name__
        steering = (getattr(oracle, name, None) for name in _STEERING)
        self.settings = {"the tuner": (type(oracle).__name__, *steering)}
        is_own_class = type(hypermodel).build is not HyperModel.build
        self.source = type(hypermodel).build if is_own_class else hypermodel.build
        self.expects_failures = tuner.oracle.max_consecutive_failed_trials > _USUAL_FAILURES
        self.run: StoredRun | None = None  # None until the scan has found it.
        self._trials: list[Trial] = []
        self._told: dict[int, TrialRecord] = {}
        self._is_exhausted = False

    def searcher(self, run: StoredRun, splits: Splits, ranking: Ranking) -> "OracleSearch":
        self.project.claim()
        if self._parents:
            self._parents.run, self._parents.ranking = run, ranking
        self.run, self._splits = run, splits
        self._stored = {number: start.params for number, start in run.started.items()}
        return self

    @property
    def remaining(self) -> int:
        if self._is_exhausted:
            return 0
        numbers = range(len(self._trials), self._planned() or len(self._trials) + 1)
        return len(numbers) - sum(number in numbers for number in self._stored)

    def ask(self) -> Point | None:
        self._catch_up()
        if len(self._trials) in self._stored or (values := self._draw()) is None:
            return None
        return Point.of(values)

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

    def _planned(self) -> int | None:
        """How many trials the oracle gives at most, as far as is known."""
        oracle, size = self.oracle, self.space.size
        if isinstance(oracle, HyperbandOracle):
            iterations = oracle.hyperband_iterations
            is_endless = iterations == float("inf")
            return None if is_endless else iterations * tuner_internals.hyperband_trials(oracle)
        if isinstance(oracle, BayesianOptimizationOracle) or not size or size > MOST_TRIALS:
            return oracle.max_trials
        return min(size, oracle.max_trials or size)  # It tries no point twice.

    def _must_wait(self) -> bool:
        """Whether the next trial could depend on how the unfinished ones end."""
        oracle = self.oracle
        unfinished = [each for each in self._trials if each.status == TrialStatus.RUNNING]
        if unfinished and isinstance(oracle, BayesianOptimizationOracle):
            random = oracle.num_initial_points or 3 * max(len(oracle.hyperparameters.space), 1)
            return sum(each.status != "FAILED" for each in oracle.trials.values()) >= random
        if unfinished and isinstance(oracle, HyperbandOracle):
            # Only the trials of one round are independent, so look at the next and take it back.
            state = copy.deepcopy(oracle.get_state())
            following = oracle.populate_space("next").get("values") or {}
            oracle.set_state(state)
            last = unfinished[-1].hyperparameters.values
            return any(
                following.get(name) != last[name] for name in ("tuner/bracket", "tuner/round")
            )
        return False

    def _catch_up(self) -> None:
        while len(self._trials) in self._stored and self._draw() is not None:
            pass

    def _draw(self) -> dict[str, Any] | None:
        oracle, number = self.oracle, len(self._trials)
        if self._is_exhausted or self._must_wait():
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
        self.space.grow(_as_params(oracle.hyperparameters))
        if number in self._told:
            self._score(trial, self._told[number])
        return values

    def _rehearse(self, hp: HyperParameters) -> None:
        """Names such as `units_3` appear only as the code runs, so run it up to its `fit`."""
        setup = Setup(model=partial(self.model, rehearsed=hp), splits=self._splits)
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


def _as_params(hp: HyperParameters) -> dict[str, Any]:
    """The space in the form of `scan`'s `params`."""
    params: dict[str, Any] = {}
    for entry in hp.space:
        if isinstance(entry, Int) and entry.sampling == "linear":
            params[entry.name] = range(entry.min_value, entry.max_value + 1, entry.step or 1)
        elif isinstance(entry, Int | Float) and entry.step is None:
            is_log, step = entry.sampling == "log", 1 if isinstance(entry, Int) else None
            params[entry.name] = Interval(entry.min_value, entry.max_value, is_log, step)
        else:
            values = [entry.value] if isinstance(entry, Fixed) else list(entry.values)
            if isinstance(earlier := params.get(entry.name), list):  # Under another condition.
                values = list(dict.fromkeys([*earlier, *values]))
            params[entry.name] = values
    return params


def _best_step(history: dict[str, list[float]], objective: Any) -> int:
    scores = history.get(objective.name) or [0.0]
    return scores.index((min if objective.direction == "min" else max)(scores))
