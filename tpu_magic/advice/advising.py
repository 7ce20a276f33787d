"""All findings of a scan, and the `params` that follows them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from tpu_magic.advice.evidence import Evidence
from tpu_magic.advice.learning import close_race, learning_curves
from tpu_magic.advice.proposals import Proposal
from tpu_magic.advice.ranges import edges, irrelevant
from tpu_magic.advice.regions import broken_dict, broken_regions
from tpu_magic.advice.regression import Effects
from tpu_magic.advice.values import dimensions_of, holding, holds
from tpu_magic.common.words import listed
from tpu_magic.explorer import Advice, Finding
from tpu_magic.explorer.labels import is_quantity
from tpu_magic.search.dimensions import Dimension
from tpu_magic.storage import Ranking, TrialRecord
from tpu_magic.storage.unread import never_read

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
    if ranking.contenders(trials):
        scan = Evidence.of(trials, ranking)
        _admit(scan.best, branches)
        if len(trials) >= _FEWEST_TRIALS:
            findings = _revise(branches, scan)
            if ranking.confirmation is None:
                findings += close_race(scan)
    return Advice(findings, branches[0] if isinstance(params, Mapping) else branches)


def condensed(advice: Advice) -> Advice:
    """The advice for the screen, where many irrelevant parameters share one finding."""
    idle = [finding for finding in advice.findings if finding.kind == "irrelevant"]
    if len(idle) <= _MOST_SHOWN_APART:
        return advice
    names = [f"`{finding.parameter}`" for finding in idle]
    if len(names) > _MOST_NAMED + 1:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    message = (
        f"{listed(names)} made no clear difference, so fix each at the best trial's value and "
        "spend the trials on the other parameters."
    )
    findings = [finding for finding in advice.findings if finding not in idle[1:]]
    findings[findings.index(idle[0])] = Finding("irrelevant", None, message)
    return replace(advice, findings=findings)


def _admit(winner: TrialRecord, branches: Sequence[dict[str, Any]]) -> None:
    """A winner that came from `start_with` may lie off the grid. It joins the nearest dict."""
    spaces = list(map(dimensions_of, branches))
    if (home := _home_of(winner, branches, spaces)) is not None:
        for name, dimension in spaces[home].items():
            if name in winner.params and not holds(dimension, winner, name):
                branches[home][name] = holding(dimension, winner, name).values


def _revise(branches: list[dict[str, Any]], scan: Evidence) -> list[Finding]:
    """Change or drop each dict of `params` as its own trials suggest, and say why."""
    findings: list[Finding] = []
    spaces = list(map(dimensions_of, branches))
    homes = [_home_of(trial, branches, spaces) for trial in scan.trials]
    kept, unread = [], never_read(scan.trials)
    for number, (branch, space) in enumerate(zip(branches, spaces, strict=True)):
        trials = [t for t, home in zip(scan.trials, homes, strict=True) if home == number]
        # A KerasTuner's trials differ in their names: `units_1` comes only with a second layer.
        shared = [name for name in space if all(name in trial.params for trial in trials)]
        read = {name: space[name] for name in shared if name not in unread}
        own = replace(scan, trials=[t for t in trials if _is_plottable(t, read)], space=read)
        scope = f" of `params[{number}]`" if len(branches) > 1 else ""
        if own.ranked:
            findings += _follow(_proposals(own, scope), own, branch)
        elif scope and (finding := broken_dict(own, scope)):
            findings.append(finding)
            continue
        kept.append(branch)
    branches[:] = kept or branches
    return findings


def _proposals(evidence: Evidence, scope: str) -> list[Proposal]:
    proposals = list(broken_regions(evidence, scope))
    # Refining a dict that lost would spend the reader's attention for nothing.
    if evidence.best is not evidence.winner or len(evidence.trials) < _FEWEST_TRIALS:
        return proposals
    places = evidence.ranking.percentiles(evidence.ranked)
    effects = Effects(evidence.ranked, places, evidence.space)
    for proposal in chain(
        learning_curves(evidence), edges(evidence, effects), irrelevant(evidence, effects)
    ):
        # A second one for a parameter could bring back what the first left out.
        if all(proposal.finding.parameter != other.finding.parameter for other in proposals):
            proposals.append(proposal)
    return proposals


def _follow(proposals: list[Proposal], evidence: Evidence, branch: dict[str, Any]) -> list[Finding]:
    """Apply the proposals to `branch`, each to what the one before left."""
    space = dict(evidence.space)
    for proposal in proposals:
        if proposal.change and (name := proposal.finding.parameter):
            space[name] = proposal.change(space[name])
            branch[name] = space[name].values
    return [proposal.finding for proposal in proposals]


def _home_of(
    trial: TrialRecord,
    branches: Sequence[Mapping[str, Any]],
    spaces: Sequence[Mapping[str, Dimension]],
) -> int | None:
    """The first dict with the trial's names and most of its values."""
    if len(branches) == 1:
        return 0
    fitting = [n for n, branch in enumerate(branches) if branch.keys() == trial.params.keys()]
    if len(fitting) < 2:
        return fitting[0] if fitting else None

    def misses(number: int) -> tuple[int, int]:
        """A constant tells more about which dict it is than one value among several."""
        missed = [each for name, each in spaces[number].items() if not holds(each, trial, name)]
        return len(missed), sum(each.size == 1 for each in missed)

    return min(fitting, key=misses)


def _is_plottable(trial: TrialRecord, space: Mapping[str, Dimension]) -> bool:
    """`start_with` may give any value to a parameter of numbers."""
    return all(each.numbers is None or is_quantity(trial.params[n]) for n, each in space.items())
