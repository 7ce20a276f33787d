"""Running each `tuner.search(...)` as `scan(...)`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from keras_tuner import HyperModel, Tuner
from keras_tuner.engine.base_tuner import BaseTuner
from keras_tuner.engine.tuner import maybe_distribute
from keras_tuner.oracles import BayesianOptimizationOracle, HyperbandOracle

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.common.patching import wrapped
from tpu_magic.common.scan_flags import ScanCell
from tpu_magic.data.splits import Splits
from tpu_magic.scanning import scan
from tpu_magic.scanning.result import ScanResult
from tpu_magic.search.seams import Sampler
from tpu_magic.search.space import GrowingSpace
from tpu_magic.storage import Ranking, StoredRun
from tpu_magic.tuning import oracles
from tpu_magic.tuning.arguments import Call, parted
from tpu_magic.tuning.model_function import Parents, model_function
from tpu_magic.tuning.project import Project
from tpu_magic.tuning.searcher import OracleSearch
from tpu_magic.upstream import tuner_internals

_FLAGS = {
    *("cv", "repeats", "confirm", "refit", "constraints", "time_limit", "prune", "keep_models"),
    *("retry", "fresh", "ignore_changes", "together", "fast", "workers", "cluster"),
    *("disable_progress_bar", "print_params", "clear_session"),
}
# What the tuner takes in place of a flag.
_ARGUMENTS = {
    "metric": "objective",
    "direction": "objective",
    "directory": "directory",
    "seed": "seed",
    "round_limit": "max_trials",
    "fraction_limit": "max_trials",
}
_FLAGS_NOT_FOR = {
    BayesianOptimizationOracle: ("prune",),  # It learns from whole trials.
    HyperbandOracle: ("prune", "keep_models", "workers", "cluster"),  # Promotions need the models.
}
_USUAL_FAILURES = 3  # The default of `max_consecutive_failed_trials`.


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
        for kind in oracles.STOCK:
            stack.enter_context(wrapped(kind, "__init__", oracles.noting_arguments))
        yield


class _TunerSampler(Sampler):
    def __init__(self, tuner: Tuner, call: Call, project: Project) -> None:
        hypermodel, self._project = tuner.hypermodel, project
        oracle = self.oracle = oracles.new_oracle(tuner.oracle, hypermodel, project.given)
        self._given, declared = oracle.get_space(), oracle.get_space()
        hypermodel.declare_hyperparameters(declared)
        tuner_internals.explore_space(oracle, hypermodel)
        self._parents = Parents() if isinstance(oracle, HyperbandOracle) else None
        self.space = GrowingSpace(oracles.as_params(oracle.hyperparameters))
        self.model = model_function(tuner, call, declared, self._parents)
        self.search: OracleSearch | None = None
        self.name = type(tuner).__name__
        self.settings = {"the tuner": oracles.steering_of(oracle)}
        is_own_class = type(hypermodel).build is not HyperModel.build
        self.source = type(hypermodel).build if is_own_class else hypermodel.build
        self.expects_failures = tuner.oracle.max_consecutive_failed_trials > _USUAL_FAILURES

    def searcher(self, run: StoredRun, splits: Splits, ranking: Ranking) -> OracleSearch:
        self._project.claim(self._given)
        if self._parents:
            self._parents.run, self._parents.ranking = run, ranking
        self.search = OracleSearch(self.oracle, self.space, self.model, run, splits)
        return self.search


def _scan(
    tuner: Tuner, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Mapping[str, Any]
) -> ScanResult:
    _check_flags(tuner, flags)
    with maybe_distribute(tuner.distribution_strategy):
        pass  # The cell's scope refuses any strategy but its own.
    data, call = parted(tuner.hypermodel, args, kwargs, flags)
    project = Project(tuner)
    sampler = _TunerSampler(tuner, call, project)
    options: dict[str, Any] = {"fresh": True} if project.is_new and "fresh" not in flags else {}
    if tuner.executions_per_trial != 1:
        options["repeats"] = tuner.executions_per_trial
    tuner.on_search_begin()
    try:
        result = scan(
            data,
            None,
            sampler.space,
            sampler.model,
            project.experiment.name,
            directory=project.experiment.parent,
            search=sampler,
            seed=sampler.oracle.seed,
            metric=sampler.oracle.objective.name,
            direction=sampler.oracle.objective.direction,
            keep="best",
            **options,
        )
    finally:  # After an interrupt too, the tuner has the trials so far.
        if search := sampler.search:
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
    return None if type(tuner.oracle) in oracles.STOCK else "the tuner has its own oracle"


def _check_flags(tuner: Tuner, flags: Mapping[str, Any]) -> None:
    for name in flags:
        if name not in _FLAGS or name in _FLAGS_NOT_FOR.get(type(tuner.oracle), ()):
            instead = f", and give the tuner `{_ARGUMENTS[name]}=`" if name in _ARGUMENTS else ""
            raise TpuMagicError(
                f"`{_spelt(name)}` does not apply to a search of KerasTuner's "
                f"{type(tuner).__name__}. Remove it{instead}."
            )


def _spelt(flag: str) -> str:
    return "--" + flag.replace("_", "-")
