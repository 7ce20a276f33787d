"""Optuna's samplers and pruners, through ask and tell. Importing this imports Optuna."""

import copy
import math
import random
import warnings
from collections import Counter
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import optuna
from optuna import distributions
from optuna.trial import FrozenTrial, TrialState

from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import notify
from tpu_magic.search.limits import MOST_TRIALS, Limits
from tpu_magic.search.seams import Pruner, unjudged
from tpu_magic.search.space import Branch, Dimension, Point, PointKey, Space, as_distribution
from tpu_magic.storage import Place, Ranking, Result, TrialRecord

_NEIGHBOURS_TRIED = 300
_TRIES_OF_EACH_DISTANCE = 20
_BRANCH = "(branch)"
_RANDOM_TRIALS = 10  # TPE draws so many before it reads any result.
_CONSTRAINTS = "constraints"  # The attribute of a trial in which Optuna looks for them.
_RECENT = 200
_BEST = 25  # All that TPE ever counts as good.
_REPORTED = "reported"  # The name of the study for the scores that a function reports.
_NAMED_PRUNERS = {
    "median": optuna.pruners.MedianPruner,
    "hyperband": optuna.pruners.HyperbandPruner,
}


def _new_study(ranking: Ranking, *, forgets: bool, **settings: Any) -> optuna.Study:
    """One that `forgets` shows only the best and the latest trials, and so stays quick."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        # Hyperband draws its brackets from the name, so a resumed scan needs the same one.
        return optuna.create_study(
            study_name="tpu_magic",
            direction="minimize" if ranking.direction == "min" else "maximize",
            storage=_ForgetfulStorage(ranking) if forgets else None,
            **settings,
        )
    finally:
        optuna.logging.set_verbosity(verbosity)


class _ForgetfulStorage(optuna.storages.InMemoryStorage):
    """Samplers and pruners read every trial that a storage lists, at each of their steps."""

    def __init__(self, ranking: Ranking) -> None:
        super().__init__()
        self._sign = ranking.sign
        self._running: list[int] = []  # The trials' ids.
        self._finished: list[FrozenTrial] = []

    def create_new_trial(self, study_id: int, template_trial: FrozenTrial | None = None) -> int:
        self._running.append(super().create_new_trial(study_id, template_trial))
        return self._running[-1]

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if ended := [each for each in self._running if self.get_trial(each).state.is_finished()]:
            self._running = [each for each in self._running if each not in ended]
            self._finished = self._worth_showing([*self._finished, *map(self.get_trial, ended)])
        trials = [*self._finished, *map(self.get_trial, self._running)]
        trials = [trial for trial in trials if states is None or trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials

    def _worth_showing(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        trials.sort(key=lambda trial: trial.number)
        completed = [trial for trial in trials if trial.state == TrialState.COMPLETE]
        pruned = [trial for trial in trials if trial.state == TrialState.PRUNED]
        feasible = [t for t in completed if not any(t.system_attrs.get(_CONSTRAINTS) or ())]
        best = sorted(feasible, key=lambda trial: self._sign * trial.values[0])[:_BEST]
        shown = {trial.number for trial in (*best, *completed[-_RECENT:], *pruned[-_RECENT:])}
        return [trial for trial in trials if trial.number in shown]


class _Axis:
    """How a sampler sees a dimension: its distribution, and the label of each value."""

    def __init__(self, name: str, dimension: Dimension, *, is_ordinal: bool) -> None:
        self.name = name
        self._labels: list[Any] | None = None  # None where a coordinate is its own label.
        self.distribution: Any
        if isinstance(dimension.values, Interval):
            self.distribution = as_distribution(dimension.values)
            return
        self.distribution = distributions.IntDistribution(0, (dimension.size or 1) - 1)
        if (values := dimension.listed) is None:
            return
        is_numeric = all(isinstance(v, Real) and not isinstance(v, bool) for v in values)
        is_plain = all(v is None or type(v) in (bool, int, float, str) for v in values)
        if is_ordinal and is_numeric and len(values) > 2:
            # By rank, so that a good learning rate also speaks for its neighbours.
            ranking = sorted(range(len(values)), key=values.__getitem__)
            self._labels = sorted(range(len(values)), key=ranking.__getitem__)
        else:
            is_distinct = is_plain and len(set(values)) == len(values)
            self._labels = values if is_distinct else list(range(len(values)))
            self.distribution = distributions.CategoricalDistribution(self._labels)

    def label(self, coordinate: Any) -> Any:
        return coordinate if self._labels is None else self._labels[coordinate]

    def coordinate(self, label: Any) -> Any:
        return label if self._labels is None else self._labels.index(label)

    def suggest(self, asked: optuna.Trial) -> Any:
        shape = self.distribution
        if isinstance(shape, distributions.CategoricalDistribution):
            return self.coordinate(asked.suggest_categorical(self.name, shape.choices))
        is_whole = isinstance(shape, distributions.IntDistribution)
        suggest: Any = asked.suggest_int if is_whole else asked.suggest_float
        label = suggest(self.name, shape.low, shape.high, step=shape.step, log=shape.log)
        return self.coordinate(label)


def _axes_of(space: Space, *, is_ordinal: bool) -> dict[Branch, dict[str, _Axis]]:
    """Branches that give a parameter the same values share what is learnt about it."""
    shared: dict[str, dict[Hashable, _Axis]] = {}

    def axis(name: str, dimension: Dimension) -> _Axis:
        forms = shared.setdefault(name, {})
        if dimension.signature not in forms:
            label = f"{name} ({len(forms) + 1})" if forms else name
            forms[dimension.signature] = _Axis(label, dimension, is_ordinal=is_ordinal)
        return forms[dimension.signature]

    return {
        branch: {name: axis(name, dimension) for name, dimension in branch.dimensions.items()}
        for branch in space.branches
    }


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
        self._axes = _axes_of(space, is_ordinal=search == "tpe")
        self._branches = distributions.CategoricalDistribution(range(len(space.branches)))
        sampler = self._sampler(seed % 2**32)
        self._study = _new_study(ranking, forgets=isinstance(search, str), sampler=sampler)
        count = MOST_TRIALS if limits.is_open_ended(space.size) else limits.count(space.size)
        self._tried = Counter(filter(None, map(space.locate, taken)))
        self._lowest: dict[Branch, float] = {}  # The best trial's badness.
        # Without a sample it is the whole space, whatever was tried outside of it.
        done = self._tried.total() if limits.sample is None else len(taken)
        self.remaining = max(0, count - done)
        self._told: list[TrialRecord] = []  # Told in any order, and learnt from in their own.

    @property
    def needs_results(self) -> bool:
        is_early = self._search == "tpe" and len(self._taken) < _RANDOM_TRIALS
        return self._search != "random" and not is_early

    def ask(self) -> Point | None:
        is_blind = not self.needs_results
        if not is_blind:
            for trial in sorted(self._told, key=lambda trial: trial.number):
                self._learn(trial)
            self._told.clear()
        if self.remaining == 0:
            return None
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
            self._tried[located] += 1
        self._asked[point.key] = asked if is_as_asked else None
        return point

    def tell(self, trial: TrialRecord) -> None:
        self._told.append(trial)

    def _learn(self, trial: TrialRecord) -> None:
        score = self._ranking.score(trial)
        # To a sampler, a pruned trial without a curve is the worst: just right for a failure.
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        curve = self._curve_of(trial) if trial.status == "pruned" else {}
        point = Point(trial.params, trial.keys)
        if located := self._space.locate(point):
            lowest = self._lowest.get(located, math.inf)
            self._lowest[located] = min(lowest, self._ranking.badness(trial))
        if (asked := self._asked.pop(point.key, None)) is not None:
            for step, value in curve.items():
                asked.report(value, step)
            self._finish(asked, score, state)
            return
        # From a starting point off the grid, the sampler learns the values that it could draw.
        fitting = (b for b in self._space.branches if b.dimensions.keys() == point.keys.keys())
        branch = located or next(fitting)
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
                system_attrs={_CONSTRAINTS: shortfalls} if self._is_constrained else None,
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
        return point.key not in self._taken and self._limits.admits(point.params)

    def _free_point_near(
        self, branch: Branch, coordinates: dict[str, Any], asked: Any, chance: random.Random
    ) -> Point | None:
        """Redraw one parameter, then more and more, then the branch; at last, try every point."""
        sampler = optuna.samplers.RandomSampler(chance.getrandbits(32))

        def draw(axis: _Axis) -> Any:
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


class _Curve(NamedTuple):
    asked: optuna.Trial
    heard: set[int]  # The epochs or steps that it was told of.


class OptunaPruning(Pruner):
    """Judges only like against like, so each kind of curve has a study of its own.

    The kinds are the epochs of a trial's first model, those of its second, the scores that it
    reports, and the means over its folds.
    """

    def __init__(
        self, prune: Any, ranking: Ranking, finalists: int, *, between_folds: bool
    ) -> None:
        self._is_named = isinstance(prune, str)
        self._make_pruner = _NAMED_PRUNERS[prune] if self._is_named else lambda: prune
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
            self._studies[name] = _new_study(self._ranking, forgets=self._is_named, **settings)
        if name not in self._running[number]:
            self._running[number][name] = _Curve(self._studies[name].ask(), set())
        return self._running[number][name]
