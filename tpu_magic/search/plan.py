"""A run's stored trials as this scan sees them: which count, which run again, which are out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from tpu_magic.search.limits import Limits
from tpu_magic.search.space import Point, Space
from tpu_magic.storage import EvaluationRecord, StoredResult, StoredRun, TrialRecord

Place = tuple[int, int]  # An evaluation's fold and repeat.


@dataclass
class Pending:
    """A trial that runs before the searcher is asked, with what it has already."""

    number: int
    point: Point
    evaluations: dict[Place, EvaluationRecord] = field(default_factory=dict)


@dataclass
class ResumePlan:
    known: list[TrialRecord] = field(default_factory=list)  # Finished, and in this scan's space.
    pending: list[Pending] = field(default_factory=list)  # Some known trials are among them.
    left_out: list[int] = field(default_factory=list)
    lost_models: int = 0  # Known trials that are pending because a model's file is not there.
    # Numbers below the last stored trial's, whose own trials a kill cut short.
    gaps: list[int] = field(default_factory=list)
    next_number: int = 0

    @property
    def reused(self) -> list[TrialRecord]:
        again = {pending.number for pending in self.pending}
        return [trial for trial in self.known if trial.number not in again]

    @property
    def points(self) -> list[Point]:
        """Those that the searcher need not find."""
        reused = [Point(trial.params, trial.keys) for trial in self.reused]
        return reused + [pending.point for pending in self.pending]

    def free_numbers(self) -> Iterator[int]:
        """The gaps first, so that the rows come in the order of an unbroken scan."""
        yield from self.gaps
        yield from count(self.next_number)


@dataclass(frozen=True)
class Wants:
    """What this scan asks of each trial."""

    places: Sequence[Place]
    retry: bool
    prunes: bool


def plan_resume(
    run: StoredRun, space: Space, limits: Limits, starts: Sequence[Point], wants: Wants
) -> ResumePlan:
    plan = ResumePlan()
    unclaimed = {point.key: point for point in starts}
    unfinished = []
    for number, stored in sorted((run.started | run.trials).items()):
        point = Point(stored.params, stored.keys)
        current = unclaimed.pop(point.key, None) or _in_space(point, space, limits)
        if not isinstance(stored, TrialRecord):
            unfinished += [Pending(number, current)] if current else []
        elif current is None:
            plan.left_out.append(number)
        else:
            plan.known.append(replace(stored, params=current.params))

    # If nothing has worked yet, the fault was hardly in the parameters.
    if plan.known and all(trial.status == "failed" for trial in plan.known):
        wants = replace(wants, retry=True)
    for trial in plan.known:
        is_lost = any(_is_lost(run, each) for each in run.evaluations_of(trial))
        plan.lost_models += is_lost
        if is_lost or _runs_again(trial, wants):
            plan.pending.append(Pending(trial.number, Point(trial.params, trial.keys)))
    plan.pending = sorted([*plan.pending, *unfinished], key=lambda pending: pending.number)
    for pending in plan.pending:
        pending.evaluations = _reusable(run, pending.number, wants)

    taken = run.started.keys() | run.trials.keys()
    free = count(max(taken, default=-1) + 1)
    gaps = [number for number in range(max(taken, default=0)) if number not in taken]
    for point in unclaimed.values():
        plan.pending.append(Pending(gaps.pop(0) if gaps else next(free), point))
    plan.gaps, plan.next_number = gaps, next(free)
    return plan


def _in_space(point: Point, space: Space, limits: Limits) -> Point | None:
    """With this scan's own values, in place of those that were read from disk."""
    if (location := space.locate(point)) is None:
        return None
    current = location.point()
    return current if limits.allows is None or limits.allows(dict(current.params)) else None


def _runs_again(trial: TrialRecord, wants: Wants) -> bool:
    places = {(fold, repeat) for fold, repeat in trial.evaluations} or {(0, 0)}
    if trial.status == "completed":
        return places != set(wants.places)
    return not places.issubset(wants.places) or not _stands(trial, wants)


def _stands(result: StoredResult, wants: Wants) -> bool:
    if result.status == "failed":
        return not wants.retry
    # One that its own function pruned has an `error`, and would do so again.
    return result.status != "pruned" or wants.prunes or result.error is not None


def _reusable(run: StoredRun, number: int, wants: Wants) -> dict[Place, EvaluationRecord]:
    stored = {
        place: run.evaluations[number, False, *place]
        for place in wants.places
        if (number, False, *place) in run.evaluations
    }
    trial = run.trials.get(number)
    if trial is not None and not trial.evaluations:
        (only,) = run.evaluations_of(trial)
        if _stands(only, wants) and not _is_lost(run, only):
            stored[0, 0] = only
    return {
        p: each for p, each in stored.items() if _stands(each, wants) and not _is_lost(run, each)
    }


def _is_lost(run: StoredRun, result: StoredResult) -> bool:
    """A cloud drive uploads files in no fixed order, and may lose the last ones."""
    path = run.model_path(result)
    if path is None or result.status != "completed" or result.model in run.removed_models:
        return False
    return not path.is_file() or path.stat().st_size == 0
