"""What a scan takes from Talos: the grid with its samples and reducers, and its own metrics.

Contract tests hold it against the real `talos.Scan`.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from talos.parameters.ParamSpace import ParamSpace

from tpu_magic.common.arguments import positive_integer, require_one_of
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.search.limits import MOST_TRIALS, Limits, too_many_trials
from tpu_magic.search.objective import lower_is_better
from tpu_magic.search.result_tables import make_table, parameter_columns
from tpu_magic.search.space import Point, Space
from tpu_magic.storage import Ranking, RunWriter, Sample, StoredRun, TrialRecord
from tpu_magic.upstream import talos_internals

_CORRELATIONS = ("correlation", "spearman", "pearson", "kendall")
# `boolean_limit` is asked about each point, which takes seconds at this many.
_MOST_CANDIDATES = 1_000_000
# These build an array with a place for each point of the grid.
_WHOLE_GRID_METHODS = ("sobol", "halton", "latin_matrix", "latin_sudoku", "latin_improved")
_LARGEST_WHOLE_GRID = 10_000_000
_METHODS = (
    *("uniform_mersenne", "uniform_crypto", "korobov_matrix", "quantum", "ambience"),
    *_WHOLE_GRID_METHODS,
)


def unpack_space(params: Any) -> tuple[Any, list[Point] | None, str | None]:
    """The grid, the pending points and the time limit of a `ParamSpace`; else `params` itself."""
    if not isinstance(params, ParamSpace):
        return params, None, None
    rows = (params.param_space[index] for index in params.param_index)
    points = (Point.of(dict(zip(params.param_keys, row, strict=True))) for row in rows)
    grid = {name: params.params[name] for name in params.param_keys}
    return grid, list(points), params.time_limit


def with_talos_metrics(definitions: Mapping[str, Any]) -> dict[str, Any]:
    """`definitions`, and what loads Talos's F1, precision and recall, whose own class cannot."""
    named = definitions.get("ClassificationMetric")
    if named is not None and not named.__module__.startswith("talos."):
        return dict(definitions)
    return {**definitions, "ClassificationMetric": _ClassificationMetric}


class _ClassificationMetric:
    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        from talos.metrics.keras_metrics import classification_metric

        return classification_metric(*map(config.get, ("kind", "beta", "num_classes", "name")))


@dataclass(frozen=True)
class Reduction:
    """Talos's reducer options, under the names that its reducers read."""

    reduction_method: str | Callable[[Any], Any] | None
    reduction_interval: int
    reduction_window: int
    reduction_threshold: float
    reduction_metric: str
    minimize_loss: bool

    def __post_init__(self) -> None:
        if self.reduction_method is None:
            return
        if self.reduction_method == "local_strategy":
            raise TpuMagicError(
                "`reduction_method='local_strategy'` is not supported: it can swap the model and "
                "the data in mid-scan, which would mix their results. Pass your `talos_strategy` "
                "function as `reduction_method`, with `reduction_interval=1`."
            )
        if not callable(self.reduction_method):
            names = (*_CORRELATIONS, *talos_internals.reducer_names(), "gamify")
            require_one_of("reduction_method", self.reduction_method, names, ", or a function")
        positive_integer("reduction_interval", self.reduction_interval)
        positive_integer("reduction_window", self.reduction_window)

    @property
    def reads_metric(self) -> bool:
        return self.reduction_method in (*_CORRELATIONS, "trees", "forrest")

    def following(self, ranking: Ranking) -> "Reduction":
        """`minimize_loss=False` is Talos's default, and so says nothing."""
        if not self.reads_metric:
            return self
        said = True if self.minimize_loss else None
        option = "`minimize_loss`" if said else "`reduction_method`"
        lower = lower_is_better(ranking, option, self.reduction_metric, said)
        return replace(self, minimize_loss=lower)


def check_grid(space: Space, limits: Limits) -> None:
    count = limits.count(space.size)
    if count > (MOST_TRIALS if limits.allows is None else _MOST_CANDIDATES):
        raise too_many_trials(count)
    require_one_of("random_method", limits.random_method, _METHODS)
    size = space.size or 0
    if limits.sample and limits.random_method in _WHOLE_GRID_METHODS and size > _LARGEST_WHOLE_GRID:
        raise TpuMagicError(
            f"`random_method={limits.random_method!r}` needs memory for each of the grid's "
            f"{size:,} points. Use 'uniform_mersenne' or 'korobov_matrix'."
        )


def plan_grid(space: Space, limits: Limits, writer: RunWriter) -> list[int]:
    """The indices of the points that Talos would run, in its order and each once."""
    count = limits.count(space.size)
    indices = range(count) if limits.sample is None else _sample(space, limits, writer)
    if space.branches[1:]:
        indices = space.indices_of(map(space.point_at, indices))
    if limits.allows is not None:
        indices = [index for index in indices if limits.admits(space.point_at(index).params)]
    if not indices:
        raise TpuMagicError(
            f"`boolean_limit` rejects each of the {count:,} points that were drawn. It must "
            "return True for the points to keep; as in Talos, it applies after the other limits."
        )
    if len(indices) > MOST_TRIALS:
        raise too_many_trials(len(indices))
    return list(dict.fromkeys(indices))


def _sample(space: Space, limits: Limits, writer: RunWriter) -> list[int]:
    """It is stored, because some methods take no seed and an upgrade may change the others."""
    count, size, seed = limits.count(space.size), space.size or 0, writer.run.header.seed
    outlines = [
        {name: each.keys or each.signature for name, each in branch.dimensions.items()}
        for branch in space.branches
    ]
    drawn_for = digest_of([*outlines, count, limits.random_method])
    if drawn_for not in writer.run.samples:
        if size > sys.maxsize and limits.random_method.startswith("uniform"):
            chance = random.Random(seed)  # Talos draws from a `range`, which ends there.
            indices = [chance.randrange(size) for _ in range(count)]
        else:
            indices = talos_internals.sample_indices(count, size, limits.random_method, seed)
        writer.add(Sample(drawn_for, indices))
    return writer.run.samples[drawn_for]


class GridSearch:
    """Gives the planned points in their order, but for those that a reducer drops."""

    def __init__(self, space: Space, plan: list[int], reduction: Reduction, run: StoredRun) -> None:
        self._space, self._plan, self._folder = space, plan, run.path
        self._pending = deque(range(len(plan)))
        self._trials: list[TrialRecord] = []
        self.needs_results = reduction.reduction_method is not None and bool(plan)
        if self.needs_results:
            self._scan = _talos_scan(reduction, space, list(map(space.point_at, plan)), run)

    @property
    def remaining(self) -> int:
        return len(self._pending)

    def ask(self) -> Point | None:
        return self._space.point_at(self._plan[self._pending.popleft()]) if self._pending else None

    def tell(self, trial: TrialRecord) -> None:
        self._trials.append(trial)
        if self.needs_results and any(earlier.metrics for earlier in self._trials):
            is_due = len(self._trials) % self._scan.reduction_interval == 0
            if is_due or self._scan.reduction_method == "gamify":
                self._reduce()

    def _reduce(self) -> None:
        """Let Talos's reducer drop pending points."""
        scan, trials = self._scan, self._trials
        scan.param_object.param_index = list(self._pending)
        scan.param_object.round_counter = len(trials)
        scan.data = make_table(trials, scan.params)
        scan.result = [list(scan.data.columns), *scan.data.to_numpy(dtype=object).tolist()]
        scan.parameter_columns = parameter_columns(trials, scan.params)
        scan.round_history = [trial.history for trial in trials]
        scan.round_params = dict(trials[-1].params)
        scan.model_history = SimpleNamespace(history=trials[-1].history)
        try:
            talos_internals.reduce(scan)
        except (ValueError, LookupError, TypeError, OSError) as error:
            if scan.reduction_method != "gamify":
                raise
            notify(  # It is edited by hand, and read again after each trial.
                f"{self._folder / 'gamify.json'} disables no more values until it is "
                f"corrected ({error!r}). For a new one, delete it and run the cell again."
            )
        self._pending = deque(scan.param_object.param_index)


def _talos_scan(reduction: Reduction, space: Space, plan: list[Point], run: StoredRun) -> Any:
    """A stand-in for the `Scan` that Talos's reducers get. It holds the planned points."""
    listed = space.listed_values()
    grid = {name: listed.get(name) or [p.params.get(name) for p in plan] for name in space.given}
    points = ParamSpace(dict(grid), round_limit=1, random_method="korobov_matrix")
    points.param_space = np.empty((len(plan), len(grid)), dtype=object)
    for row, point in enumerate(plan):
        for column, name in enumerate(grid):
            points.param_space[row, column] = point.params.get(name)
    scan = SimpleNamespace(
        **vars(reduction),
        param_object=points,
        params=grid,
        performance_target=None,
        seed=run.header.seed % 2**32,
        experiment_name=str(run.path),  # With the id below, it names gamify's file.
    )
    talos_internals.prepare_for_reducers(scan, list(grid), experiment_id="gamify")
    return scan
