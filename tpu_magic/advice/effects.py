"""Findings about one parameter's values: they end too early, or make no difference.

Both read what each parameter does to a trial's standing, with the others held equal. A standing
is a rank or a bounded score, so that the worst trials do not drown the differences among the best.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from tpu_magic.advice.evidence import Evidence, Proposal, of_the_best
from tpu_magic.advice.values import category_of, count, extended, fixed, holding, marks, positions
from tpu_magic.explorer.labels import label, plain
from tpu_magic.search.space import Dimension
from tpu_magic.storage import TrialRecord

_MOST_CATEGORIES = 30
_FEWEST_SPARE_TRIALS = 4  # Trials beyond the model's coefficients, which measure its error.
_SPARE_TO_RULE_OUT = 6
_LEAST_VARIANCE = 1e-12
# In standard errors: how much an end must beat the middle of the range, and the knot beside it.
_OVER_THE_MIDDLE = 2.5
_OVER_ITS_NEIGHBOUR = 1.3
_CHANCE = 0.01
_FEWEST_IN_A_CROWD = 5
_EARLY_TRIALS = 10  # A search draws these before it has learnt anything.
# On a scale from the best trial, 0, to the worst, 1: the most that an irrelevant parameter may do.
_LARGEST_SHIFT = 0.2
_LARGEST_COST = 0.03  # The same, as a share of the best score.


class _LeastSquares:
    def __init__(self, blocks: Sequence[np.ndarray], y: np.ndarray) -> None:
        """`blocks` hold the columns. A last column of ones is added."""
        x = np.hstack([*blocks, np.ones((len(y), 1))])
        # A trace of ridge: what the trials do not determine gets a huge error, and no exception.
        self.inverse = np.linalg.inv(x.T @ x + 1e-8 * np.eye(x.shape[1]))
        self.weights = self.inverse @ (x.T @ y)
        self.fitted = x @ self.weights
        self.squares = float(((y - self.fitted) ** 2).sum())
        self.spare = len(y) - round(float(((x @ self.inverse) * x).sum()))
        self.variance = max(self.squares / max(self.spare, 1), _LEAST_VARIANCE)

    def chance_of_gain_over(self, smaller: "_LeastSquares") -> float:
        """The p-value of the F-test against a model with fewer columns."""
        from scipy.special import fdtrc

        extra = smaller.spare - self.spare
        if extra < 1 or self.spare < 1:
            return 1.0
        gain = max(smaller.squares - self.squares, 0) / extra
        return float(fdtrc(extra, self.spare, gain / self.variance))


class _Effect:
    """One parameter's curve, in a model of `y` that is a sum of one curve a parameter."""

    def __init__(self, own: np.ndarray, others: list[np.ndarray], y: np.ndarray) -> None:
        self._own, self._others, self._y = own, others, y
        self._model = model = _LeastSquares([own, *others], y)
        self.chance = model.chance_of_gain_over(_LeastSquares(others, y))  # Of no effect.
        # For each pair of its categories or knots: one's weight less the other's, and the error.
        size = own.shape[1]
        weights, inverse = model.weights[:size], model.inverse[:size, :size]
        self.gaps = np.subtract.outer(weights, weights)
        spreads = np.add.outer(inverse.diagonal(), inverse.diagonal()) - 2 * inverse
        self._errors = np.sqrt(model.variance * spreads.clip(min=1e-12))

    def improves_towards(self, side: int) -> bool:
        leads = (self.gaps / self._errors)[::side, ::side][:-1, -1]  # The end's, over each knot.
        is_clear = leads[len(leads) // 2] > _OVER_THE_MIDDLE and leads[-1] > _OVER_ITS_NEIGHBOUR
        return is_clear and min(leads) > 0

    def is_small(self) -> bool:
        """Whether the trials rule out a large effect, for a typical pair of its values."""
        from scipy.special import stdtrit

        model = self._model
        half = max(float(self._y.var(ddof=1)) / 2, _LEAST_VARIANCE)
        if model.spare < _SPARE_TO_RULE_OUT or model.variance > half:  # The noise hides too much.
            return False
        largest = abs(self.gaps) + stdtrit(model.spare, 0.975) * self._errors
        return np.median(largest[np.triu_indices(len(largest), 1)]) < _LARGEST_SHIFT

    def interacts(self) -> bool:
        """Whether its effect depends on another parameter, or on being a good trial."""
        blocks = [self._own, *self._others]
        own, *slopes = (block @ np.linspace(-1, 1, block.shape[1]) for block in blocks)
        products = [(own * other)[:, None] for other in [*slopes, self._model.fitted]]
        return _LeastSquares(blocks + products, self._y).chance_of_gain_over(self._model) < _CHANCE

    def slope(self, x: np.ndarray) -> float:
        """The slope of a straight line in place of its curve. `x` has a number for each trial."""
        return float(_LeastSquares([x[:, None], *self._others], self._y).weights[0])


def _effects(
    trials: Sequence[TrialRecord], y: np.ndarray, space: Mapping[str, Dimension]
) -> dict[str, _Effect]:
    """One for each parameter that varies, or none if the trials are too few for the model."""
    if len(trials) <= _FEWEST_SPARE_TRIALS:
        return {}
    for knots in (5, 4, 3):
        blocks = {name: _columns(name, each, trials, knots) for name, each in space.items()}
        blocks = {name: block for name, block in blocks.items() if np.ptp(block, axis=0).any()}
        coefficients = 1 + sum(block.shape[1] - 1 for block in blocks.values())
        if len(trials) >= 2 * coefficients:
            break
    if len(trials) < coefficients + _FEWEST_SPARE_TRIALS:
        return {}
    return {n: _Effect(own, [blocks[m] for m in blocks if m != n], y) for n, own in blocks.items()}


def _columns(
    name: str, dimension: Dimension, trials: Sequence[TrialRecord], knots: int
) -> np.ndarray:
    if dimension.numbers is None:
        found, codes = np.unique([category_of(t, name) for t in trials], return_inverse=True)
        if len(found) > _MOST_CATEGORIES:
            return np.ones((len(trials), 1))
        return np.eye(len(found))[codes]
    # A curve of straight pieces: each trial's weight is shared by the two knots beside it.
    knots = int(min(knots, count(dimension)))
    places = positions(dimension, [trial.params[name] for trial in trials]) * (knots - 1)
    return (1 - abs(places[:, None] - np.arange(knots))).clip(min=0)


def edges_and_irrelevant(evidence: Evidence) -> Iterator[Proposal]:
    """Of the edges, the parameter that matters most comes first."""
    places = evidence.ranking.percentiles(evidence.ranked)
    by_rank = _effects(evidence.ranked, places, evidence.space)
    for name in sorted(by_rank, key=lambda name: by_rank[name].chance):
        if count(evidence.space[name]) > 2:  # Of two values, one is always at an end.
            yield from _edge(evidence, name, by_rank[name])
    yield from _irrelevant(evidence, by_rank)


def _edge(evidence: Evidence, name: str, effect: _Effect) -> Iterator[Proposal]:
    dimension, best = evidence.space[name], evidence.best
    values = [trial.params[name] for trial in evidence.leaders]
    places = positions(dimension, values) - 0.5
    side = 1 if np.median(places) > 0 else -1
    # TPE spends its trials at the better end, and leaves too few to trace the slope.
    is_crowded = len(places) >= _FEWEST_IN_A_CROWD and np.mean(side * places > 0.38) >= 0.9
    is_better = effect.improves_towards(side) or (is_crowded and effect.chance < 5 * _CHANCE)
    if not is_better or (there := sum(side * places > 0)) < len(values) / 2:
        return
    allows = partial(_meets_constraints, evidence, name)
    if wider := extended(dimension, side, plain(best.params[name]), allows):
        which, further = ("top", "higher") if side > 0 else ("bottom", "lower")
        message = (
            f"`{evidence.ranking.metric}` still improves towards the {which} of `{name}`'s range, "
            f"{label(marks(dimension)[::side][-1])}, with {of_the_best(there, len(values))} "
            f"in that half, so try {further} values."
        )
        yield Proposal("edge", name, message, holding(wider, best, name))


def _meets_constraints(evidence: Evidence, name: str, value: float) -> bool:
    """Whether the best trial would with that value, by the trend of each constrained column."""
    for constraint in evidence.ranking.constraints:
        trials = [t for t in evidence.ranked if math.isfinite(constraint.value_in(t))]
        # The best trial comes first. Sizes grow as powers, which are straight lines in logarithms.
        x = np.array([*(trial.params[name] for trial in trials), value], float)
        y = np.array([constraint.value_in(trial) for trial in trials])
        is_power = x.min() > 0 and y.min() > 0
        x, y = (np.log(x), np.log(y)) if is_power else (x, y)
        if trend := _effects(trials, y, evidence.space).get(name):
            expected = y[0] + trend.slope(x[:-1]) * (x[-1] - x[0])
            if not constraint.allows(float(f"{np.exp(expected) if is_power else expected:.6g}")):
                return False
    return True


def _irrelevant(evidence: Evidence, by_rank: Mapping[str, _Effect]) -> Iterator[Proposal]:
    trials, best, space = evidence.completed, evidence.best, evidence.space
    scores = np.array([evidence.badness(trial) for trial in trials])
    # Where a search has closed in on the best point, ranks are mostly noise. Gaps to the best
    # score show that, on a scale that has a typical early trial at 0.5, and ends at 1.
    gaps = scores - scores.min()
    typical = np.median(gaps[np.argsort([trial.number for trial in trials])[:_EARLY_TRIALS]])
    by_score = _effects(trials, gaps / (gaps + typical + 1e-300), space)
    half = (len(trials) + 1) // 2
    among_good = _effects(trials[:half], scores[:half], space)
    for name in by_rank:
        effects = [model[name] for model in (by_rank, by_score) if name in model]
        if (
            all(effect.chance >= _CHANCE and not effect.interacts() for effect in effects)
            and any(effect.is_small() for effect in effects)  # To find none is not enough.
            and not _matters_at_the_top(name, evidence, among_good.get(name))
        ):
            message = (
                f"`{name}` made no clear difference to `{evidence.ranking.metric}` in "
                f"{len(evidence.ranked):,} trials, so fix it at {label(best.params[name])} "
                "and spend the trials on the other parameters."
            )
            yield Proposal("irrelevant", name, message, fixed(space[name], best, name))


def _matters_at_the_top(name: str, evidence: Evidence, among_good: _Effect | None) -> bool:
    """The wild scores of bad trials can drown what a parameter does to the good ones."""
    best, table = evidence.best, evidence.ranking.confirmation
    twins = [  # They differ from the best trial in nothing else.
        trial
        for trial in evidence.completed
        if [n for n in evidence.space if category_of(trial, n) != category_of(best, n)] == [name]
    ]
    is_tied = dict(zip(table.ranking, table.tied, strict=False)) if table else {}
    if not all(is_tied.get(trial.number, True) for trial in twins):
        return True
    cost = max((evidence.badness(trial) - evidence.badness(best) for trial in twins), default=0)
    if among_good:  # The better measure, where the trials are enough for it.
        cost = among_good.gaps.max() if among_good.chance < _CHANCE / 2 else 0
    return cost > _LARGEST_COST * abs(evidence.badness(best))
