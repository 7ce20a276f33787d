"""Findings about one parameter's values: they end too early, or make no difference."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from tpu_magic.advice.evidence import Evidence
from tpu_magic.advice.proposals import Proposal, of_the_best, value_text
from tpu_magic.advice.regression import Effects
from tpu_magic.advice.values import category_of, count, ends, extended, fixed, holding, positions
from tpu_magic.explorer import Finding
from tpu_magic.search.dimensions import as_python

# In standard errors: how much an end must beat the middle of the range, and the knot beside it.
_OVER_THE_MIDDLE = 2.5
_OVER_ITS_NEIGHBOUR = 1.3
_CHANCE = 0.01
_FEWEST_IN_A_CROWD = 5
# On a scale from the best trial, 0, to the worst, 1: the most that an irrelevant parameter may do.
_LARGEST_SHIFT = 0.2
_LARGEST_COST = 0.03  # The same, as a share of the best score.


def edges(evidence: Evidence, effects: Effects) -> Iterator[Proposal]:
    """The parameter that matters most comes first."""
    for name in sorted(effects.names, key=effects.chance_of_no_effect):
        dimension = evidence.space[name]
        # Of two values, one is always at an end.
        if count(dimension) < 3:
            continue
        places = positions(dimension, [trial.params[name] for trial in evidence.leaders])
        for side in (1, -1):
            # TPE spends its trials at the better end, and leaves too few to trace the slope.
            is_crowded = (
                len(places) >= _FEWEST_IN_A_CROWD
                and np.mean(side * (places - 0.5) > 0.38) >= 0.9
                and effects.chance_of_no_effect(name) < 5 * _CHANCE
            )
            is_better = is_crowded or _improves_towards(side, name, effects)
            if is_better and (found := _edge(evidence, name, side)):
                yield found


def _improves_towards(side: int, name: str, effects: Effects) -> bool:
    knots = effects.columns_of(name)[::side]
    gaps = [effects.model.difference(knot, knots[-1]) for knot in knots[:-1]]
    leads = [gap / error for gap, error in gaps]
    middle = (len(knots) - 1) // 2
    return min(leads) > 0 and leads[middle] > _OVER_THE_MIDDLE and leads[-1] > _OVER_ITS_NEIGHBOUR


def _edge(evidence: Evidence, name: str, side: int) -> Proposal | None:
    dimension, best = evidence.space[name], evidence.best
    values = sorted((trial.params[name] for trial in evidence.leaders), reverse=side < 0)
    typical = values[len(values) // 2]
    if side * (positions(dimension, [typical])[0] - 0.5) <= 0:
        return None
    allows = partial(_meets_constraints, evidence, name)
    wider = extended(dimension, side, as_python(best.params[name]), allows)
    if wider is None:
        return None
    end = ends(dimension)[side > 0]
    which, further = ("top", "higher") if side > 0 else ("bottom", "lower")
    there = sum(side * value >= side * typical for value in values)
    where = "there" if typical == end else f"at {value_text(typical, 3)} or {further}"
    message = (
        f"`{evidence.ranking.metric}` still improves towards the {which} of `{name}`'s range, "
        f"{value_text(end)}, with {of_the_best(there, len(values))} {where}, so try {further} "
        "values."
    )
    return Proposal(Finding("edge", name, message), lambda _: holding(wider, best, name))


def _meets_constraints(evidence: Evidence, name: str, value: float) -> bool:
    """Whether the best trial would with that value, by the trend of each constrained column."""
    for constraint in evidence.ranking.constraints:
        trials = [t for t in evidence.ranked if math.isfinite(constraint.value_in(t))]
        # The best trial comes first. Sizes grow as powers, which are straight lines in logarithms.
        x = np.array([*(trial.params[name] for trial in trials), value], float)
        y = np.array([constraint.value_in(trial) for trial in trials])
        is_power = x.min() > 0 and y.min() > 0
        x, y = (np.log(x), np.log(y)) if is_power else (x, y)
        trend = Effects(trials, y, evidence.space)
        if name in trend.names:
            expected = y[0] + trend.slope(name, x[:-1]) * (x[-1] - x[0])
            if not constraint.allows(float(f"{np.exp(expected) if is_power else expected:.6g}")):
                return False
    return True


def irrelevant(evidence: Evidence, effects: Effects) -> Iterator[Proposal]:
    # Where a search has closed in on the best point, ranks are mostly noise. Scores show that.
    by_score = Effects(evidence.completed, evidence.shortfalls(), evidence.space)
    good = evidence.completed[: (len(evidence.completed) + 1) // 2]
    among_good = Effects(good, np.array(list(map(evidence.badness, good))), evidence.space)
    for name in effects.names:
        models = [model for model in (effects, by_score) if name in model.names]
        if any(model.chance_of_no_effect(name) < _CHANCE for model in models):
            continue
        # Finding no effect is not enough: the trials must also rule out a large one.
        is_small = any(
            _largest_shift(name, model) < _LARGEST_SHIFT and model.can_rule_out()
            for model in models
        )
        if not is_small or any(model.chance_of_no_interaction(name) < _CHANCE for model in models):
            continue
        if _matters_at_the_top(name, evidence, among_good):
            continue
        value = value_text(evidence.best.params[name])
        message = (
            f"`{name}` made no clear difference to `{evidence.ranking.metric}` in "
            f"{len(evidence.ranked):,} trials, so fix it at {value} and spend the trials on the "
            "other parameters."
        )
        change = partial(fixed, trial=evidence.best, name=name)
        yield Proposal(Finding("irrelevant", name, message), change)


def _matters_at_the_top(name: str, evidence: Evidence, among_good: Effects) -> bool:
    """The wild scores of bad trials can drown what a parameter does to the good ones."""
    best, table = evidence.best, evidence.ranking.confirmation
    twins = [  # They differ from the best trial in nothing else.
        trial
        for trial in evidence.completed
        if trial.keys.keys() == best.keys.keys()
        and [n for n in best.keys if category_of(trial, n) != category_of(best, n)] == [name]
    ]
    if table and not all(
        tied
        for number, tied in zip(table.ranking, table.tied, strict=False)
        if any(trial.number == number for trial in twins)
    ):
        return True
    costs = [evidence.badness(trial) - evidence.badness(best) for trial in twins]
    if name in among_good.names:  # The better measure, where the trials are enough for it.
        if among_good.chance_of_no_effect(name) >= _CHANCE / 2:
            return False
        costs = [np.ptp(among_good.model.weights[among_good.columns_of(name)])]
    return bool(max(costs, default=0) > _LARGEST_COST * abs(evidence.badness(best)))


def _largest_shift(name: str, effects: Effects) -> float:
    """The most that going from one value to another can plausibly do, for a typical pair."""
    pairs = [effects.model.difference(*pair) for pair in combinations(effects.columns_of(name), 2)]
    reach = effects.model.reach()
    return float(np.median([abs(gap) + reach * error for gap, error in pairs]))
