"""What a scan takes from Talos: ranges, sampling, the split, returns and reducers.

Contract tests hold it against the real `talos.Scan`.
"""

import random
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from talos.backends import normalise_result
from talos.parameters.ParamSpace import ParamSpace

from tpu_magic.common.arguments import positive_integer, require_one_of
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.search.objective import Objective
from tpu_magic.search.result_tables import make_table, parameter_columns
from tpu_magic.storage import TrialRecord
from tpu_magic.upstream import talos_internals

# These build an array with a place for each point of the grid.
_WHOLE_GRID_METHODS = ("sobol", "halton", "latin_matrix", "latin_sudoku", "latin_improved")
_LARGEST_WHOLE_GRID = 10_000_000
_METHODS = (
    *("uniform_mersenne", "uniform_crypto", "korobov_matrix", "quantum", "ambience"),
    *_WHOLE_GRID_METHODS,
)
_CORRELATIONS = ("correlation", "spearman", "pearson", "kendall")


def expand_range(bounds: tuple[Any, ...]) -> list[Any]:
    return talos_internals.expand_range(bounds)


def unpack_space(params: Any) -> tuple[Any, list[dict[str, Any]] | None, str | None]:
    """The grid, the pending points and the time limit of a `ParamSpace`; else `params` itself."""
    if not isinstance(params, ParamSpace):
        return params, None, None
    rows = (params.param_space[index] for index in params.param_index)
    points = [dict(zip(params.param_keys, row, strict=True)) for row in rows]
    return {name: params.params[name] for name in params.param_keys}, points, params.time_limit


def check_sampling(method: str, grid_size: int) -> None:
    require_one_of("random_method", method, _METHODS)
    if method in _WHOLE_GRID_METHODS and grid_size > _LARGEST_WHOLE_GRID:
        raise TpuMagicError(
            f"`random_method={method!r}` needs memory for each of the grid's {grid_size:,} points. "
            "Use 'uniform_mersenne' or 'korobov_matrix'."
        )


def draw_sample(count: int, grid_size: int, method: str, seed: int) -> list[int]:
    if grid_size > sys.maxsize and method.startswith("uniform"):  # Too long for a `range`.
        generator = random.Random(seed)
        return list(dict.fromkeys(generator.randrange(grid_size) for _ in range(count)))
    return talos_internals.sample_indices(count, grid_size, method, seed)


def split_rows(rows: int, val_split: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the training rows and of the validation rows."""
    numbers = np.arange(rows)
    scan = SimpleNamespace(x=numbers, y=numbers, val_split=val_split, seed=seed)
    scan.multi_input = scan.custom_val_split = False
    talos_internals.split_for_validation(scan)
    return scan.x_train, scan.x_val


def unpack_return(returned: Any) -> tuple[dict[str, float], dict[str, list[float]], Any]:
    """The last metrics, the history and the model in what a model function returned."""
    try:
        result = normalise_result(returned)
    except TypeError as error:
        cause = "" if "SFD" in str(error) else f" ({error})"  # A term that users do not know.
        raise TpuMagicError(
            f"The model function returned a {type(returned).__name__} that Talos cannot "
            f"read{cause}. End it with `return history, model`."
        ) from None
    if not result["metrics"]:
        raise TpuMagicError("The model function returned no metrics. Train for at least one epoch.")
    metrics = {name: float(value) for name, value in result["metrics"].items()}
    history = {name: list(map(float, values)) for name, values in result["history"].items()}
    return metrics, history, result["model"]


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

    def following(self, objective: Objective) -> "Reduction":
        """`minimize_loss=False` is Talos's default, and so says nothing."""
        if not self.reads_metric:
            return self
        said = True if self.minimize_loss else None
        option = "`minimize_loss`" if said else "`reduction_method`"
        lower = objective.lower_is_better(option, self.reduction_metric, said)
        return replace(self, minimize_loss=lower)


class Reducer:
    """Runs Talos's reducers on a stand-in for its `Scan`, which holds the planned points."""

    def __init__(
        self,
        reduction: Reduction,
        grid: Mapping[str, list[Any]],
        points: Sequence[Mapping[str, Any]],
        seed: int,
        run: Path,
    ) -> None:
        space = ParamSpace(dict(grid), round_limit=1, random_method="korobov_matrix")
        space.param_space = np.empty((len(points), len(grid)), dtype=object)
        for row, point in enumerate(points):
            for column, name in enumerate(grid):
                space.param_space[row, column] = point[name]
        self._scan = SimpleNamespace(
            **vars(reduction),
            param_object=space,
            params=dict(grid),
            performance_target=None,
            seed=seed,
            experiment_name=str(run),  # With the id below, it names gamify's file.
        )
        talos_internals.prepare_for_reducers(self._scan, list(grid), experiment_id="gamify")

    def reduce(self, trials: Sequence[TrialRecord], pending: Collection[int]) -> list[int] | None:
        """After the last of `trials`, which of the pending points stay. None if it is not due."""
        scan = self._scan
        if scan.reduction_method != "gamify" and len(trials) % scan.reduction_interval:
            return None
        scan.param_object.param_index = list(pending)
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
                f"{Path(scan.experiment_name, 'gamify.json')} disables no more values until it is "
                f"corrected ({error!r}). For a new one, delete it and run the cell again."
            )
        return list(scan.param_object.param_index)
