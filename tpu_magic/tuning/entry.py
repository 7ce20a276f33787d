"""Running each `tuner.search(...)` as `scan(...)`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from keras_tuner import Tuner, oracles
from keras_tuner.engine.base_tuner import BaseTuner
from keras_tuner.engine.tuner import maybe_distribute

from tpu_magic.common.arguments import ScanCell
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.common.patching import wrapped
from tpu_magic.scanning import scan
from tpu_magic.scanning.result import ScanResult
from tpu_magic.tuning.model_function import parted
from tpu_magic.tuning.project import noting_arguments
from tpu_magic.tuning.searcher import OracleSearch
from tpu_magic.upstream import tuner_internals

_FLAGS = {
    *("cv", "repeats", "confirm", "refit", "constraints", "time_limit", "prune", "keep_models"),
    *("retry", "fresh", "ignore_changes", "together", "fast", "workers", "cluster"),
    *("disable_progress_bar", "print_params", "clear_session"),
}
# The stock oracles, and the flags that each cannot take.
_ORACLES = {
    oracles.RandomSearchOracle: (),
    oracles.GridSearchOracle: (),
    oracles.BayesianOptimizationOracle: ("prune",),  # It learns from whole trials.
    oracles.HyperbandOracle: ("prune", "keep_models", "workers", "cluster"),  # It needs the models.
}


@contextmanager
def redirecting_tuners(cell: ScanCell) -> Iterator[None]:
    def redirect(own_search: Callable[..., None]) -> Callable[..., ScanResult | None]:
        @wraps(own_search)
        def search(tuner: BaseTuner, *args: Any, **kwargs: Any) -> ScanResult | None:
            cell.started_a_scan = True
            if (reason := _why_no_scan(tuner)) is None:
                return _scan(tuner, args, kwargs, cell.options)
            if cell.options:
                raise TpuMagicError(
                    f"`{_spelt(min(cell.options))}` needs a scan, and this search cannot be one, "
                    f"because {reason}. Remove the flags."
                )
            inform(f"This search runs as KerasTuner's own, on the devices, because {reason}.")
            own_search(tuner, *args, **kwargs)
            return None

        return search

    with ExitStack() as stack:
        stack.enter_context(wrapped(BaseTuner, "search", redirect))
        for kind in _ORACLES:
            stack.enter_context(wrapped(kind, "__init__", noting_arguments))
        yield


def _scan(
    tuner: Tuner, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Mapping[str, Any]
) -> ScanResult:
    for name in flags:
        if name not in _FLAGS or name in _ORACLES[type(tuner.oracle)]:
            raise TpuMagicError(
                f"`{_spelt(name)}` does not apply to a search of KerasTuner's "
                f"{type(tuner).__name__}. Remove it. The tuner takes its own `objective=`, "
                "`seed=`, `directory=` and `max_trials=`."
            )
    with maybe_distribute(tuner.distribution_strategy):
        pass  # The cell's scope refuses any strategy but its own.
    data, call = parted(tuner.hypermodel, args, kwargs, flags)
    search = OracleSearch(tuner, call)
    project = search.project
    options: dict[str, Any] = {"fresh": True} if project.is_new and "fresh" not in flags else {}
    if tuner.executions_per_trial != 1:
        options["repeats"] = tuner.executions_per_trial
    tuner.on_search_begin()
    try:
        result = scan(
            data,
            None,
            search.space,
            search.model,
            project.experiment.name,
            directory=project.experiment.parent,
            search=search,
            seed=search.oracle.seed,
            metric=search.oracle.objective.name,
            direction=search.oracle.objective.direction,
            keep="best",
            **options,
        )
    finally:  # After an interrupt too, the tuner has the trials so far.
        if search.run:
            project.write(search.oracle, search.trials(), search.run)
    tuner.on_search_end()
    return result


def _why_no_scan(tuner: BaseTuner) -> str | None:
    if not isinstance(tuner, Tuner):
        return f"a {type(tuner).__name__} trains no Keras models"
    for name in tuner_internals.TRIAL_METHODS:
        method = getattr(tuner, name, None)
        if method and not str(getattr(method, "__module__", "")).startswith("keras_tuner."):
            return f"the tuner has its own `{name}`"
    if "KERASTUNER_ORACLE_IP" in os.environ:
        return "its oracle serves several processes"
    return None if type(tuner.oracle) in _ORACLES else "the tuner has its own oracle"


def _spelt(flag: str) -> str:
    return "--" + flag.replace("_", "-")
