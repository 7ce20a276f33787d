"""A tuner's oracle as it was before any trial, and what is known of the four stock kinds."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from keras_tuner import HyperModel, HyperParameters, Oracle
from keras_tuner.engine.hyperparameters import Fixed, Float, HyperParameter, Int
from keras_tuner.oracles import (
    BayesianOptimizationOracle,
    GridSearchOracle,
    HyperbandOracle,
    RandomSearchOracle,
)

from tpu_magic.common.interval import Interval
from tpu_magic.search.limits import MOST_TRIALS
from tpu_magic.upstream import tuner_internals

STOCK = (RandomSearchOracle, GridSearchOracle, BayesianOptimizationOracle, HyperbandOracle)
# These change which trial comes next. The others only say when to stop, or count elsewhere.
_STEERING = ("tune_new_entries", "max_epochs", "factor", "num_initial_points", "alpha", "beta")
_as_written: WeakKeyDictionary[Oracle, dict[str, Any]] = WeakKeyDictionary()


def noting_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    """A tuner that reloads its project replaces them by the stored ones, and so loses an edit."""

    @wraps(constructor)
    def construct(oracle: Oracle, *args: Any, **kwargs: Any) -> None:
        constructor(oracle, *args, **kwargs)
        noted = _as_written[oracle] = _arguments_of(oracle)
        if not inspect.signature(constructor).bind(oracle, *args, **kwargs).arguments.get("seed"):
            del noted["seed"]  # It is a random one, and the project's own must stay.

    return construct


def new_oracle(old: Oracle, hypermodel: HyperModel, stored: HyperParameters | None) -> Oracle:
    """One with no trials, and only the hyperparameters that were given to the tuner.

    `stored` are those, as the project's last scan knew them.
    """
    arguments = _arguments_of(old) | ({} if stored is None else {"hyperparameters": stored})
    arguments |= _as_written.get(old, {})
    # The scan has its own rules for failures.
    arguments |= {"max_trials": old.max_trials, "max_consecutive_failed_trials": None}
    arguments = {name: arguments[name] for name in inspect.signature(type(old)).parameters}
    given = _without_declared(type(old), arguments, hypermodel)
    oracle = type(old)(**arguments | {"hyperparameters": given})
    oracle.verbose = 0  # Its display would clear the cell.
    return oracle


def steering_of(oracle: Oracle) -> tuple[Any, ...]:
    return type(oracle).__name__, *(getattr(oracle, name, None) for name in _STEERING)


def planned_trials(oracle: Oracle, grid_size: int | None) -> int | None:
    """How many trials it gives at most, as far as is known."""
    if isinstance(oracle, HyperbandOracle):
        iterations = oracle.hyperband_iterations
        is_endless = iterations == float("inf")
        return None if is_endless else iterations * tuner_internals.hyperband_trials(oracle)
    may_repeat = isinstance(oracle, BayesianOptimizationOracle)
    ends_with_grid = not may_repeat and grid_size and grid_size <= MOST_TRIALS
    return min(filter(None, [oracle.max_trials, ends_with_grid and grid_size]), default=None)


def needs_results(oracle: Oracle, unfinished: list[Any]) -> bool:
    """Whether its next trial could depend on how the `unfinished` ones end."""
    if unfinished and isinstance(oracle, BayesianOptimizationOracle):
        random = oracle.num_initial_points or 3 * max(len(oracle.hyperparameters.space), 1)
        return sum(each.status != "FAILED" for each in oracle.trials.values()) >= random
    if unfinished and isinstance(oracle, HyperbandOracle):
        # Only the trials of one round are independent, so look at the next and take it back.
        state = copy.deepcopy(oracle.get_state())
        following = oracle.populate_space("next").get("values") or {}
        oracle.set_state(state)
        last = unfinished[-1].hyperparameters.values
        return any(following.get(name) != last[name] for name in ("tuner/bracket", "tuner/round"))
    return False


def as_params(hp: HyperParameters) -> dict[str, Any]:
    """The space in the form of `scan`'s `params`."""
    params: dict[str, Any] = {}
    for each in hp.space:
        values, earlier = _values_of(each), params.get(each.name)
        if isinstance(values, list) and isinstance(earlier, list):  # Under another condition.
            values = list(dict.fromkeys([*earlier, *values]))
        params[each.name] = values
    return params


def _values_of(entry: HyperParameter) -> Any:
    if isinstance(entry, Fixed):
        return [entry.value]
    if isinstance(entry, Int) and entry.sampling == "linear":
        return range(entry.min_value, entry.max_value + 1, entry.step or 1)
    if isinstance(entry, Int | Float) and entry.step is None:
        step = 1 if isinstance(entry, Int) else None
        return Interval(entry.min_value, entry.max_value, entry.sampling == "log", step)
    return list(entry.values)


def _arguments_of(oracle: Oracle) -> dict[str, Any]:
    names = inspect.signature(type(oracle)).parameters
    return {name: getattr(oracle, name) for name in names} | {"hyperparameters": oracle.get_space()}


def _without_declared(
    kind: type[Oracle], arguments: dict[str, Any], hypermodel: HyperModel
) -> HyperParameters:
    """A tuner adds the hypermodel's names to those it was given. They must not outlive an edit."""
    known = arguments["hyperparameters"].get_config()
    if known["space"]:
        only_values = HyperParameters.from_config(known | {"space": []})
        probe = kind(**arguments | {"hyperparameters": only_values})
        with suppress(Exception):  # It may depend on a name that was given.
            tuner_internals.explore_space(probe, hypermodel)
        declared = probe.get_space().get_config()["space"]
        while known["space"] and known["space"][-1] in declared:
            known["space"].pop()
    names = {entry["config"]["name"] for entry in known["space"]}
    known["values"] = {name: value for name, value in known["values"].items() if name in names}
    return HyperParameters.from_config(known)
