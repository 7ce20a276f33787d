"""A hypermodel's `build` and `fit` as a scan's model function, and the rows as its data."""

import copy
import inspect
import math
import tempfile
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras_tuner import HyperModel, HyperParameters, Objective, errors

from tpu_magic.common.errors import TpuMagicError, UnsoundScan
from tpu_magic.data.arrays import is_stream, leaves
from tpu_magic.data.splits import ScanData
from tpu_magic.evaluation.context import trial
from tpu_magic.storage import Ranking, StoredRun
from tpu_magic.tuning.project import write_weights
from tpu_magic.upstream import tuner_internals


class SearchCall(NamedTuple):
    """A call of `search` without its rows, which each evaluation fills in from its own split.

    `search(x, y, epochs=3)` is `SearchCall({"epochs": 3}, [0, 1])`.
    """

    others: dict[int | str, Any]  # By their positions or keywords.
    places: list[int | str]  # Where x, y and the weights go, as far as they were given.
    is_validation_weighted: bool = False

    def with_rows(self, x: Any, y: Any, x_val: Any, y_val: Any) -> tuple[list[Any], dict[str, Any]]:
        rows = (x, *y) if "sample_weight" in self.places else (x, y)
        given = self.others | dict(zip(self.places, rows, strict=False))
        if is_stream(x_val):
            given["validation_data"] = x_val
        elif x_val is not None:
            targets = y_val if self.is_validation_weighted else [y_val]
            given["validation_data"] = (x_val, *targets)
        kwargs = {name: value for name, value in given.items() if isinstance(name, str)}
        return [given[place] for place in range(len(given) - len(kwargs))], kwargs


def parted(
    hypermodel: HyperModel, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Mapping[str, Any]
) -> tuple[ScanData, SearchCall]:
    """The arguments of `search`, parted into the scan's data and the rest.

    Without `--cv`, `validation_split` is left to Keras, which holds out the last rows.
    """
    if (own_fit := _own_fit(hypermodel)) is None:
        names = list(inspect.signature(keras.Model.fit).parameters)[3:]
        args, kwargs = args[:2], dict(zip(names, args[2:], strict=False)) | kwargs
        kwargs.pop("verbose", None)  # The explorer shows the epochs.
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    places: list[int | str] = [0 if args else "x", 1 if args[1:] else "y"]
    x, y = map(given.get, places)
    if own_fit and not (is_stream(x) and not callable(x)) and not _are_arrays(x):
        if flags.get("cv") or flags.get("refit"):
            raise TpuMagicError(
                "`--cv` and `--refit` need the rows, and `search` is given none that it knows. "
                "Pass them as `search(x, y)`, and take them in the hypermodel's `fit`."
            )
        return ScanData(np.zeros(1), None, None, None, None), SearchCall(given, [])
    if y is None or (own_fit and (is_stream(x) or not _are_arrays(y))):
        y, places = None, places[:1]
    elif given.get("sample_weight") is not None:  # With y, they are split alike.
        y, places = (y, given["sample_weight"]), [*places, "sample_weight"]

    x_val, y_val, weights = given.pop("validation_data", None), None, None
    if isinstance(x_val, list | tuple):
        x_val, y_val, weights = keras.utils.unpack_x_y_sample_weight(x_val)
        y_val = y_val if weights is None else (y_val, weights)
    if has_folds := "cv" in flags:
        if x_val is not None:
            raise TpuMagicError(
                "`--cv` and `validation_data` both say what to validate on. Remove one of them."
            )
        weights = given.get("sample_weight") if "sample_weight" in places else None
        given.pop("validation_split", None)
    others = {place: value for place, value in given.items() if place not in places}
    call = SearchCall(others, places, is_validation_weighted=weights is not None)
    if is_stream(x) and x_val is None and not has_folds:
        return ScanData(x, y, None, None, None), call
    # As with folds, nothing is split off.
    return ScanData.given(x, y, x_val, y_val, None, False, has_folds=x_val is None), call


def _own_fit(hypermodel: HyperModel) -> Callable[..., Any] | None:
    """None where it only calls `model.fit`."""
    return None if type(hypermodel).fit is HyperModel.fit else hypermodel.fit


def _are_arrays(value: Any) -> bool:
    parts = leaves(value)
    return bool(parts) and all(len(getattr(part, "shape", ())) > 0 for part in parts)


class Parents:
    """The stored trials from which Hyperband's promotions go on."""

    run: StoredRun
    ranking: Ranking

    def load(self, model: keras.Model, number: int, fold: int | None) -> None:
        """Only the model of the same fold has not trained on this one's validation rows."""
        same = [each for each in self.run.trials[number].evaluations if fold in (None, each.fold)]
        with tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
            weights = Path(folder, "parent.weights.h5")
            best = min(same, key=self.ranking.badness)
            model.build_from_config(write_weights(self.run, best, weights))
            with warnings.catch_warnings():  # As in KerasTuner, the optimizer starts anew.
                warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
                model.load_weights(weights)


class EndOfRehearsal(Exception):
    """A loop of the user's own has run an epoch, and so has read its hyperparameters."""


class _Epochs(keras.callbacks.Callback):
    """Logs a sum of objectives. In a loop without `fit`, it also keeps the best epoch's weights."""

    def __init__(self, objective: Objective, *, is_rehearsal: bool) -> None:
        super().__init__()
        self._objective, self._is_rehearsal = objective, is_rehearsal
        self._best = math.inf if objective.direction == "min" else -math.inf
        self.weights: list[Any] | None = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._is_rehearsal:
            raise EndOfRehearsal
        if logs and self._objective.has_value(logs):
            score = logs.setdefault(self._objective.name, self._objective.get_value(logs))
            if self.params is None and self._objective.better_than(score, self._best):
                self._best, self.weights = score, self.model.get_weights()


def model_function(
    tuner: Any, call: SearchCall, space: HyperParameters, parents: Parents | None
) -> Any:
    """A `partial`, as the run's identity and the guards of training together look into those."""
    return partial(
        _train,
        build=tuner.hypermodel.build,
        fit=_own_fit(tuner.hypermodel),
        call=tuple(call),
        objective=tuner.oracle.objective,
        space=space.get_config(),
        compiling={name: getattr(tuner, name) for name in ("optimizer", "loss", "metrics")},
        largest=tuner.max_model_size,
        takes_new_names=tuner.oracle.tune_new_entries,
        parents=parents,
    )


def _train(
    x: Any,
    y: Any,
    x_val: Any,
    y_val: Any,
    params: dict[str, Any],
    *,
    build: Callable[[HyperParameters], keras.Model],
    fit: Callable[..., Any] | None,
    call: tuple[Any, ...],
    objective: Objective,
    space: dict[str, Any],
    compiling: Mapping[str, Any],
    largest: int | None,
    takes_new_names: bool,
    parents: Parents | None,
    rehearsed: HyperParameters | None = None,
) -> Any:
    """One execution of a trial. A rehearsal only adds the names that it meets to `rehearsed`."""
    hp = rehearsed or HyperParameters.from_config(space | {"values": dict(params)})
    args, kwargs = SearchCall(*call).with_rows(x, y, x_val, y_val)
    model = build(hp)
    if not isinstance(model, keras.Model):
        raise UnsoundScan(f"The hypermodel built {model!r:.60}. Return a Keras model from it.")
    tuner_internals.override_compiling(model, compiling)
    size = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    if largest and model.built and size > largest:
        raise errors.FailedTrialError(f"Oversized model: {size} parameters.")
    if parents and "tuner/epochs" in hp.values:
        kwargs |= _go_on(model, hp.values, None if rehearsed else parents)

    callbacks = kwargs["callbacks"] = copy.deepcopy(list(kwargs.get("callbacks") or ()))
    if not rehearsed and any(isinstance(each, keras.callbacks.TensorBoard) for each in callbacks):
        now = trial()
        execution = f"{now.repeat}-fold{now.fold}" if now.fold else str(now.repeat)
        tuner_internals.separate_logs(callbacks, hp, now.number, execution)
    epochs = _Epochs(objective, is_rehearsal=rehearsed is not None)
    if fit or hasattr(objective, "objectives"):  # With only Keras's callbacks, epochs are cheaper.
        callbacks.append(epochs)
    returned = fit(hp, model, *args, **kwargs) if fit else model.fit(*args, **kwargs)
    if epochs.weights is not None:
        model.set_weights(epochs.weights)

    if takes_new_names and not rehearsed and (late := hp.values.keys() - params.keys()):
        raise UnsoundScan(
            f"The hypermodel asks for {min(late)!r} only after it has trained, so every trial "
            "would get its default. Ask for it before the first `model.fit`."
        )
    try:
        tuner_internals.check_returned(returned, objective)
    except errors.FatalError as error:
        raise UnsoundScan(str(error)) from None
    if isinstance(returned, keras.callbacks.History):
        return returned, model
    return {"metrics": tuner_internals.as_metrics(returned, objective), "model": model}


def _go_on(
    model: keras.Model, values: Mapping[str, Any], parents: Parents | None
) -> dict[str, int]:
    """Hyperband's epochs, after giving a promoted trial its parent's weights."""
    context = trial()._context  # noqa: SLF001 (Our own, and kept from users.)
    assert context is not None
    evaluation = context.evaluation
    # The parent has trained on the rows of a fresh split, and was chosen for its luck.
    if parents is None or "tuner/trial_id" not in values or evaluation.purpose == "confirmation":
        return {"epochs": values["tuner/epochs"], "initial_epoch": 0}
    fold = None if evaluation.purpose == "refit" else evaluation.fold
    parents.load(model, int(values["tuner/trial_id"]), fold)
    return {"epochs": values["tuner/epochs"], "initial_epoch": values["tuner/initial_epoch"]}
