"""Findings about the parts of the space in which trials fail or diverge."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_magic.advice.axes import Axis, Categories, Numbers
from tpu_magic.advice.findings import Finding, Proposal
from tpu_magic.advice.ranking import Ranking, is_broken
from tpu_magic.advice.regression import category_of
from tpu_magic.explorer.labels import label
from tpu_magic.storage import TrialRecord

_MOST_REGIONS = 3
_MOST_CATEGORIES = 30
_CHANCE = 0.02  # For a whole scan, that failures at random look like a region.
# Shares of broken trials: the least that makes a region, and what needs no second condition.
_OFTEN, _MOSTLY = 0.25, 0.75


@dataclass(frozen=True)
class _Condition:
    name: str
    value: Any
    side: int  # 1 for this value or more, -1 for this value or less, 0 for just this value.
    inside: np.ndarray  # For each trial, whether it meets the condition.


def broken_regions(ranking: Ranking, axes: Mapping[str, Axis]) -> Iterator[Proposal]:
    """Each is one condition on a parameter, or two where one says too little."""
    trials = ranking.trials
    broken = np.array([is_broken(trial) for trial in trials], bool)
    if not broken.any() or not ranking.leaders:
        return
    conditions = [c for name, axis in axes.items() for c in _conditions(name, axis, trials, broken)]
    unexplained = np.ones(len(trials), bool)
    for _ in range(_MOST_REGIONS):
        first, chance = _sharpest(conditions, broken, unexplained)
        if first is None:
            return
        region, inside = [first], first.inside & unexplained
        if broken[inside].mean() < _MOSTLY:
            others = [condition for condition in conditions if condition.name != first.name]
            second, second_chance = _sharpest(others, broken, inside)
            if second is not None and second_chance < _CHANCE * 2:
                region, inside = [first, second], inside & second.inside
                chance = _chance(inside, broken, unexplained) * len(axes)
        members = [trial for trial, is_in in zip(trials, inside, strict=True) if is_in]
        # Too high a rate diverges, so at the end of a range even one such trial is evidence.
        is_cliff = (
            first.side != 0
            and np.array_equal(inside, broken & unexplained)
            and all(trial.status != "failed" for trial in members)
        )
        is_clear = chance * len(axes) < _CHANCE and broken[inside].mean() >= _OFTEN
        if not (is_clear or is_cliff):
            return
        yield _proposal(ranking, axes, region, members)
        unexplained &= ~inside


def _conditions(
    name: str, axis: Axis, trials: Sequence[TrialRecord], broken: np.ndarray
) -> Iterator[_Condition]:
    given = [trial.params[name] for trial in trials]
    if isinstance(axis, Categories):
        categories = np.array([category_of(trial, name) for trial in trials])
        examples = {categories[row]: given[row] for row in np.flatnonzero(broken)}
        for category in list(examples)[:_MOST_CATEGORIES]:
            yield _Condition(name, examples[category], 0, categories == category)
        return
    numbers = np.array(given, float)
    limits = sorted({given[row] for row in np.flatnonzero(broken)})
    for limit in {*limits[:: -(-len(limits) // 100)], limits[-1]}:
        yield _Condition(name, limit, 1, numbers >= limit)
        yield _Condition(name, limit, -1, numbers <= limit)
        if isinstance(axis, Numbers):
            yield _Condition(name, limit, 0, numbers == limit)


def _sharpest(
    conditions: Sequence[_Condition], broken: np.ndarray, among: np.ndarray
) -> tuple[_Condition | None, float]:
    """The condition that holds the broken trials least likely by chance, and that chance."""
    chances = [_chance(condition.inside & among, broken, among) for condition in conditions]
    if not chances or min(chances) > 0.5:
        return None, 1.0
    return conditions[int(np.argmin(chances))], min(chances)


def _chance(inside: np.ndarray, broken: np.ndarray, among: np.ndarray) -> float:
    """Of exactly so many broken trials inside, were they spread at random. 1 if they are few."""
    masks = among, broken & among, inside, broken & inside
    rows, bad, drawn, hits = (int(np.count_nonzero(mask)) for mask in masks)
    if hits * rows <= bad * drawn:
        return 1.0
    ways = _log_choose(bad, hits) + _log_choose(rows - bad, drawn - hits)
    return math.exp(ways - _log_choose(rows, drawn))


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _proposal(
    ranking: Ranking,
    axes: Mapping[str, Axis],
    region: Sequence[_Condition],
    members: Sequence[TrialRecord],
) -> Proposal:
    broken = [trial for trial in members if is_broken(trial)]
    failed = [trial for trial in broken if trial.status == "failed"]
    fate = "diverged" if not failed else "failed" if failed == broken else "failed or diverged"
    if failed and failed[0].error:
        fate += f" ({failed[0].error.partition(':')[0]})"
    share = f"{len(broken):,} of the {len(members):,} trials"
    if len(broken) == len(members):
        share = {1: "The one trial", 2: "Both trials"}.get(
            len(broken), f"All {len(broken):,} trials"
        )
    where = " and ".join(_words(condition, axes[condition.name]) for condition in region)
    evidence = f"{share} with {where} {fate}"

    best = ranking.leaders[0]
    row = next(row for row, trial in enumerate(ranking.trials) if trial is best)
    avoidable = next((condition for condition in region if not condition.inside[row]), None)
    if avoidable is None:
        message = f"{evidence}, and the best trial is among them, so check it with `repeats=3`."
        return Proposal(Finding("diverged", region[0].name, message))
    name, axis = avoidable.name, axes[avoidable.name]
    cure = "mend the error or leave that region out" if failed else "leave that region out"
    if not failed and _borders(best.params[name], avoidable, axis):
        evidence += f", and the best trial is right beside that at {best.params[name]:.3g}"
        cure = "stay short of it, or try gradient clipping or a warm-up to get further"
    message = f"{evidence}, so {cure}."
    return Proposal(Finding("diverged", name, message), {name: _without(avoidable, axis)})


def _borders(value: Any, condition: _Condition, axis: Axis) -> bool:
    if isinstance(axis, Categories) or not condition.side:
        return False
    here, there = axis.positions(np.array([value, condition.value], float))
    return bool(abs(here - there) <= max(0.1, 1 / max(axis.size - 1, 1)) + 1e-9)


def _without(condition: _Condition, axis: Axis) -> Any:
    if isinstance(axis, Categories):
        return axis.without(condition.value)
    if isinstance(axis, Numbers) and not condition.side:
        return [value for value in axis.values if value != condition.value]
    return axis.cut(condition.side, condition.value)


def _words(condition: _Condition, axis: Axis) -> str:
    value, side = condition.value, condition.side
    if isinstance(axis, Categories) or not side or value == (axis.high if side > 0 else axis.low):
        return f"`{condition.name}` = {label(value)}"
    text = label(value) if isinstance(axis, Numbers) or isinstance(value, int) else f"{value:.3g}"
    return f"`{condition.name}` {'≥' if side > 0 else '≤'} {text}"
