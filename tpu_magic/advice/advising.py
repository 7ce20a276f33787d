"""All findings of a scan, and the `params` that follows them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tpu_magic.advice.effects import edges_and_irrelevant
from tpu_magic.advice.evidence import Evidence, Proposal, ceiling_of
from tpu_magic.advice.learning import close_race, learning_curves
from tpu_magic.advice.regions import broken_dict, broken_regions
from tpu_magic.advice.values import dimensions_of, holding, holds
from tpu_magic.common.notices import listed
from tpu_magic.explorer import Advice, Finding
from tpu_magic.explorer.labels import is_quantity
from tpu_magic.search.space import Dimension
from tpu_magic.storage import Ranking, TrialRecord
from tpu_magic.storage.trials import never_read

_FEWEST_TRIALS = 8
_MOST_SHOWN_APART = 2
_MOST_NAMED = 20


def advise(
    trials: Sequence[TrialRecord],
    params: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    ranking: Ranking,
) -> Advice:
    """The findings and the next `params`. Optuna's distributions are lists and `Interval`s."""
    branches = [dict(branch) for branch in ([params] if isinstance(params, Mapping) else params)]
    findings: list[Finding] = []
    if contenders := ranking.contenders(trials):
        _admit(contenders[0], branches)
        if len(trials) >= _FEWEST_TRIALS:
            scan = Evidence(trials, ranking, contenders[0], ceiling_of(trials, ranking))
            findings = _revise(branches, scan) + close_race(scan)
    return Advice(findings, branches[0] if isinstance(params, Mapping) else branches)


def condensed(advice: Advice) -> Advice:
    """The advice for the screen, where many irrelevant parameters share one finding."""
    names = [f"`{each.parameter}`" for each in advice.findings if each.kind == "irrelevant"]
    if len(names) <= _MOST_SHOWN_APART:
        return advice
    if len(names) > _MOST_NAMED + 1:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    message = (
        f"{listed(names)} made no clear difference, so fix each at the best trial's value and "
        "spend the trials on the other parameters."
    )
    others = [finding for finding in advice.findings if finding.kind != "irrelevant"]
    return replace(advice, findings=[*others, Finding("irrelevant", None, message)])


def _admit(winner: TrialRecord, branches: Sequence[dict[str, Any]]) -> None:
    """A winner that came from `start_with` may lie off the grid. It joins the nearest dict."""
    spaces = list(map(dimensions_of, branches))
    home = _home_of(winner, spaces)
    for name, dimension in spaces[home].items():
        if name in winner.params and not holds(dimension, winner, name):
            branches[home][name] = holding(dimension, winner, name).values


def _revise(branches: list[dict[str, Any]], scan: Evidence) -> list[Finding]:
    """Change or drop each dict of `params` as its own trials suggest, and say why."""
    findings: list[Finding] = []
    spaces = list(map(dimensions_of, branches))
    homes = [_home_of(trial, spaces) for trial in scan.trials]
    kept, unread = [], never_read(scan.trials)
    for number, (branch, space) in enumerate(zip(branches, spaces, strict=True)):
        trials = [t for t, home in zip(scan.trials, homes, strict=True) if home == number]
        # A KerasTuner's trials differ in their names: `units_1` comes only with a second layer.
        shared = [name for name in space if all(name in trial.params for trial in trials)]
        read = {name: space[name] for name in shared if name not in unread}
        own = replace(scan, trials=[t for t in trials if _is_plottable(t, read)], space=read)
        scope = f" of `params[{number}]`" if len(branches) > 1 else ""
        if own.ranked:
            for kind, name, message, dimension in _proposals(own, scope):
                findings.append(Finding(kind, name, message))
                if name and dimension:
                    branch[name] = dimension.values
        elif scope and (finding := broken_dict(own, scope)):
            findings.append(finding)
            continue
        kept.append(branch)
    branches[:] = kept or branches
    return findings


def _proposals(evidence: Evidence, scope: str) -> list[Proposal]:
    proposals = list(broken_regions(evidence, scope))
    # Refining a dict that lost would spend the reader's attention for nothing.
    if evidence.best is evidence.winner and len(evidence.trials) >= _FEWEST_TRIALS:
        for proposal in (*learning_curves(evidence), *edges_and_irrelevant(evidence)):
            # A second one for a parameter could bring back what the first left out.
            if all(proposal.parameter != other.parameter for other in proposals):
                proposals.append(proposal)
    return proposals


def _home_of(trial: TrialRecord, spaces: Sequence[Mapping[str, Dimension]]) -> int:
    """The first dict with the trial's names and most of its values."""

    def misses(number: int) -> tuple[int, int, int]:
        """A constant tells more about which dict it is than one value among several."""
        space = spaces[number]
        missed = [space[n] for n in space.keys() & trial.params if not holds(space[n], trial, n)]
        return len(space.keys() ^ trial.params), len(missed), sum(each.size == 1 for each in missed)

    return min(range(len(spaces)), key=misses) if len(spaces) > 1 else 0


def _is_plottable(trial: TrialRecord, space: Mapping[str, Dimension]) -> bool:
    """`start_with` may give any value to a parameter of numbers."""
    return all(each.numbers is None or is_quantity(trial.params[n]) for n, each in space.items())
