"""All findings of a scan, and the `params` that follows them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tpu_magic.advice.axes import Axis, Categories, axes_of, revived
from tpu_magic.advice.curves import learning_curves
from tpu_magic.advice.findings import Finding, Proposal
from tpu_magic.advice.noise import close_race
from tpu_magic.advice.ranges import edges, irrelevant
from tpu_magic.advice.ranking import Ranking
from tpu_magic.advice.regions import broken_regions
from tpu_magic.advice.regression import Effects
from tpu_magic.explorer.labels import is_quantity
from tpu_magic.storage import TrialRecord

FEWEST_TRIALS = 8


@dataclass(frozen=True)
class Advice:
    findings: list[Finding]  # The most pressing first.
    next_params: dict[str, Any] | list[dict[str, Any]]  # A list where `params` was one.


def advise(
    trials: Sequence[TrialRecord],
    params: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    metric: str,
    direction: str | None,
    confirmed: bool = False,
) -> Advice:
    """`confirmed` says that the best trials were run again, which settles their order."""
    given = [params] if isinstance(params, Mapping) else params
    branches = [{name: revived(values) for name, values in branch.items()} for branch in given]
    findings: list[Finding] = []
    if direction is not None and len(trials) >= FEWEST_TRIALS:
        ranking = Ranking(trials, metric, direction)
        if ranking.leaders:
            findings = _revise(branches, ranking)
            if not confirmed:
                findings += [proposal.finding for proposal in close_race(ranking)]
    return Advice(findings, branches[0] if isinstance(params, Mapping) else branches)


def _revise(branches: Sequence[dict[str, Any]], ranking: Ranking) -> list[Finding]:
    """Change each dict of `params` as its own trials suggest, and say why."""
    findings: list[Finding] = []
    all_axes = [axes_of(branch) for branch in branches]
    homes = [_branch_of(trial, branches, all_axes) for trial in ranking.trials]
    for number, (branch, axes) in enumerate(zip(branches, all_axes, strict=True)):
        trials = [t for t, home in zip(ranking.trials, homes, strict=True) if home == number]
        own = ranking.of(trials)
        if len(trials) < FEWEST_TRIALS or not own.leaders:
            continue
        proposals = list(broken_regions(own, axes))
        # Refining a branch that lost would spend the reader's attention for nothing.
        if own.leaders[0] is ranking.leaders[0]:
            proposals += _refinements(own, axes, {p.finding.parameter for p in proposals})
        for proposal in reversed(proposals):
            branch.update(proposal.changes)
        findings += [proposal.finding for proposal in proposals]
    return findings


def _refinements(ranking: Ranking, axes: dict[str, Axis], taken: set[str | None]) -> list[Proposal]:
    """At most one for a parameter, so that they never pull against each other."""
    effects = Effects(ranking.ranked, ranking.percentiles(), axes)
    proposals = []
    for proposal in chain(
        learning_curves(ranking, axes),
        edges(ranking, axes, effects),
        irrelevant(ranking, axes, effects),
    ):
        if proposal.finding.parameter not in taken:
            taken.add(proposal.finding.parameter)
            proposals.append(proposal)
    return proposals


def _branch_of(
    trial: TrialRecord, branches: Sequence[dict[str, Any]], all_axes: Sequence[dict[str, Axis]]
) -> int | None:
    """The dict with the trial's names and most of its values: `start_with` may be off the grid."""
    fitting = [
        number
        for number, axes in enumerate(all_axes)
        if branches[number].keys() == trial.params.keys()
        and all(isinstance(a, Categories) or is_quantity(trial.params[n]) for n, a in axes.items())
    ]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    return max(fitting, key=lambda n: sum(a.holds(trial.params[k]) for k, a in all_axes[n].items()))
