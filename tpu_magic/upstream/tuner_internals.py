"""The parts of KerasTuner that its `search` is made of, and that it does not document."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_POPULATE, _COMPILE, _TENSORBOARD, _WEIGHTS, _BUILD_CONFIG = (
    PrivateName("keras_tuner.Tuner", name)
    for name in (
        "_populate_initial_space",
        "_override_compile_args",
        "_configure_tensorboard_dir",
        "_get_checkpoint_fname",
        "_get_build_config_fname",
    )
)
_SAVE_TRIAL, _SET_FOLDER = (
    PrivateName("keras_tuner.Oracle", name) for name in ("_save_trial", "_set_project_dir")
)
_BRACKETS, _ROUND_SIZE = (
    PrivateName("keras_tuner.HyperbandOracle", name) for name in ("_get_num_brackets", "_get_size")
)
_VALIDATE, _AS_METRICS = (
    PrivateName("keras_tuner.src.engine.tuner_utils", name)
    for name in ("validate_trial_results", "convert_to_metrics_dict")
)
# The methods of a tuner that its `search` calls for each trial, and that a scan does not.
TRIAL_METHODS = (
    *("run_trial", "_build_and_fit_model", "_try_build", "_build_hypermodel", "load_model"),
    *("pre_create_trial", "on_trial_begin", "on_trial_end", "on_epoch_begin", "on_epoch_end"),
    *("on_batch_begin", "on_batch_end"),
)


def explore_space(oracle: Any, hypermodel: Any) -> None:
    """Give the oracle the names that a tuner's constructor finds, by building some models."""
    _POPULATE.of(_bare_tuner(oracle=oracle, hypermodel=hypermodel))()


def override_compiling(model: Any, overrides: Mapping[str, Any]) -> None:
    """`overrides` are a tuner's `optimizer`, `loss` and `metrics`."""
    _COMPILE.of(_bare_tuner(distribution_strategy=None, **overrides))(model)


def separate_logs(callbacks: list[Any], hp: Any, number: int, execution: str) -> None:
    """Give a TensorBoard among the callbacks the folder of that trial, where KerasTuner would."""
    trial = SimpleNamespace(trial_id=str(number), hyperparameters=hp)
    _TENSORBOARD.of(_bare_tuner())(callbacks, trial, execution)


def check_returned(returned: Any, objective: Any) -> None:
    _VALIDATE.get()(returned, objective, "HyperModel.fit()")


def as_metrics(returned: Any, objective: Any) -> dict[str, Any]:
    return dict(_AS_METRICS.get()(returned, objective))


def model_files(tuner: Any, trial_id: str) -> tuple[Path, Path]:
    """Where the tuner looks for a trial's weights, and for its build configuration."""
    return Path(_WEIGHTS.of(tuner)(trial_id)), Path(_BUILD_CONFIG.of(tuner)(trial_id))


def hyperband_trials(oracle: Any) -> int:
    """How many trials one iteration has."""
    brackets, size = range(_BRACKETS.of(oracle)()), _ROUND_SIZE.of(oracle)
    return sum(size(bracket, round_) for bracket in brackets for round_ in range(bracket + 1))


@contextmanager
def in_memory(oracle: Any) -> Iterator[None]:
    """An oracle writes its files at each step, and a kill in the middle would spoil them."""
    _SAVE_TRIAL.of(oracle)
    with patched(oracle, "save", lambda: None), patched(oracle, _SAVE_TRIAL.name, lambda _: None):
        yield


def save_oracle(oracle: Any, directory: Any, project_name: str) -> None:
    _SET_FOLDER.of(oracle)(directory, project_name)
    for trial in oracle.trials.values():
        _SAVE_TRIAL.of(oracle)(trial)
    oracle.save()


def _bare_tuner(**attributes: Any) -> Any:
    """A tuner for its methods alone. The constructor would build models and make folders."""
    from keras_tuner import Tuner

    tuner = object.__new__(Tuner)
    vars(tuner).update(attributes)
    return tuner
