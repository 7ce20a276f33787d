"""Findings about the parts of the space in which trials fail or diverge."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from tpu_magic.advice.evidence import Evidence
from tpu_magic.advice.proposals import Proposal, amount, value_text
from tpu_magic.advice.values import category_of, count, cut, holding, positions, roundest, without
from tpu_magic.common.interval import Interval
from tpu_magic.explorer import Finding
from tpu_magic.explorer.labels import one_line
from tpu_magic.search.dimensions import Dimension, as_python
from tpu_magic.storage import TrialRecord

_MOST_REGIONS = 3
_MOST_VALUES = 30
_MOST_LIMITS = 100
_CHANCE = 0.02  # For a whole scan, that failures at random look like a region.
# Shares of broken trials: the least that makes a region, and what needs no second condition.
_OFTEN, _MOSTLY = 0.25, 0.75
_FEWEST_IN_A_DICT = 3
_LONGEST_ERROR = 120


@dataclass(frozen=True)
class _Condition:
    name: str
    side: int  # 1 for a value or more, -1 for a value or less, 0 for just some values.
    inside: np.ndarray  # For each trial, whether it meets the condition.
    rivals: int = 1  # Among how many conditions like it it was picked for its failures.


def broken_dict(evidence: Evidence, scope: str) -> Finding | None:
    """The finding for a dict of `params` whose trials all broke. `scope` names the dict."""
    size = math.prod(each.size or math.inf for each in evidence.space.values())
    trials = evidence.trials
    if len(trials) < min(_FEWEST_IN_A_DICT, size) or not all(map(evidence.is_broken, trials)):
        return None
    facts = _facts(evidence, trials, scope)
    return Finding("diverged", None, f"{facts}, so {_mend(trials)}leave that dict out.")


def broken_regions(evidence: Evidence, scope: str) -> Iterator[Proposal]:
    """Regions of broken trials. Each is one condition, or two where one says too little."""
    broken = np.array([evidence.is_broken(trial) for trial in evidence.trials], bool)
    if not broken.any():
        return
    conditions = [c for name in evidence.space for c in _conditions(name, evidence, broken)]
    failed = np.array([trial.status == "failed" for trial in evidence.trials])
    errors = np.array([trial.error for trial in evidence.trials], object)
    unexplained = np.ones(len(broken), bool)
    for _ in range(_MOST_REGIONS):
        # Beside the trials that broke for another cause, a region can look like chance, or get
        # the blame for them. So each cause is looked at alone, before all of them together.
        common = Counter(errors[failed & unexplained]).most_common(_MOST_REGIONS)
        for cause in [failed, *(failed & (errors == each) for each, _ in common), ~failed, broken]:
            if region := _region(conditions, broken, unexplained & (~broken | cause), failed):
                break
        else:
            return
        inside = np.all([condition.inside for condition in region], axis=0)
        blames_errors = (failed & cause & unexplained & inside).any()
        yield _proposal(evidence, region, inside if blames_errors else inside & ~failed, scope)
        unexplained &= ~inside


def _region(
    conditions: Sequence[_Condition], broken: np.ndarray, among: np.ndarray, failed: np.ndarray
) -> list[_Condition] | None:
    """Where the broken trials gather, if that is no chance."""
    first, chance = _sharpest(conditions, broken, among)
    if first is None:
        return None
    varying = len({condition.name for condition in conditions})
    region, inside = [first], first.inside & among
    if broken[inside].mean() < _MOSTLY:
        others = [condition for condition in conditions if condition.name != first.name]
        second, second_chance = _sharpest(others, broken, inside)
        if second is not None and second_chance < _CHANCE * 2:
            region, inside = [first, second], inside & second.inside
            chance = _chance(inside, broken, among) * varying
    # Too high a rate diverges, so at the end of a range even one such trial is evidence.
    is_cliff = first.side != 0 and not failed[inside].any()
    is_repeated = len(region) == 1 and inside.sum() > 1
    is_exact = np.array_equal(inside, broken & among) and (is_cliff or is_repeated)
    is_clear = chance * varying < _CHANCE and broken[inside].mean() >= _OFTEN
    return region if is_clear or is_exact else None


def _conditions(name: str, evidence: Evidence, broken: np.ndarray) -> Iterator[_Condition]:
    line = evidence.space[name].numbers
    values = [as_python(t.params[name]) if line else category_of(t, name) for t in evidence.trials]
    distinct, codes = np.unique(np.array(values, object), return_inverse=True)
    if len(distinct) < 2:
        return
    suspects = np.unique(codes[broken]).tolist()
    if line:
        for code in sorted({*suspects[:: -(-len(suspects) // _MOST_LIMITS)], suspects[-1]}):
            yield _Condition(name, 1, codes >= code)
            yield _Condition(name, -1, codes <= code)
    if isinstance(line, Interval):
        return
    tries, breaks = np.bincount(codes), np.bincount(codes, broken)
    for code in sorted(suspects, key=lambda code: -breaks[code])[:_MOST_VALUES]:
        yield _Condition(name, 0, codes == code)
    # Beside the failures of a second misspelt value, those of the first look like chance.
    hopeless = np.flatnonzero((breaks == tries) & (tries > 1))
    if 1 < len(hopeless) <= _MOST_VALUES:
        yield _Condition(name, 0, np.isin(codes, hopeless), math.comb(len(tries), len(hopeless)))


def _sharpest(
    conditions: Sequence[_Condition], broken: np.ndarray, among: np.ndarray
) -> tuple[_Condition | None, float]:
    """The condition that holds the broken trials least likely by chance, and that chance."""
    chances = [each.rivals * _chance(each.inside & among, broken, among) for each in conditions]
    if not chances or min(chances) > 0.5:
        return None, 1.0
    return conditions[int(np.argmin(chances))], min(chances)


def _chance(inside: np.ndarray, broken: np.ndarray, among: np.ndarray) -> float:
    """The chance of exactly so many broken trials inside, at random. 1 if they are few."""
    masks = among, broken & among, inside, broken & inside
    rows, bad, drawn, hits = (int(np.count_nonzero(mask)) for mask in masks)
    if hits * rows <= bad * drawn:
        return 1.0
    ways = _log_choose(bad, hits) + _log_choose(rows - bad, drawn - hits)
    return math.exp(ways - _log_choose(rows, drawn))


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _proposal(
    evidence: Evidence, region: Sequence[_Condition], counted: np.ndarray, scope: str
) -> Proposal:
    """`counted` marks the region's trials, or only those that raised no error."""
    members = list(compress(evidence.trials, counted))
    is_whole = np.array_equal(counted, np.all([each.inside for each in region], axis=0))
    words, removals = zip(*(_described(each, evidence) for each in region), strict=True)
    where = f"{scope} with {' and '.join(words)}{'' if is_whole else ' that raised no error'}"
    facts = _facts(evidence, members, where)

    best = evidence.best
    row = next(row for row, trial in enumerate(evidence.trials) if trial is best)
    avoidable = next((n for n, condition in enumerate(region) if not condition.inside[row]), None)
    whose = "the" if best is evidence.winner else "that dict's"
    if avoidable is None:
        message = f"{facts}, and {whose} best trial is among them, so check it with `repeats=3`."
        return Proposal(Finding("diverged", region[0].name, message))
    name, removal = region[avoidable].name, removals[avoidable]
    cure = f"{_mend(members)}leave that region out"
    if not _mend(members) and _borders(region[avoidable], evidence):
        value = value_text(best.params[name], 3)
        facts += f", and {whose} best trial is right beside that at {value}"
        cure = "stay short of it, or try gradient clipping or a warm-up to get further"
    finding = Finding("diverged", name, f"{facts}, so {cure}.")
    return Proposal(finding, lambda dimension: holding(removal(dimension), best, name))


def _described(
    condition: _Condition, evidence: Evidence
) -> tuple[str, Callable[[Dimension], Dimension]]:
    """The condition in words, and the change that leaves out what they say."""
    name, side = condition.name, condition.side
    examples = {category_of(t, name): t for t in compress(evidence.trials, condition.inside)}
    values = [as_python(trial.params[name]) for trial in examples.values()]
    if not side:
        words = f"`{name}` = {' or '.join(map(value_text, values))}"
        return words, partial(without, trials=list(examples.values()), name=name)
    others = [as_python(t.params[name]) for t in compress(evidence.trials, ~condition.inside)]
    limit, nearest = (min(values), max(others)) if side > 0 else (max(values), min(others))
    dimension = evidence.space[name]
    if count(dimension) == math.inf:
        limit = roundest(limit, nearest)
    is_last = set(values) == {limit} and positions(dimension, [limit])[0] == (side > 0)
    words = f"`{name}` {'=' if is_last else '≥' if side > 0 else '≤'} {value_text(limit, 15)}"
    return words, partial(cut, side=side, limit=limit, nearest=nearest)


def _facts(evidence: Evidence, members: Sequence[TrialRecord], where: str) -> str:
    """Such as "All 4 trials with `rate` = 1 diverged"."""
    broken = list(filter(evidence.is_broken, members))
    failed = [trial for trial in broken if trial.status == "failed"]
    ended = [trial for trial in broken if trial.status != "failed"]
    fates = ["failed"] if failed else []
    if any(map(evidence.has_diverged, ended)):
        fates.append("diverged")
    elif ended:
        metric = evidence.ranking.metric
        typical = statistics.median_low(trial.metrics[metric] for trial in ended)
        fates.append(f"ended far off, with `{metric}` near {amount(typical)}")
    errors = [trial.error for trial in failed if trial.error]
    error = f" ({one_line(statistics.mode(errors), _LONGEST_ERROR)})" if errors else ""
    share = f"{len(broken):,} of the {len(members):,} trials"
    if len(broken) == len(members):
        share = {1: "The one trial", 2: "Both trials"}.get(
            len(broken), f"All {len(broken):,} trials"
        )
    return f"{share}{where} {' or '.join(fates)}{error}"


def _mend(members: Sequence[TrialRecord]) -> str:
    return "mend the error or " if any(trial.status == "failed" for trial in members) else ""


def _borders(condition: _Condition, evidence: Evidence) -> bool:
    """Whether the best trial lies next to the values that meet the condition."""
    if not condition.side:
        return False
    name, dimension = condition.name, evidence.space[condition.name]
    trials = [evidence.best, *compress(evidence.trials, condition.inside)]
    places = positions(dimension, [trial.params[name] for trial in trials])
    gap = abs(places[1:] - places[0]).min()
    return bool(gap <= max(0.1, 1 / max(count(dimension) - 1, 1)) + 1e-9)
