"""`scan` and its arguments."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from tpu_magic import storage
from tpu_magic.common.arguments import refuse_unknown, require_one_of
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import saying_once
from tpu_magic.common.scan_flags import takes_flags
from tpu_magic.common.spellings import REPLACED_OPTIONS
from tpu_magic.data.splits import ScanData
from tpu_magic.scanning.options import (
    Options,
    checked_seed,
    checked_width,
    optional_count,
    require_switches,
    saves_models,
)
from tpu_magic.scanning.result import ScanResult
from tpu_magic.scanning.session import run_scan
from tpu_magic.search.folds import Folds
from tpu_magic.search.limits import Limits
from tpu_magic.search.objective import Objective
from tpu_magic.search.seams import Sampler
from tpu_magic.search.space import Branch, Point, Space
from tpu_magic.search.starting_points import wishes_from, wishes_of
from tpu_magic.search.talos_adapter import Reduction, unpack_space

_MOST_REPEATS = 1000
_POINTS_OF_AN_EARLIER_RESULT = 5


@takes_flags
def scan(
    x: Any,
    y: Any,
    params: Any,
    model: Callable[..., Any],
    experiment_name: str,
    *,
    x_val: Any = None,
    y_val: Any = None,
    val_split: float = 0.3,
    multi_input: bool = False,
    random_method: str = "uniform_mersenne",
    seed: int | None = None,
    performance_target: Sequence[Any] | None = None,
    fraction_limit: float | None = None,
    round_limit: int | None = None,
    time_limit: str | timedelta | datetime | None = None,
    boolean_limit: Callable[[dict[str, Any]], bool] | None = None,
    reduction_method: str | Callable[[Any], Any] | None = None,
    reduction_interval: int = 50,
    reduction_window: int = 20,
    reduction_threshold: float = 0.2,
    reduction_metric: str = "val_acc",
    minimize_loss: bool = False,
    disable_progress_bar: bool = False,
    print_params: bool = False,
    clear_session: bool = True,
    save_weights: bool = True,
    save_models: bool = False,
    metric: str | None = None,
    direction: str | None = None,
    directory: str | os.PathLike[str] = ".",
    keep: str = "last",
    retry: bool = False,
    fresh: bool = False,
    search: Any = "grid",
    prune: Any = None,
    fast: bool = True,
    workers: int | None = None,
    cluster: str | None = None,
    ignore_changes: Collection[str] | bool = (),
    cv: Any = None,
    groups: Any = None,
    repeats: int = 1,
    confirm: int | None = None,
    together: int | str = "auto",
    start_with: Sequence[Mapping[str, Any]] | ScanResult | None = None,
    keep_models: int | None = None,
    refit: bool | None = None,
    constraints: Sequence[str] = (),
    **unknown: Any,
) -> ScanResult:
    """Call `model(x_train, y_train, x_val, y_val, params)` for each trial, on every device.

    Each finished trial is stored in `directory/experiment_name`, and calling `scan` again runs
    only what is missing. The arguments up to `save_models` are those of `talos.Scan`. The rest:

    metric, direction: what ranks trials. By default "val_loss"; "min" or "max" is inferred.
        Where the scan cannot know which way is better, no trial wins until these say.
    keep: "best" gives each trial the weights and metrics of its best epoch, not its "last".
    retry: run failed trials again.
    fresh: start a new run even if one matches.
    search: "grid", "random", "tpe" or an Optuna sampler.
    prune: "halving", "median", "hyperband" or an Optuna pruner.
    fast: False trains with Keras's own step functions, a batch at a time.
    workers, cluster: run trials in parallel, on a local Ray or on the one at an address.
    ignore_changes: names of variables whose changes start no new run, or True for any change.
    cv, groups: a number of folds, a scikit-learn splitter, or pairs of row numbers.
    repeats: how often each fold runs, with different seeds.
    confirm: how many of the best trials run again on fresh seeds and splits, to name the winner.
    together: how many evaluations may train in one device call. 1 turns that off.
    start_with: points to try first, as a list of dicts or as an earlier result.
    keep_models: keep the model files of only that many best trials.
    refit: afterwards train the winner on all rows. `best_model()` then returns that model.
        None does so only if the winner's folds cannot be averaged.
    constraints: conditions on columns of `data` that a winner meets, as "val_recall >= 0.9".
    """
    refuse_unknown("scan", unknown, list(inspect.signature(scan).parameters)[:-1], REPLACED_OPTIONS)
    with saying_once():
        _check_model(model)
        require_one_of("keep", keep, ("last", "best"))
        require_switches(
            refit=False if refit is None else refit,
            retry=retry,
            fresh=fresh,
            fast=fast,
            minimize_loss=minimize_loss,
        )
        experiment = storage.experiment_folder(directory, experiment_name)
        params, points, own_time_limit = unpack_space(params)
        limits = Limits.asked(
            fraction=fraction_limit,
            rounds=round_limit,
            method=random_method,
            boolean=boolean_limit,
            time=own_time_limit if time_limit is None else time_limit,
            target=performance_target,
        )
        if isinstance(search, Sampler):  # Its adapter has checked them.
            space, data = params, x
        else:
            space = Space(params, as_grid=search == "grid")
            data = ScanData.given(
                x, y, x_val, y_val, val_split, multi_input, groups=groups, has_folds=cv is not None
            )
        options = Options(
            model=model,
            experiment=experiment,
            experiment_name=experiment_name,
            fresh=fresh,
            ignore_changes=ignore_changes,
            seed=checked_seed(seed),
            data=data,
            folds=Folds(cv, data),
            repeats=optional_count("repeats", repeats, _MOST_REPEATS) or 1,
            space=space,
            points=points,
            start_with=_wishes(start_with, space),
            search=search,
            prune=prune,
            limits=limits,
            reduction=Reduction(
                reduction_method,
                reduction_interval,
                reduction_window,
                reduction_threshold,
                reduction_metric,
                minimize_loss,
            ),
            objective=Objective.asked(metric, direction, constraints),
            confirm=optional_count("confirm", confirm) or 0,
            refit=None if refit is None else bool(refit),
            retry=retry,
            keep=keep,
            fast=fast,
            together=checked_width(together),
            clear_session=clear_session,
            workers=workers,
            cluster=cluster,
            save_models=saves_models(save_weights, save_models),
            keep_models=optional_count("keep_models", keep_models),
            print_params=print_params,
            show=not disable_progress_bar,
        )
        return run_scan(options)


def _wishes(start_with: Any, space: Space) -> list[tuple[Branch, Point]]:
    if isinstance(start_with, ScanResult):
        ranking = start_with._contenders()  # noqa: SLF001 (Our own, and kept from users.)
        return wishes_from(ranking[:_POINTS_OF_AN_EARLIER_RESULT], space)
    return [] if start_with is None else wishes_of(start_with, space)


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
