"""Which trials run in a grid search: Talos's sample, less what is done or reduced away."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.scanning import talos_adapter
from tpu_magic.scanning.identity.fingerprint import digest_of
from tpu_magic.scanning.options import MOST_TRIALS, Limits, too_many_trials
from tpu_magic.scanning.search.space import Point, Space
from tpu_magic.storage import RunWriter, Sample, TrialRecord

# `boolean_limit` is asked about each point, which takes seconds at this many.
_MOST_CANDIDATES = 1_000_000


class Searcher(Protocol):
    @property
    def remaining(self) -> int:
        """How many more points `ask` will give, at most."""

    def ask(self) -> Point | None:
        """The next point to try, or None when there is none."""

    def tell(self, trial: TrialRecord) -> None:
        """Learn from a finished trial, of this scan or of an earlier one."""


def check_grid(space: Space, limits: Limits) -> None:
    count = limits.count(space.size)
    if count > (MOST_TRIALS if limits.allows is None else _MOST_CANDIDATES):
        raise too_many_trials(count)
    talos_adapter.check_sampling(limits.random_method, (space.size or 0) * bool(limits.sample))


def plan_grid(space: Space, limits: Limits, writer: RunWriter) -> list[int]:
    """The indices of the points that Talos would run, in its order."""
    count = limits.count(space.size)
    plan: Sequence[int] = range(count)
    if limits.sample is not None:
        # Stored, because some methods take no seed and an upgrade may change the others.
        grid = {name: choices.keys for name, choices in space.choices.items()}
        drawn_for = digest_of([grid, count, limits.random_method])
        if drawn_for not in writer.run.samples:
            method, seed = limits.random_method, writer.run.header.seed
            points = talos_adapter.draw_sample(count, space.size or 0, method, seed)
            writer.add(Sample(drawn_for, points))
        plan = writer.run.samples[drawn_for]
    if limits.allows is not None:
        plan = [index for index in plan if limits.allows(space.point_at(index).params)]
    if not plan:
        raise TpuMagicError(
            f"`boolean_limit` rejects each of the {count:,} points that were drawn. It must "
            "return True for the points to keep; as in Talos, it applies after the other limits."
        )
    if len(plan) > MOST_TRIALS:
        raise too_many_trials(len(plan))
    return list(plan)


def plan_of_points(space: Space, points: list[dict[str, Any]]) -> list[int]:
    """The indices of points that Talos's own `ParamSpace` has chosen."""
    keys = ({name: digest_of(value) for name, value in point.items()} for point in points)
    return list(dict.fromkeys(map(space.index_of, keys)))


class GridSearch:
    def __init__(
        self,
        space: Space,
        plan: list[int],
        known: Sequence[TrialRecord],
        reduction: talos_adapter.Reduction,
        writer: RunWriter,
    ) -> None:
        """Trials that are `known` count towards the limit, even if the plan does not list them."""
        done = {space.index_of(trial.keys) for trial in known}
        room = max(0, len(plan) - len(done))
        self._space = space
        self._plan = [index for index in plan if index not in done][:room]
        self._pending = deque(range(len(self._plan)))
        self._trials: list[TrialRecord] = []
        self._reducer = None
        if reduction.reduction_method is not None and self._plan:
            self._reducer = talos_adapter.Reducer(
                reduction,
                {name: choices.values for name, choices in space.choices.items()},
                [space.point_at(index).params for index in self._plan],
                writer.run.header.seed % 2**32,
                writer.run.path,
            )

    @property
    def remaining(self) -> int:
        return len(self._pending)

    def ask(self) -> Point | None:
        return self._space.point_at(self._plan[self._pending.popleft()]) if self._pending else None

    def tell(self, trial: TrialRecord) -> None:
        if self._reducer is None:
            return
        self._trials.append(trial)
        if any(earlier.metrics for earlier in self._trials):
            staying = self._reducer.reduce(self._trials, self._pending)
            self._pending = self._pending if staying is None else deque(staying)
