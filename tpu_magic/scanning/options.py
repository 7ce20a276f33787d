"""`scan`'s options, checked before anything is connected, written or trained."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tpu_magic.common.arguments import positive_integer, require_one_of
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.data.splits import ScanData, Splits
from tpu_magic.search import grid_search
from tpu_magic.search.folds import Folds
from tpu_magic.search.grid_search import GridSearch
from tpu_magic.search.halving import Halving
from tpu_magic.search.limits import MOST_TRIALS, Limits, too_many_trials
from tpu_magic.search.objective import Objective
from tpu_magic.search.plan import ResumePlan
from tpu_magic.search.seams import Pruner, Sampler, Searcher
from tpu_magic.search.space import Branch, Point, Space
from tpu_magic.search.starting_points import starting_points
from tpu_magic.search.talos_adapter import Reduction
from tpu_magic.storage import RunWriter, StoredRun


@dataclass(frozen=True, kw_only=True)
class Options:
    """`scan`'s checked arguments, under their own names unless several have become one object."""

    model: Callable[..., Any]
    experiment: Path
    experiment_name: str
    fresh: bool
    ignore_changes: Any
    seed: int | None

    data: ScanData
    folds: Folds
    repeats: int

    space: Space
    points: list[dict[str, Any]] | None  # The points that a Talos `ParamSpace` has chosen already.
    start_with: Sequence[tuple[Branch, Point]]
    search: Any
    prune: Any
    limits: Limits
    reduction: Reduction
    objective: Objective
    confirm: int  # How many finalists, which may be none.
    refit: bool | None  # None: only if the winner's folds cannot be averaged.
    retry: bool

    keep: str
    fast: bool
    together: int | Literal["auto"]
    clear_session: bool
    workers: int | None
    cluster: str | None

    save_models: bool
    keep_models: int | None
    print_params: bool
    show: bool

    def __post_init__(self) -> None:
        if self.refit:
            self.data.joined(rows=slice(1))
        self.check_directions(self.objective)
        limits, size = self.limits, self.space.size
        if self.search != "grid" and not self.sampler:
            names = ("grid", "random", "tpe")
            _require_optuna("search", self.search, "sample_independent", names, "sampler")
            if not self.is_open_ended and limits.count(size) > MOST_TRIALS:
                raise too_many_trials(limits.count(size))
            if self.reduction.reduction_method is not None or self.points is not None:
                what = "`reduction_method`" if self.points is None else "A `ParamSpace`"
                raise TpuMagicError(f"{what} works only on a grid. Remove it, or remove `search`.")
        elif self.points is None and not self.sampler:
            grid_search.check_grid(self.space, limits)
        if self.prune not in (None, "halving"):
            names = ("halving", "median", "hyperband")
            _require_optuna("prune", self.prune, "prune", names, "pruner")

    @property
    def sampler(self) -> Sampler | None:
        return self.search if isinstance(self.search, Sampler) else None

    @property
    def has_workers(self) -> bool:
        return self.workers is not None or self.cluster is not None

    @property
    def is_open_ended(self) -> bool:
        """Whether only the clock ends the search."""
        is_optuna = self.search != "grid" and not self.sampler
        return is_optuna and self.limits.is_open_ended(self.space.size)

    @property
    def steering(self) -> str | None:
        """An option that acts on the trials' scores while the scan runs."""
        if self.keep == "best":
            return "`keep='best'`"
        if self.prune is not None:
            return "`prune`"
        return None if self.search in ("grid", "random") else "`search`"

    def check_directions(self, objective: Objective) -> None:
        if self.steering:
            objective.require_direction(self.steering)
        self.reduction.following(objective)
        if self.limits.target:
            metric, _, lower_is_better = self.limits.target
            objective.lower_is_better("`performance_target`", metric, lower_is_better)

    def reason_to_wait(self, searcher_needs_results: bool) -> str | None:
        """Under "auto", why a trial cannot start before the one before it has ended, and a cure."""
        if self.together != "auto" or self.has_workers:
            return None
        if self.prune not in (None, "halving"):
            return "this pruner needs each trial's result first (`prune='halving'` does not)"
        if self.limits.target is not None:
            option = "`performance_target`"
        elif searcher_needs_results:
            option = "`reduction_method`" if self.search == "grid" else "the sampler"
        else:
            return None
        return f"{option} needs each trial's result first (`together=8` starts 8 without waiting)"

    def plan(self, run: StoredRun, folds: int) -> ResumePlan:
        places = [(fold, repeat) for repeat in range(self.repeats) for fold in range(folds)]
        stored = [Point(t.params, t.keys) for _, t in sorted(run.started.items())]
        starts = starting_points(self.start_with, stored, self.limits, run.header.seed)
        return ResumePlan(
            run,
            self.space,
            self.limits,
            starts,
            places,
            retry=self.retry,
            prunes=self.prune is not None,
            # Halving reviews its verdicts itself.
            judged_by=None if self.prune in (None, "halving") else self.objective.ranking,
        )

    def searcher(self, writer: RunWriter, taken: list[Point], splits: Splits) -> Searcher:
        space, limits = self.space, self.limits
        if self.sampler:
            return self.sampler.searcher(writer.run, splits, self.objective.ranking)
        if self.search != "grid":
            from tpu_magic.search.optuna_search import OptunaSearch

            seed = writer.run.header.seed
            return OptunaSearch(self.search, space, limits, self.objective.ranking, taken, seed)
        if self.points is None:
            plan = grid_search.plan_grid(space, limits, writer)
        else:
            plan = grid_search.plan_of_points(space, self.points)
        if self.prune == "halving":  # A sorted grid can put all the good settings last.
            random.Random(writer.run.header.seed).shuffle(plan)
        is_sample = limits.sample is not None or self.points is not None
        reduction = self.reduction.following(self.objective)
        return GridSearch(space, plan, taken, reduction, writer, is_sample=is_sample)

    def pruner(self, *, has_folds: bool) -> Pruner:
        ranking, finalists = self.objective.ranking, max(1, self.confirm)
        if self.prune is None:
            return Pruner()
        if self.prune == "halving":
            return Halving(ranking, finalists)
        from tpu_magic.search.optuna_pruning import OptunaPruning

        return OptunaPruning(self.prune, ranking, finalists, between_folds=has_folds)


def _require_optuna(option: str, value: Any, method: str, names: Sequence[str], kind: str) -> None:
    if not hasattr(value, method) or isinstance(value, type):
        require_one_of(option, value, names, f", or an instance of an Optuna {kind}")
    try:
        import_module("optuna")
    except ImportError:
        raise TpuMagicError(
            f'`{option}` needs Optuna. Install it with `pip install "tpu_magic[optuna]"`, or with '
            "`%pip install optuna` in a notebook."
        ) from None


def require_switches(**switches: Any) -> None:
    """The text "False" is true to Python."""
    for option, value in switches.items():
        if not isinstance(value, Integral | np.bool_):
            raise TpuMagicError(f"`{option}` is {value!r}. Pass True or False.")


def checked_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise TpuMagicError(f"`seed` is {seed!r}. Pass a whole number of 0 or more, or None.")
    return int(seed)


def optional_count(option: str, value: Any, most: int | None = None) -> int | None:
    if value is None:
        return None
    count = positive_integer(option, value)
    if most is not None and count > most:
        raise TpuMagicError(f"`{option}` is {value!r}, and the most is {most:,}. Pass 5, say.")
    return count


def checked_width(together: Any) -> int | Literal["auto"]:
    if isinstance(together, str) and together == "auto":
        return "auto"
    try:
        return positive_integer("together", together)
    except TpuMagicError:
        raise TpuMagicError(
            f"`together` is {together!r}. Pass 'auto', a width such as 8, or 1 to turn it off."
        ) from None


def saves_models(save_weights: Any, save_models: Any) -> bool:
    for option, value in {"save_weights": save_weights, "save_models": save_models}.items():
        if isinstance(value, str) and value:
            notify(
                f"`{option}={value!r}` counts as True, so every trial's model is saved. To keep "
                "only the best, pass `keep_models=1`."
            )
    return bool(save_weights or save_models)
