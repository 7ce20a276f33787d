"""Which trials run in a grid search: Talos's sample, less what is done or reduced away."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search import talos_adapter
from tpu_magic.search.limits import MOST_TRIALS, Limits, too_many_trials
from tpu_magic.search.space import Branch, Point, Space
from tpu_magic.storage import RunWriter, Sample, TrialRecord

# `boolean_limit` is asked about each point, which takes seconds at this many.
_MOST_CANDIDATES = 1_000_000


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
        drawn_for = digest_of([*map(_outline, space.branches), count, limits.random_method])
        if drawn_for not in writer.run.samples:
            method, seed = limits.random_method, writer.run.header.seed
            points = talos_adapter.draw_sample(count, space.size or 0, method, seed)
            writer.add(Sample(drawn_for, points))
        plan = writer.run.samples[drawn_for]
    if len(space.branches) > 1:
        plan = list(dict.fromkeys(_index_of(space, space.point_at(index)) for index in plan))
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
    keyed = (Point(each, {n: digest_of(value) for n, value in each.items()}) for each in points)
    return list(dict.fromkeys(_index_of(space, point) for point in keyed))


def _index_of(space: Space, point: Point) -> int:
    index = space.index_of(point)
    assert index is not None
    return index


def _outline(branch: Branch) -> dict[str, Any]:
    return {name: each.keys or each.signature for name, each in branch.dimensions.items()}


class GridSearch:
    def __init__(
        self,
        space: Space,
        plan: list[int],
        taken: Sequence[Point],
        reduction: talos_adapter.Reduction,
        writer: RunWriter,
        *,
        is_sample: bool,
    ) -> None:
        """Points that are `taken` count towards a sample, even if the plan does not list them."""
        done = set(map(space.index_of, taken))
        room = len(plan) - len(taken) if is_sample else len(plan)
        self._space = space
        self._plan = [index for index in plan if index not in done][: max(0, room)]
        self._pending = deque(range(len(self._plan)))
        self._trials: list[TrialRecord] = []
        self._reducer = None
        if reduction.reduction_method is not None and self._plan:
            points = [space.point_at(index).params for index in self._plan]
            listed = space.listed_values()
            self._reducer = talos_adapter.Reducer(
                reduction,
                {name: listed.get(name) or [p.get(name) for p in points] for name in space.given},
                [dict.fromkeys(space.given) | point for point in points],
                writer.run.header.seed % 2**32,
                writer.run.path,
            )

    @property
    def remaining(self) -> int:
        return len(self._pending)

    @property
    def needs_results(self) -> bool:
        return self._reducer is not None

    def ask(self) -> Point | None:
        return self._space.point_at(self._plan[self._pending.popleft()]) if self._pending else None

    def tell(self, trial: TrialRecord) -> None:
        if self._reducer is None:
            return
        self._trials.append(trial)
        if any(earlier.metrics for earlier in self._trials):
            staying = self._reducer.reduce(self._trials, self._pending)
            self._pending = self._pending if staying is None else deque(staying)
