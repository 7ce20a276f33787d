"""A run's stored trials as this scan sees them: which count, which run again, which are out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

from tpu_magic.search.copies import repeats_are_copies
from tpu_magic.search.limits import Limits
from tpu_magic.search.space import Point, Space
from tpu_magic.storage import EvaluationRecord, Place, Ranking, StoredRun, TrialRecord


@dataclass
class Pending:
    """A trial that is still to run, with the stored evaluations that it can reuse."""

    number: int
    point: Point
    evaluations: dict[Place, EvaluationRecord] = field(default_factory=dict)
    may_be_pruned: bool = True  # Not once it has completed, or its pruning was overturned.


class ResumePlan:
    """Which stored trials a scan reuses, which run again, and which its parameters leave out.

    `places` are the folds and repeats of each trial, in the order in which they count.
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
        self.places, self._run, self._judged_by, self._prunes = places, run, judged_by, prunes
        self.known: list[TrialRecord] = []  # Finished, and in this scan's space.
        self.pending: list[Pending] = []  # Some known trials are among them.
        self.left_out: list[int] = []
        self.lost_models = 0  # Known trials that are pending because a model's file is not there.
        unclaimed = {point.key: point for point in starts}
        inside = {}
        for number, stored in sorted(run.started.items()):
            point = Point(stored.params, stored.keys)
            current = unclaimed.pop(point.key, None)
            own = space.current(point)  # With this scan's own values for those from disk.
            if current is None and own and limits.admits(own.params):
                current = own
            if current:
                run.use_params(number, current.params)
                inside[number] = current
            if number in run.trials and current:
                self.known.append(run.trials[number])
            elif number in run.trials:
                self.left_out.append(number)

        # If nothing has worked yet, the fault was hardly in the parameters.
        self._retry = retry or {trial.status for trial in self.known} == {"failed"}
        for number, point in inside.items():
            trial = run.trials.get(number)
            is_lost = trial is not None and any(map(run.has_lost_model, trial.evaluations))
            self.lost_models += is_lost
            if trial is None or is_lost or self._runs_again(trial):
                may_be_pruned = trial is None or trial.status != "completed"
                self.pending.append(Pending(number, point, self._reusable(number), may_be_pruned))
        again = {pending.number for pending in self.pending}
        self.reused = [trial for trial in self.known if trial.number not in again]

        self._taken = set(run.started)
        for point, number in zip(unclaimed.values(), self.free_numbers(), strict=False):
            self.pending.append(Pending(number, point))
            self._taken.add(number)

    @property
    def points(self) -> list[Point]:
        """The points that the searcher need not find."""
        reused = [Point(trial.params, trial.keys) for trial in self.reused]
        return reused + [pending.point for pending in self.pending]

    def free_numbers(self) -> Iterator[int]:
        """A kill may leave gaps. Filling them gives the rows the order of an unbroken scan."""
        return (number for number in count() if number not in self._taken)

    def rows(self, to_find: int) -> dict[int, int]:
        """Each trial's row by its number. The two differ where stored trials are left out."""
        numbers = {each.number for each in self.known} | {each.number for each in self.pending}
        last = max(numbers, default=0)
        numbers.update(gap for gap in islice(self.free_numbers(), to_find) if gap < last)
        return {number: row for row, number in enumerate(sorted(numbers))}

    def again(self, trial: TrialRecord) -> Pending:
        """The trial as pending: to finish a pruned one, or to get back a completed one's models."""
        sound = {
            place: each
            for place, each in self._reusable(trial.number).items()
            if each.status == "completed" and not self._run.misses_model(each)
        }
        return Pending(trial.number, Point(trial.params, trial.keys), sound, may_be_pruned=False)

    def _runs_again(self, trial: TrialRecord) -> bool:
        if any(each.place not in self.places for each in trial.evaluations):
            return True
        if trial.status != "completed":
            return not self._is_final(trial)
        is_short = len(trial.evaluations) < len(self.places)
        return is_short and not repeats_are_copies(trial.evaluations)

    def _is_final(self, result: TrialRecord | EvaluationRecord) -> bool:
        """Whether its reason for stopping holds in this scan too."""
        if result.status == "failed":
            return not self._retry
        if result.status != "pruned" or result.pruned_by == "function":
            return True
        session = self._run.finished_in.get(result.number)
        if session is None or self._judged_by is None:
            return self._prunes
        return (Ranking.of(session), session.left_out) == (self._judged_by, self.left_out)

    def _reusable(self, number: int) -> dict[Place, EvaluationRecord]:
        run = self._run
        found = (run.evaluations.get((number, "search", place)) for place in self.places)
        return {
            each.place: each
            for each in found
            if each and self._is_final(each) and not run.has_lost_model(each)
        }
