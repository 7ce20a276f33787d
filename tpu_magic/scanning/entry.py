"""`scan` and its arguments."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tpu_magic import storage
from tpu_magic.common.arguments import refuse_unknown
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import saying_once
from tpu_magic.common.scan_flags import takes_flags
from tpu_magic.scanning.data import ScanData, Splits
from tpu_magic.scanning.loop import Rules
from tpu_magic.scanning.options import (
    REPLACED_OPTIONS,
    Limits,
    checked_seed,
    require_one_of,
    require_switches,
)
from tpu_magic.scanning.request import Request
from tpu_magic.scanning.result import ScanResult
from tpu_magic.scanning.search.objective import Objective
from tpu_magic.scanning.search.space import Space
from tpu_magic.scanning.talos_adapter import Reduction, unpack_space
from tpu_magic.scanning.trials.runner import Setup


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
    time_limit: str | None = None,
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
    **unknown: Any,
) -> ScanResult:
    """Call `model(x_train, y_train, x_val, y_val, params)` for each trial, on every device.

    Each finished trial is stored in `directory/experiment_name`, and calling `scan` again runs
    only what is missing. The arguments up to `save_models` are those of `talos.Scan`. The rest:

    metric, direction: what ranks trials. By default "val_loss"; "min" or "max" is inferred.
    keep: "best" gives each trial the weights and metrics of its best epoch, not its "last".
    retry: run failed trials again.
    fresh: start a new run even if one matches.
    search: "grid", "random", "tpe" or an Optuna sampler.
    prune: "median", "hyperband" or an Optuna pruner.
    fast: False trains with Keras's own step functions, a batch at a time.
    workers, cluster: run trials in parallel, on a local Ray or on the one at an address.
    """
    refuse_unknown("scan", unknown, list(inspect.signature(scan).parameters)[:-1], REPLACED_OPTIONS)
    with saying_once():
        _check_model(model)
        require_one_of("keep", keep, ("last", "best"))
        require_switches(retry=retry, fresh=fresh, fast=fast, minimize_loss=minimize_loss)
        experiment = storage.experiment_folder(directory, experiment_name)
        params, points, own_time_limit = unpack_space(params)
        limits = Limits.asked(
            fraction=fraction_limit,
            rounds=round_limit,
            method=random_method,
            boolean=boolean_limit,
            time=time_limit or own_time_limit,
            target=performance_target,
        )
        steers = keep == "best" or prune is not None or search != "grid"
        objective = Objective.asked(metric, direction, steers=steers)
        reduction = Reduction(
            reduction_method,
            reduction_interval,
            reduction_window,
            reduction_threshold,
            reduction_metric,
            minimize_loss,
        )
        space = Space(params, as_grid=search == "grid")
        data = ScanData.given(x, y, x_val, y_val, val_split, multi_input)
        request = Request(
            data=data,
            space=space,
            points=points,
            search=search,
            rules=Rules(
                objective,
                limits,
                reduction,
                prune,
                print_params,
                not disable_progress_bar,
                bool(save_weights or save_models),
            ),
            setup=Setup(
                model=model,
                splits=Splits(data, []),  # Until the run, and so the seed of the split, is known.
                metric=objective.metric,
                direction=objective.direction,
                keep=keep,
                fast=fast,
                clear_session=clear_session,
                dtype_policy=_dtype_policy(),
                prunes=prune is not None,
                choices={name: choices.values for name, choices in space.choices.items()},
            ),
            seed=checked_seed(seed),
            retry=retry,
            workers=workers,
            cluster=cluster,
        )
        return request.run(experiment, experiment_name, fresh)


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


def _dtype_policy() -> str:
    keras = sys.modules.get("keras")
    return "float32" if keras is None else keras.config.dtype_policy().name
