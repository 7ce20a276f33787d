"""Findings about one parameter's values: they end too early, or make no difference."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from tpu_magic.advice.axes import Axis, Categories, Interval, Numbers
from tpu_magic.advice.findings import Finding, Proposal, of_the_best
from tpu_magic.advice.ranking import Ranking
from tpu_magic.advice.regression import Effects
from tpu_magic.explorer.labels import label

# In standard errors: how much an end must beat the middle of the range, and the knot beside it.
_OVER_THE_MIDDLE = 2.5
_OVER_ITS_NEIGHBOUR = 1.3
_CHANCE = 0.01
_FEWEST_IN_A_CROWD = 5
# On a scale from the best trial, 0, to the worst, 1: the most that an irrelevant parameter may do.
_LARGEST_SHIFT = 0.2


def edges(ranking: Ranking, axes: Mapping[str, Axis], effects: Effects) -> Iterator[Proposal]:
    for name in effects.names:
        axis = axes[name]
        # Of two values, one is always at an end.
        if isinstance(axis, Categories) or axis.size < 3:
            continue
        places = axis.positions(np.array([t.params[name] for t in ranking.leaders], float))
        for side in (1, -1):
            # TPE spends its trials at the better end, and leaves too few to trace the slope.
            is_crowded = (
                len(places) >= _FEWEST_IN_A_CROWD
                and np.mean(side * (places - 0.5) > 0.38) >= 0.9
                and effects.chance_of_no_effect(name) < 5 * _CHANCE
            )
            is_better = is_crowded or _improves_towards(side, name, effects)
            if is_better and (found := _edge(ranking, name, axis, side)):
                yield found


def _improves_towards(side: int, name: str, effects: Effects) -> bool:
    knots = effects.columns_of(name)[::side]
    gaps = [effects.model.difference(knot, knots[-1]) for knot in knots[:-1]]
    leads = [gap / error for gap, error in gaps]
    middle = (len(knots) - 1) // 2
    return min(leads) > 0 and leads[middle] > _OVER_THE_MIDDLE and leads[-1] > _OVER_ITS_NEIGHBOUR


def _edge(ranking: Ranking, name: str, axis: Numbers | Interval, side: int) -> Proposal | None:
    values = sorted((trial.params[name] for trial in ranking.leaders), reverse=side < 0)
    typical = values[len(values) // 2]
    if side * (axis.positions(np.array([typical], float))[0] - 0.5) <= 0:
        return None
    wider = axis.extended(side, keeping=ranking.leaders[0].params[name])
    if wider is None:
        return None
    end, which, further = (
        (axis.high, "top", "higher") if side > 0 else (axis.low, "bottom", "lower")
    )
    count = sum(side * value >= side * typical for value in values)
    where = "there" if typical == end else f"at {typical:.3g} or {further}"
    message = (
        f"`{ranking.metric}` still improves towards the {which} of `{name}`'s range, {label(end)}, "
        f"with {of_the_best(count, len(values))} {where}, so try {further} values."
    )
    return Proposal(Finding("edge", name, message), {name: wider})


def irrelevant(ranking: Ranking, axes: Mapping[str, Axis], effects: Effects) -> Iterator[Proposal]:
    # Where a search has closed in on the best point, ranks are mostly noise. Scores show that.
    by_score = Effects(ranking.completed, ranking.shortfalls(), axes)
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
        value = ranking.leaders[0].params[name]
        message = (
            f"`{name}` made no clear difference to `{ranking.metric}` in {len(ranking.ranked):,} "
            f"trials, so fix it at {label(value)} and spend the trials on the other parameters."
        )
        yield Proposal(Finding("irrelevant", name, message), {name: [value]})


def _largest_shift(name: str, effects: Effects) -> float:
    """The most that going from one value to another can plausibly do, for a typical pair."""
    pairs = [effects.model.difference(*pair) for pair in combinations(effects.columns_of(name), 2)]
    reach = effects.model.reach()
    return float(np.median([abs(gap) + reach * error for gap, error in pairs]))
