"""The parts of Talos that its `Scan` is made of, and that it does not document."""

import sys
from collections.abc import Collection, Mapping
from types import FrameType
from typing import Any

from tpu_magic.upstream.names import PrivateName

_DOMAINS = PrivateName("talos.parameters.ParamSpace", "normalize_domains")
_SAMPLE = PrivateName("talos.reducers.sample_reducer", "sample_reducer")
_REDUCE = PrivateName("talos.reducers.reduce_run", "reduce_run")
_REDUCERS = PrivateName("talos.reducers.reduce_run", "_REDUCERS")
_ENTROPY = PrivateName("talos.experiment.runner", "_entropy")
_ENCODE = PrivateName("talos.experiment.serialization", "encode")
_DECODE = PrivateName("talos.experiment.serialization", "decode")
# Talos's functions that choose trials by sorting a scan's `data`, with their modules.
_CHOOSERS = {
    ("talos.commands.analyze", "best_params"),
    ("talos.commands.evaluate", "evaluate_models"),
    ("talos.autom8.autopredict", "AutoPredict"),
}


def winner_sought() -> tuple[str, bool] | None:
    """Its `metric` and `asc`, if the caller was called to pick a model, as for `Deploy`."""
    frame = sys._getframe(2)
    if _place_of(frame) != ("talos.utils.best_model", "best_model"):
        return None
    return frame.f_locals["metric"], frame.f_locals["asc"]


def calling_chooser() -> str | None:
    """Its name, if the caller was called by a function that takes the best trials."""
    place = _place_of(sys._getframe(2))
    return place[1] if place in _CHOOSERS else None


def _place_of(frame: FrameType) -> tuple[Any, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def expand_range(bounds: tuple[Any, ...]) -> list[Any]:
    return list(_DOMAINS.get()({"range": bounds})["range"])


def sample_indices(count: int, grid_size: int, method: str, seed: int) -> list[int]:
    return [int(index) for index in _SAMPLE.get()(count, grid_size, method, seed)]


def reducer_names() -> Collection[str]:
    return list(_REDUCERS.get())


def prepare_for_reducers(scan: Any, parameters: list[str], experiment_id: str) -> None:
    scan._param_dict_keys, scan._experiment_id = parameters, experiment_id


def reduce(scan: Any) -> None:
    _REDUCE.get()(scan)


def learning_entropy(history: Mapping[str, list[float]]) -> dict[str, float]:
    return dict(_ENTROPY.get()(history))


def stored_form(value: Any) -> Any:
    """`value` as in Talos's own run folders. Raises ValueError if Talos could not read it back."""
    stored = _ENCODE.get()(value)
    _DECODE.get()(stored)
    return stored
