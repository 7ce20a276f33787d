"""`scan`'s arguments, checked before anything is connected, written or trained."""

import inspect
import os
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, fields, replace
from datetime import datetime, timedelta
from importlib import import_module
from numbers import Integral
from typing import Any, Literal

from tpu_magic.common.arguments import positive_integer, require_one_of, require_switch
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.data.splits import ScanData, Splits
from tpu_magic.scanning.result.scan_result import ScanResult
from tpu_magic.search.folds import Folds
from tpu_magic.search.halving import Halving
from tpu_magic.search.limits import MOST_TRIALS, Limits, too_many_trials
from tpu_magic.search.objective import (
    checked_ranking,
    lower_is_better,
    require_metric,
    unknown_direction,
    why_unranked,
)
from tpu_magic.search.result_tables import OWN_COLUMNS, metric_names, numeric_columns
from tpu_magic.search.seams import Pruner, Sampler, Searcher
from tpu_magic.search.space import Point, Space
from tpu_magic.search.talos_adapter import (
    GridSearch,
    Reduction,
    check_grid,
    plan_grid,
    unpack_space,
)
from tpu_magic.storage import Result, RunWriter, experiment_folder

_MOST_REPEATS = 1000


@dataclass(eq=False, repr=False)
class Options:
    """The arguments of `scan`, which documents them, and the objects that they add up to."""

    x: Any
    y: Any
    params: Any
    model: Callable[..., Any]
    experiment_name: str
    _: KW_ONLY
    x_val: Any = None
    y_val: Any = None
    val_split: float = 0.3
    multi_input: bool = False
    random_method: str = "uniform_mersenne"
    seed: int | None = None
    performance_target: Sequence[Any] | None = None
    fraction_limit: float | None = None
    round_limit: int | None = None
    time_limit: str | timedelta | datetime | None = None
    boolean_limit: Callable[[dict[str, Any]], bool] | None = None
    reduction_method: str | Callable[[Any], Any] | None = None
    reduction_interval: int = 50
    reduction_window: int = 20
    reduction_threshold: float = 0.2
    reduction_metric: str = "val_acc"
    minimize_loss: bool = False
    disable_progress_bar: bool = False
    print_params: bool = False
    clear_session: bool = True
    save_weights: bool = True
    save_models: bool = False
    metric: str | None = None
    direction: str | None = None
    directory: str | os.PathLike[str] = "."
    keep: str = "last"
    retry: bool = False
    fresh: bool = False
    search: Any = "grid"
    prune: Any = None
    fast: bool = True
    workers: int | None = None
    cluster: str | None = None
    ignore_changes: Collection[str] | bool = ()
    cv: Any = None
    groups: Any = None
    repeats: int = 1
    confirm: int | None = None
    together: int | str = "auto"
    start_with: Sequence[Mapping[str, Any]] | ScanResult | None = None
    keep_models: int | None = None
    refit: bool | None = None
    constraints: Sequence[str] = ()

    def __post_init__(self) -> None:
        self._check_plain_values()
        self.experiment = experiment_folder(self.directory, self.experiment_name)
        # A Talos `ParamSpace` has chosen its points already.
        params, self.points, own_time_limit = unpack_space(self.params)
        self.limits = Limits(
            fraction=self.fraction_limit,
            rounds=self.round_limit,
            method=self.random_method,
            boolean=self.boolean_limit,
            time=own_time_limit if self.time_limit is None else self.time_limit,
            target=self.performance_target,
        )
        self.sampler = self.search if isinstance(self.search, Sampler) else None
        # A sampler's adapter has made both, and checked them.
        self.space: Space = params if self.sampler else Space(params, as_grid=self.search == "grid")
        self.data: ScanData = self.x if self.sampler else self._checked_data()
        self.folds = Folds(self.cv, self.data)
        self.reduction = Reduction(*(getattr(self, each.name) for each in fields(Reduction)))
        self.ranking = checked_ranking(self.metric, self.direction, self.constraints)
        self.has_workers = self.workers is not None or self.cluster is not None
        self.has_optuna_pruner = self.prune not in (None, "halving")
        if self.refit:
            self.data.joined(rows=slice(1))
        self._check_directions()
        self._check_search()

    def _check_plain_values(self) -> None:
        _check_model(self.model)
        if self.metric in OWN_COLUMNS:
            raise TpuMagicError(
                f"`metric` is {self.metric!r}, a column of the table's own. Rename it."
            )
        require_one_of("keep", self.keep, ("last", "best"))
        for option in ("retry", "fresh", "fast", "minimize_loss"):
            require_switch(option, getattr(self, option))
        if self.refit is not None:
            self.refit = require_switch("refit", self.refit)
        self.seed = _checked_seed(self.seed)
        self.width = _checked_width(self.together)
        self.repeats = _optional_count("repeats", self.repeats, _MOST_REPEATS) or 1
        self.finalists = _optional_count("confirm", self.confirm) or 0
        self.keep_models = _optional_count("keep_models", self.keep_models)
        for option in ("save_weights", "save_models"):
            if isinstance(value := getattr(self, option), str) and value:
                notify(
                    f"`{option}={value!r}` counts as True, so every trial's model is saved. To "
                    "keep only the best, pass `keep_models=1`."
                )
        self.save_models = bool(self.save_weights or self.save_models)

    def _checked_data(self) -> ScanData:
        given = self.x, self.y, self.x_val, self.y_val, self.val_split, self.multi_input
        return ScanData.given(*given, groups=self.groups, has_folds=self.cv is not None)

    def _check_search(self) -> None:
        limits, size = self.limits, self.space.size
        self.is_open_ended = False  # Whether only the clock ends the search.
        if self.search != "grid" and not self.sampler:
            names = ("grid", "random", "tpe")
            _require_optuna("search", self.search, "sample_independent", names, "sampler")
            self.is_open_ended = limits.is_open_ended(size)
            if not self.is_open_ended and limits.count(size) > MOST_TRIALS:
                raise too_many_trials(limits.count(size))
            if self.reduction_method is not None or self.points is not None:
                what = "`reduction_method`" if self.points is None else "A `ParamSpace`"
                raise TpuMagicError(f"{what} works only on a grid. Remove it, or remove `search`.")
        elif self.points is None and not self.sampler:
            check_grid(self.space, limits)
        if self.has_optuna_pruner:
            names = ("halving", "median", "hyperband")
            _require_optuna("prune", self.prune, "prune", names, "pruner")

    @property
    def steering(self) -> str | None:
        """An option that acts on the trials' scores while the scan runs."""
        if self.keep == "best":
            return "`keep='best'`"
        if self.prune is not None:
            return "`prune`"
        return None if self.search in ("grid", "random") else "`search`"

    def _check_directions(self) -> None:
        ranking = self.ranking
        if self.steering and ranking.direction is None:
            cause = unknown_direction(ranking.metric, is_bare=not self.metric)
            raise TpuMagicError(f"{self.steering} must know which way is better, and {cause}")
        self.reduction.following(ranking)
        if self.limits.target:
            metric, _, said = self.limits.target
            lower_is_better(ranking, "`performance_target`", metric, said)

    def note_bare_numbers(self, results: Iterable[Result]) -> None:
        """A bare number may be a loss or an accuracy, though it is stored as the default metric."""
        if not (self.metric or self.direction) and any(result.is_unnamed for result in results):
            self.ranking = replace(self.ranking, direction=None)

    def check_against(self, completed: Sequence[Result], *, has_folds: bool) -> None:
        """Refuse an option at the first evaluation that shows it wrong, and not hours later."""
        reported, ranking = metric_names(completed), self.ranking
        if self.metric or self.steering:
            require_metric("metric", ranking.metric, reported)
        if self.reduction.reads_metric:
            require_metric("reduction_metric", self.reduction_metric, reported)
        if self.limits.target:
            require_metric("performance_target", self.limits.target[0], reported)
        columns = numeric_columns(reported, self.space.names_with_numbers(), has_spreads=has_folds)
        for constraint in ranking.constraints:
            require_metric("constraints", constraint.column, columns)
        self._check_directions()
        self._check_bare_number(completed[0])
        if cause := why_unranked(completed, ranking):
            notify(cause)

    def _check_bare_number(self, result: Result) -> None:
        """A bare number is stored as 'val_loss', which in the epochs of `fit` is a real loss."""
        is_misnamed = result.is_unnamed and not self.metric and self.ranking.direction == "max"
        reads_epochs = self.keep == "best" or (self.prune is not None and not result.reported)
        is_logged = any(self.ranking.metric in curve for curve in (result.history, *result.curves))
        if is_misnamed and reads_epochs and is_logged:
            raise TpuMagicError(
                f"With `direction='max'`, {self.steering} would favour the epochs with the highest "
                "'val_loss'. Name the number that the model function returns as `fit` logs it, as "
                "in `metric='val_accuracy'`."
            )

    def reason_to_wait(self, searcher_needs_results: bool) -> str | None:
        """Under "auto", why a trial cannot start before the one before it has ended, and a cure."""
        if self.together != "auto" or self.has_workers:
            return None
        if self.has_optuna_pruner:
            return "this pruner needs each trial's result first (`prune='halving'` does not)"
        if self.limits.target is not None:
            option = "`performance_target`"
        elif searcher_needs_results:
            option = "`reduction_method`" if self.search == "grid" else "the sampler"
        else:
            return None
        return f"{option} needs each trial's result first (`together=8` starts 8 without waiting)"

    def searcher(self, writer: RunWriter, taken: list[Point], splits: Splits) -> Searcher:
        """What finds further points. Those `taken` count towards a sample, even if off the grid."""
        run, space, limits = writer.run, self.space, self.limits
        if self.sampler:
            return self.sampler.searcher(run, splits, self.ranking)
        if self.search != "grid":
            from tpu_magic.search.optuna_adapter import OptunaSearch

            return OptunaSearch(self.search, space, limits, self.ranking, taken, run.header.seed)
        chosen = self.points
        grid = plan_grid(space, limits, writer) if chosen is None else space.indices_of(chosen)
        if self.prune == "halving":  # A sorted grid can put all the good settings last.
            random.Random(run.header.seed).shuffle(grid)
        done = set(space.indices_of(taken))
        plan = [index for index in grid if index not in done]
        if limits.sample is not None or chosen is not None:
            del plan[max(0, len(grid) - len(taken)) :]
        return GridSearch(space, plan, self.reduction.following(self.ranking), run)

    def pruner(self, *, has_folds: bool) -> Pruner:
        ranking, finalists = self.ranking, max(1, self.finalists)
        if self.prune is None:
            return Pruner()
        if self.prune == "halving":
            return Halving(ranking, finalists)
        from tpu_magic.search.optuna_adapter import OptunaPruning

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


def _check_model(model: Any) -> None:
    try:
        if hasattr(model, "fit") and hasattr(model, "layers"):
            raise TypeError("it is a model, and each trial needs its own")
        with suppress(ValueError):  # Some callables have no signature to check.
            inspect.signature(model).bind(*range(5))
    except TypeError as error:
        raise TpuMagicError(
            f"`model` cannot be scanned: {error}. Pass a function of "
            "`(x_train, y_train, x_val, y_val, params)` that returns `history, model`."
        ) from None


def _checked_seed(seed: Any) -> int | None:
    if seed is None:
        return None
    if not isinstance(seed, Integral) or int(seed) < 0:
        raise TpuMagicError(f"`seed` is {seed!r}. Pass a whole number of 0 or more, or None.")
    return int(seed)


def _optional_count(option: str, value: Any, most: int | None = None) -> int | None:
    if value is None:
        return None
    count = positive_integer(option, value)
    if most is not None and count > most:
        raise TpuMagicError(f"`{option}` is {value!r}, and the most is {most:,}. Pass 5, say.")
    return count


def _checked_width(together: Any) -> int | Literal["auto"]:
    if isinstance(together, str) and together == "auto":
        return "auto"
    try:
        return positive_integer("together", together)
    except TpuMagicError:
        raise TpuMagicError(
            f"`together` is {together!r}. Pass 'auto', a width such as 8, or 1 to turn it off."
        ) from None
