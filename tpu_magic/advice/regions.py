"""Findings about the parts of the space in which trials fail or diverge."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from tpu_magic.advice.evidence import Evidence, Proposal
from tpu_magic.advice.values import category_of, count, cut, holding, roundest, without
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import counted
from tpu_magic.explorer import Finding
from tpu_magic.explorer.labels import label, one_line, plain
from tpu_magic.search.space import Dimension
from tpu_magic.storage import TrialRecord

_MOST_REGIONS = 3  # For each cause.
_MOST_VALUES = 30
_MOST_LIMITS = 100
_CHANCE = 0.02  # For a whole scan, that failures at random look like a region.
# Shares of broken trials: the least that makes a region, and what needs no second condition.
_OFTEN, _MOSTLY = 0.25, 0.75
_FEWEST_IN_A_DICT = 3
_LONGEST_ERROR = 120


class _Condition(NamedTuple):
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
    return Finding("diverged", None, _message(evidence, trials, scope, "leave that dict out"))


def broken_regions(evidence: Evidence, scope: str) -> Iterator[Proposal]:
    """Regions of broken trials. Each is one condition, or two where one says too little."""
    broken = np.array([evidence.is_broken(trial) for trial in evidence.trials])
    failed = np.array([trial.status == "failed" for trial in evidence.trials])
    if not broken.any():
        return
    conditions = [c for name in evidence.space for c in _conditions(name, evidence, broken)]
    space, unexplained = dict(evidence.space), np.ones(len(broken), bool)
    # Beside the trials that broke for the other cause, a region can look like chance, or get the
    # blame for them. So errors and divergence are looked at apart.
    for are_errors in (True, False):
        for _ in range(_MOST_REGIONS):
            among = unexplained & (~broken | (failed == are_errors))
            if not (region := _region(conditions, broken, among, are_errors=are_errors)):
                break
            inside = np.all([condition.inside for condition in region], axis=0)
            unexplained &= ~inside
            where = f"{scope} with {' and '.join(_words(each, evidence) for each in region)}"
            if not are_errors and (inside & failed).any():
                inside, where = inside & ~failed, f"{where} that raised no error"
            members = list(compress(evidence.trials, inside))
            row = [trial.number for trial in evidence.trials].index(evidence.best.number)
            if avoidable := [condition for condition in region if not condition.inside[row]]:
                name, cure = avoidable[0].name, "leave that region out"
                space[name] = _leaving_out(avoidable[0], space[name], evidence)
            else:
                name, cure = region[0].name, "check the best trial among them with `repeats=3`"
            message = _message(evidence, members, where, cure)
            yield Proposal("diverged", name, message, space[name] if avoidable else None)


def _region(
    conditions: Sequence[_Condition], broken: np.ndarray, among: np.ndarray, *, are_errors: bool
) -> list[_Condition]:
    """Where the broken trials gather, if that is no chance."""
    first, chance = _sharpest(conditions, broken, among)
    if first is None:
        return []
    varying = len({condition.name for condition in conditions})
    region, inside = [first], first.inside & among
    if broken[inside].mean() < _MOSTLY:
        others = [condition for condition in conditions if condition.name != first.name]
        second, second_chance = _sharpest(others, broken, inside)
        if second is not None and second_chance < _CHANCE * 2:
            region, inside = [first, second], inside & second.inside
            chance = _sharpest([first._replace(inside=inside)], broken, among)[1] * varying
    # Too high a rate diverges, so at the end of a range even one such trial is evidence.
    is_cliff = first.side != 0 and not are_errors
    is_repeated = len(region) == 1 and inside.sum() > 1
    is_exact = np.array_equal(inside, broken & among) and (is_cliff or is_repeated)
    is_clear = chance * varying < _CHANCE and broken[inside].mean() >= _OFTEN
    return region if is_clear or is_exact else []


def _conditions(name: str, evidence: Evidence, broken: np.ndarray) -> Iterator[_Condition]:
    line = evidence.space[name].numbers
    values = [plain(t.params[name]) if line else category_of(t, name) for t in evidence.trials]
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
    """The condition that holds its broken trials least likely by chance, and that chance."""
    from scipy.stats import hypergeom

    if not conditions or not broken[among].any():
        return None, 1.0
    inside, bad = np.array([each.inside[among] for each in conditions]), broken[among]
    drawn, hits = inside.sum(axis=1), (inside & bad).sum(axis=1)
    chances = hypergeom.pmf(hits, len(bad), bad.sum(), drawn)
    chances *= [float(each.rivals) for each in conditions]
    chances[hits * len(bad) <= bad.sum() * drawn] = 1  # No more broke there than elsewhere.
    return conditions[chances.argmin()] if chances.min() <= 0.5 else None, chances.min()


def _border(condition: _Condition, evidence: Evidence) -> tuple[float, float]:
    """For a condition with a side: the number at which it starts, and the last one before that."""
    name, side = condition.name, condition.side
    values = np.array([side * plain(trial.params[name]) for trial in evidence.trials], object)
    limit, nearest = side * values[condition.inside].min(), side * values[~condition.inside].max()
    return roundest(limit, nearest) if count(evidence.space[name]) == math.inf else limit, nearest


def _words(condition: _Condition, evidence: Evidence) -> str:
    name, side = condition.name, condition.side
    if side:
        limit, _ = _border(condition, evidence)
        return f"`{name}` {'≥' if side > 0 else '≤'} {label(limit, 15)}"
    texts = (label(t.params[name]) for t in compress(evidence.trials, condition.inside))
    return f"`{name}` = {' or '.join(dict.fromkeys(texts))}"


def _leaving_out(condition: _Condition, dimension: Dimension, evidence: Evidence) -> Dimension:
    if condition.side:
        rest = cut(dimension, condition.side, *_border(condition, evidence))
    else:
        rest = without(dimension, list(compress(evidence.trials, condition.inside)), condition.name)
    return holding(rest, evidence.best, condition.name)


def _message(evidence: Evidence, members: Sequence[TrialRecord], where: str, cure: str) -> str:
    """Such as "4 of 5 trials with `rate` ≥ 1 diverged, so leave that region out"."""
    broken = list(filter(evidence.is_broken, members))
    facts = f"{len(broken):,} of {counted(len(members), 'trial')}{where}"
    errors = [trial.error or "" for trial in broken if trial.status == "failed"]
    if not errors:
        return f"{facts} diverged, so {cure}, or try gradient clipping or a warm-up."
    fate = "failed" if len(errors) == len(broken) else "diverged or failed"
    error = one_line(statistics.mode(errors), _LONGEST_ERROR)
    return f"{facts} {fate} ({error}), so mend the error or {cure}."
