"""A run's stored trials as this scan sees them: which count, which run again, which are out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from tpu_magic.search.copies import repeats_are_copies
from tpu_magic.search.limits import Limits
from tpu_magic.search.space import Point, Space
from tpu_magic.storage import EvaluationRecord, Ranking, StoredResult, StoredRun, TrialRecord

Place = tuple[int, int]  # An evaluation's fold and repeat.


@dataclass
class Pending:
    """A trial that runs before the searcher is asked, with what it has already."""

    number: int
    point: Point
    evaluations: dict[Place, EvaluationRecord] = field(default_factory=dict)


class ResumePlan:
    """`places` are those of each trial's evaluations, in the order in which they count.

    With `judged_by`, a trial that was pruned under another ranking or other rivals runs again.
    """

    def __init__(
        self,
        run: StoredRun,
        space: Space,
        limits: Limits,
        starts: Sequence[Point],
        places: Sequence[Place],
        *,
        retry: bool,
        prunes: bool,
        judged_by: Ranking | None,
    ) -> None:
        self.places, self._judged_by = places, judged_by
        self.known: list[TrialRecord] = []  # Finished, and in this scan's space.
        self.pending: list[Pending] = []  # Some known trials are among them.
        self.left_out: list[int] = []
        self.lost_models = 0  # Known trials that are pending because a model's file is not there.
        unclaimed = {point.key: point for point in starts}
        for number, stored in sorted((run.started | run.trials).items()):
            point = Point(stored.params, stored.keys)
            current = unclaimed.pop(point.key, None) or _in_space(point, space, limits)
            if not isinstance(stored, TrialRecord):
                self.pending += [Pending(number, current)] if current else []
            elif current is None:
                self.left_out.append(number)
            else:
                self.known.append(replace(stored, params=current.params))

        # If nothing has worked yet, the fault was hardly in the parameters.
        all_failed = {trial.status for trial in self.known} == {"failed"}
        self._run, self._retry, self._prunes = run, retry or all_failed, prunes
        for trial in self.known:
            is_lost = any(map(run.has_lost_model, run.evaluations_of(trial)))
            self.lost_models += is_lost
            if is_lost or self._runs_again(trial):
                self.pending.append(Pending(trial.number, Point(trial.params, trial.keys)))
        self.pending.sort(key=lambda pending: pending.number)
        for pending in self.pending:
            pending.evaluations = self._reusable(pending.number)
        again = {pending.number for pending in self.pending}
        self.reused = [trial for trial in self.known if trial.number not in again]

        taken = run.started.keys() | run.trials.keys()
        free = count(max(taken, default=-1) + 1)
        # Numbers below the last stored trial's, whose own trials a kill cut short.
        self._gaps = [number for number in range(max(taken, default=0)) if number not in taken]
        for point in unclaimed.values():
            self.pending.append(Pending(self._gaps.pop(0) if self._gaps else next(free), point))
        self._next_number = next(free)

    @property
    def points(self) -> list[Point]:
        """Those that the searcher need not find."""
        reused = [Point(trial.params, trial.keys) for trial in self.reused]
        return reused + [pending.point for pending in self.pending]

    def free_numbers(self) -> Iterator[int]:
        """The gaps first, so that the rows come in the order of an unbroken scan."""
        yield from self._gaps
        yield from count(self._next_number)

    def rows(self, to_find: int) -> dict[int, int]:
        """Each trial's row by its number. The two differ where stored trials are left out."""
        numbers = {trial.number for trial in self.known}
        numbers.update(pending.number for pending in self.pending)
        numbers.update(self._gaps[:to_find])
        return {number: row for row, number in enumerate(sorted(numbers))}

    def again(self, trial: TrialRecord) -> Pending:
        """To finish a pruned trial, or to get back a completed one's models."""
        sound = {
            place: each
            for place, each in self._reusable(trial.number).items()
            if each.status == "completed" and not self._run.misses_model(each)
        }
        return Pending(trial.number, Point(trial.params, trial.keys), sound)

    def _runs_again(self, trial: TrialRecord) -> bool:
        places = {(fold, repeat) for fold, repeat in trial.evaluations} or {(0, 0)}
        if not places.issubset(self.places):
            return True
        if trial.status != "completed":
            return not self._stands(trial)
        is_short = len(places) < len(self.places)
        return is_short and not repeats_are_copies(self._run.evaluations_of(trial))

    def _stands(self, result: StoredResult) -> bool:
        if result.status == "failed":
            return not self._retry
        if result.status != "pruned":
            return True
        if result.error is not None:
            # Its function would prune it again. Only earlier releases pruned a model for its size.
            return result.weight_count is None
        session = self._run.finished_in.get(result.number)
        if session is None or self._judged_by is None:
            return self._prunes
        return (Ranking.of(session), session.left_out) == (self._judged_by, self.left_out)

    def _reusable(self, number: int) -> dict[Place, EvaluationRecord]:
        run = self._run
        found = [run.evaluations.get((number, False, *place)) for place in self.places]
        if (trial := run.trials.get(number)) and not trial.evaluations:
            found += run.evaluations_of(trial)
        return {
            (each.fold, each.repeat): each
            for each in found
            if each and self._stands(each) and not run.has_lost_model(each)
        }


def _in_space(point: Point, space: Space, limits: Limits) -> Point | None:
    """With this scan's own values, in place of those that were read from disk."""
    if (location := space.locate(point)) is None:
        return None
    current = location.point()
    return current if limits.allows is None or limits.allows(dict(current.params)) else None
