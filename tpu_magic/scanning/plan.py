"""The trials that a scan has before it searches: the stored ones, and those of `start_with`."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from numbers import Real
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import listed
from tpu_magic.scanning.options import Options
from tpu_magic.scanning.result.scan_result import ScanResult
from tpu_magic.search.confirmation import repeats_are_copies
from tpu_magic.search.limits import Limits
from tpu_magic.search.space import Branch, Dimension, Point, PointKey, Space
from tpu_magic.storage import EvaluationRecord, Place, Ranking, StoredRun, TrialRecord
from tpu_magic.storage.values import StandIn

_DRAWS = 100  # Tries to fill in a point so that `boolean_limit` allows it.
_POINTS_OF_AN_EARLIER_RESULT = 5

Wish = tuple[Branch, Point]  # The values that `start_with` gives for a point, and their branch.


@dataclass
class Pending:
    """A trial that is still to run, with the stored evaluations that it can reuse."""

    number: int
    point: Point
    evaluations: dict[Place, EvaluationRecord] = field(default_factory=dict)
    may_be_pruned: bool = True  # Not once it has completed, or its pruning was overturned.


class ResumePlan:
    """Which stored trials a scan reuses, which run again, and which its parameters leave out."""

    def __init__(self, run: StoredRun, options: Options, wishes: list[Wish], folds: int) -> None:
        self._run, self._options = run, options
        # The folds and repeats of each trial, in the order in which they count.
        self.places = [(fold, repeat) for repeat in range(options.repeats) for fold in range(folds)]
        self.known: list[TrialRecord] = []  # Finished, and in this scan's space.
        self.pending: list[Pending] = []  # Some known trials are among them.
        self.left_out: list[int] = []
        self.lost_models = 0  # Known trials that are pending because a model's file is not there.
        stored = {number: Point(t.params, t.keys) for number, t in sorted(run.started.items())}
        unclaimed = _starting_points(wishes, stored.values(), options.limits, run.header.seed)
        inside = {}
        for number, point in stored.items():
            current = unclaimed.pop(point.key, None)
            own = options.space.current(point)  # With this scan's own values for those from disk.
            if current is None and own and options.limits.admits(own.params):
                current = own
            if current:
                run.use_params(number, current.params)
                inside[number] = current
            if number in run.trials and current:
                self.known.append(run.trials[number])
            elif number in run.trials:
                self.left_out.append(number)

        # If nothing has worked yet, the fault was hardly in the parameters.
        self._retry = options.retry or {trial.status for trial in self.known} == {"failed"}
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
        session, options = self._run.finished_in.get(result.number), self._options
        if session is None or not options.has_optuna_pruner:  # Halving reviews its verdicts itself.
            return options.prune is not None
        return (Ranking.of(session), session.left_out) == (options.ranking, self.left_out)

    def _reusable(self, number: int) -> dict[Place, EvaluationRecord]:
        run = self._run
        found = (run.evaluations.get((number, "search", place)) for place in self.places)
        return {
            each.place: each
            for each in found
            if each and self._is_final(each) and not run.has_lost_model(each)
        }


def wishes_of(start_with: Any, space: Space) -> list[Wish]:
    if start_with is None:
        return []
    if isinstance(start_with, ScanResult):
        best = start_with._contenders()  # noqa: SLF001 (Our own, and kept from users.)
        return _wishes_from(best[:_POINTS_OF_AN_EARLIER_RESULT], space)
    dicts = [start_with] if isinstance(start_with, Mapping) else start_with
    if not isinstance(dicts, list | tuple) or not all(isinstance(d, Mapping) and d for d in dicts):
        raise TpuMagicError(
            f"`start_with` is {start_with!r:.60}. Pass an earlier result, or a list of dicts, "
            f"such as [{{{next(iter(space.given))!r}: ...}}]."
        )
    wishes = []
    for given in dicts:
        branches = [branch for branch in space.branches if given.keys() <= branch.dimensions.keys()]
        if not branches:
            names = " or ".join(listed(list(map(repr, b.dimensions))) for b in space.branches)
            raise TpuMagicError(
                f"`start_with` has the point {dict(given)!r:.100}, and a trial's parameters are "
                f"{names}. Use those names."
            )
        options = [(branch, _wish(branch, given)) for branch in branches]
        wishes.append(max(options, key=lambda option: len(option[0].coordinates(option[1]))))
    return wishes


def _wishes_from(best: Sequence[TrialRecord], space: Space) -> list[Wish]:
    """The wishes for the best trials of an earlier run, whose parameters may have been others."""
    wishes = []
    for trial in best:
        stored = Point(trial.params, trial.keys)
        branch = max(
            space.branches,
            key=lambda each: (len(each.coordinates(stored)), len(each.given.keys() & stored.keys)),
        )
        known = {n: v for n, v in trial.params.items() if not isinstance(v, StandIn)}
        known |= {n: branch.dimensions[n].at(at)[0] for n, at in branch.coordinates(stored).items()}
        if (wish := _wish(branch, known)).params:
            wishes.append((branch, wish))
    return wishes


def _starting_points(
    wishes: list[Wish], stored: Collection[Point], limits: Limits, seed: int
) -> dict[PointKey, Point]:
    """A stored trial that has the given values stands for a partial point, so it runs only once."""
    points = {}
    for branch, wish in wishes:
        missing = {n: each for n, each in branch.dimensions.items() if n not in wish.keys}
        tried = (
            branch.coordinates(point)
            for point in stored
            if point.keys.keys() == branch.dimensions.keys()
            and wish.keys.items() <= point.keys.items()
        )
        earlier = next((each for each in tried if missing.keys() <= each.keys()), None)
        chance = random.Random(f"{seed} {wish.key}")
        for _ in range(_DRAWS):
            found = earlier or {name: each.draw(chance) for name, each in missing.items()}
            point = branch.point(found, wish)
            if earlier or not missing or limits.admits(point.params):
                break
        points[point.key] = point
    return points


def _wish(branch: Branch, given: Mapping[str, Any]) -> Point:
    dimensions = branch.dimensions
    return Point.of({n: _as_listed(dimensions[n], v) for n, v in given.items() if n in dimensions})


def _as_listed(dimension: Dimension, value: Any) -> Any:
    """32.0, as a row of a frame gives it, is the listed 32, and 0.3 the computed 0.1 * 3."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    number = float(value)
    if dimension.listed:
        numbers = [v for v in dimension.listed if isinstance(v, Real) and not isinstance(v, bool)]
        return next((v for v in numbers if abs(float(v) - number) <= 1e-12 * abs(number)), value)
    is_whole = not isinstance(dimension.values, Interval) or dimension.values.is_whole
    return int(number) if is_whole and number.is_integer() else number
