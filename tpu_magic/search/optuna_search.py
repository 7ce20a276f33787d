"""Choosing trials with an Optuna sampler, through ask and tell. Importing it imports Optuna."""

import math
import random
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import TrialState

from tpu_magic.search.limits import MOST_TRIALS, Limits
from tpu_magic.search.optuna_axes import Axis, axes_of
from tpu_magic.search.space import Branch, Point, PointKey, Space
from tpu_magic.search.studies import CONSTRAINTS, new_study
from tpu_magic.storage import Ranking, TrialRecord

_NEIGHBOURS_TRIED = 300
_TRIES_OF_EACH_DISTANCE = 20
_BRANCH = "(branch)"
_RANDOM_TRIALS = 10  # TPE draws so many before it reads any result.


class OptunaSearch:
    """Never tries a point twice: a second try would have the same seed, and so the same score."""

    def __init__(
        self,
        search: Any,
        space: Space,
        limits: Limits,
        ranking: Ranking,
        taken: Sequence[Point],
        seed: int,
    ) -> None:
        self._search, self._space, self._limits = search, space, limits
        self._ranking, self._seed = ranking, seed
        self._is_constrained = search == "tpe" and bool(ranking.constraints)
        self._taken = {point.key for point in taken}
        self._asked: dict[PointKey, optuna.Trial | None] = {}
        self._axes = axes_of(space, is_ordinal=search == "tpe")
        self._branches = distributions.CategoricalDistribution(range(len(space.branches)))
        sampler = self._sampler(seed % 2**32)
        self._study = new_study(ranking, forgets=isinstance(search, str), sampler=sampler)
        count = MOST_TRIALS if limits.is_open_ended(space.size) else limits.count(space.size)
        self._tried = Counter(each.branch for each in filter(None, map(space.locate, taken)))
        self._lowest: dict[Branch, float] = {}  # The best trial's badness.
        # Without a sample it is the whole space, whatever was tried outside of it.
        done = self._tried.total() if limits.sample is None else len(taken)
        self.remaining = max(0, count - done)
        self._early: list[TrialRecord] = []  # Told in any order, and learnt from in their own.

    @property
    def needs_results(self) -> bool:
        is_early = self._search == "tpe" and len(self._taken) < _RANDOM_TRIALS
        return self._search != "random" and not is_early

    def ask(self) -> Point | None:
        if self.remaining == 0:
            return None
        is_blind = not self.needs_results
        if not is_blind:
            for trial in sorted(self._early, key=lambda trial: trial.number):
                self._learn(trial)
            self._early.clear()
        # Seeded for each trial, so that a resumed scan goes on as an unbroken one would.
        chance = random.Random(f"{self._seed} {len(self._taken)}")
        self._study.sampler = self._sampler(chance.getrandbits(32))
        branches = self._space.branches
        asked = self._study.ask({_BRANCH: self._branches} if branches[1:] else {})
        branch = drawn = branches[asked.params.get(_BRANCH, 0)]
        if branches[1:] and self._tried[drawn] == drawn.size:
            branch = self._best_open_branch(chance) or drawn
        coordinates = {name: axis.suggest(asked) for name, axis in self._axes[branch].items()}
        point: Point | None = branch.point(coordinates)
        is_free = point is not None and self._is_free(point)
        is_as_asked = is_free and branch is drawn and not (is_blind or self._is_constrained)
        if not is_as_asked:
            self._finish(asked, None, TrialState.FAIL)
        if not is_free:
            point = self._free_point_near(branch, coordinates, asked, chance)
        if point is None:
            self.remaining = 0
            return None
        self.remaining = max(0, self.remaining - 1)
        self._taken.add(point.key)
        if located := self._space.locate(point):
            self._tried[located.branch] += 1
        self._asked[point.key] = asked if is_as_asked else None
        return point

    def tell(self, trial: TrialRecord) -> None:
        if self._search == "tpe" and len(self._taken) <= _RANDOM_TRIALS:
            self._early.append(trial)
        elif self._search != "random":
            self._learn(trial)

    def _learn(self, trial: TrialRecord) -> None:
        score = self._ranking.score(trial)
        # To a sampler, a pruned trial without a curve is the worst: just right for a failure.
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        curve = self._curve_of(trial) if trial.status == "pruned" else {}
        point = Point(trial.params, trial.keys)
        if located := self._space.locate(point):
            lowest = self._lowest.get(located.branch, math.inf)
            self._lowest[located.branch] = min(lowest, self._ranking.badness(trial))
        if (asked := self._asked.pop(point.key, None)) is not None:
            for step, value in curve.items():
                asked.report(value, step)
            self._finish(asked, score, state)
            return
        # From a starting point off the grid, the sampler learns the values that it could draw.
        fitting = (b for b in self._space.branches if b.dimensions.keys() == point.keys.keys())
        branch = located.branch if located else next(fitting)
        axes = self._axes[branch]
        params = {axes[n].name: axes[n].label(at) for n, at in branch.coordinates(point).items()}
        shapes = {axis.name: axis.distribution for axis in axes.values() if axis.name in params}
        if self._space.branches[1:]:
            params[_BRANCH], shapes[_BRANCH] = self._space.branches.index(branch), self._branches
        shortfalls = self._ranking.shortfalls(trial)
        if score is None:  # Only what it is known to break counts against it.
            shortfalls = [each if math.isfinite(each) else 0.0 for each in shortfalls]
        self._study.add_trial(
            optuna.trial.create_trial(
                state=state,
                value=score,
                params=params,
                distributions=shapes,
                intermediate_values=curve,
                system_attrs={CONSTRAINTS: shortfalls} if self._is_constrained else None,
            )
        )

    def _best_open_branch(self, chance: random.Random) -> Branch | None:
        """For when the sampler keeps to a good branch that has no points left."""
        branches = [each for each in self._space.branches if self._tried[each] != each.size]
        chance.shuffle(branches)
        if self.needs_results:
            branches.sort(key=lambda each: self._lowest.get(each, -math.inf))
        return next(iter(branches), None)

    def _curve_of(self, trial: TrialRecord) -> dict[int, float]:
        """How far a pruned trial got, and how good it was there, is its rank for a sampler."""
        metric = self._ranking.metric
        if trial.is_mean and metric in trial.metrics:
            return {len(trial.evaluations): trial.metrics[metric]}
        if trial.reported:
            return {int(step): value for step, value in trial.reported}
        return dict(enumerate(trial.history.get(metric, ()), start=1))

    def _sampler(self, seed: int) -> Any:
        if self._search == "random":
            return optuna.samplers.RandomSampler(seed)
        if self._search != "tpe":
            return self._search
        with warnings.catch_warnings():  # Optuna 5's defaults, which Optuna 4 calls experimental.
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            options: dict[str, Any] = {"multivariate": True, "constant_liar": True}
            if self._is_constrained and not hasattr(optuna.Trial, "set_constraint"):
                options["constraints_func"] = lambda trial: ()  # Or Optuna 4 reads none.
            return optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS, **options)

    def _finish(self, asked: optuna.Trial, score: float | None, state: TrialState) -> None:
        try:
            self._study.tell(asked, score, state)
        except RuntimeError as error:
            # A sampler that has run out calls `study.stop()`, which only `optimize` allows.
            if "Study.stop" not in str(error):
                raise
            self.remaining = 0

    def _is_free(self, point: Point) -> bool:
        allows = self._limits.allows
        return point.key not in self._taken and (allows is None or bool(allows(dict(point.params))))

    def _free_point_near(
        self, branch: Branch, coordinates: dict[str, Any], asked: Any, chance: random.Random
    ) -> Point | None:
        """Redraw one parameter, then more and more, then the branch; at last, try every point."""
        sampler = optuna.samplers.RandomSampler(chance.getrandbits(32))

        def draw(axis: Axis) -> Any:
            label = sampler.sample_independent(self._study, asked, axis.name, axis.distribution)
            return axis.coordinate(label)

        axes = self._axes[branch]
        names = [name for name, axis in axes.items() if not axis.distribution.single()]
        for attempt in range(_NEIGHBOURS_TRIED):
            changed = chance.sample(names, min(len(names), 1 + attempt // _TRIES_OF_EACH_DISTANCE))
            point = branch.point(coordinates | {name: draw(axes[name]) for name in changed})
            if self._is_free(point):
                return point
        others = [other for other in self._space.branches if other is not branch]
        for other in chance.choices(others, k=_NEIGHBOURS_TRIED) if others else ():
            point = other.point({name: draw(axis) for name, axis in self._axes[other].items()})
            if self._is_free(point):
                return point
        grid = map(self._space.point_at, range(min(self._space.size or 0, MOST_TRIALS)))
        return next(filter(self._is_free, grid), None)
