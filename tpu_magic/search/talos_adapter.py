"""What a scan takes from Talos: its `ParamSpace`, split, returns and options for reducers.

Contract tests hold it against the real `talos.Scan`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from talos.backends import normalise_result
from talos.parameters.ParamSpace import ParamSpace

from tpu_magic.common.arguments import positive_integer, require_one_of
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.search.objective import Objective
from tpu_magic.upstream import talos_internals

_CORRELATIONS = ("correlation", "spearman", "pearson", "kendall")


def unpack_space(params: Any) -> tuple[Any, list[dict[str, Any]] | None, str | None]:
    """The grid, the pending points and the time limit of a `ParamSpace`; else `params` itself."""
    if not isinstance(params, ParamSpace):
        return params, None, None
    rows = (params.param_space[index] for index in params.param_index)
    points = [dict(zip(params.param_keys, row, strict=True)) for row in rows]
    return {name: params.params[name] for name in params.param_keys}, points, params.time_limit


def split_rows(rows: int, val_split: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the training rows and of the validation rows."""
    shuffled, trained = np.random.default_rng(seed).permutation(rows), int(rows * (1 - val_split))
    return shuffled[:trained], shuffled[trained:]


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
