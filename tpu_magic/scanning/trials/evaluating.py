"""Running one trial, in the connection's scope. It needs no journal and no shared disk."""

import random
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.hints import hint_for
from tpu_magic.common.notices import notify, recording
from tpu_magic.fitting import fit_context
from tpu_magic.scanning.table import OWN_COLUMNS
from tpu_magic.scanning.talos_adapter import unpack_return
from tpu_magic.scanning.trials.garbage import collect_if_worthwhile
from tpu_magic.scanning.trials.runner import EpochEnded, Evaluation, Listener, Outcome, Setup
from tpu_magic.scanning.trials.watcher import TrialWatch, has_diverged
from tpu_magic.storage import Result
from tpu_magic.storage.model_files import serialise


def run_evaluation(setup: Setup, evaluation: Evaluation, listener: Listener) -> Outcome:
    """Train, score and serialise one model. An error is an outcome; an interrupt is raised."""
    started = time.perf_counter()
    watch = TrialWatch(
        setup, lambda epoch, logs: listener(evaluation.key, EpochEnded(0, epoch, logs))
    )
    with (
        recording() as notices,
        _clean_slate(setup, evaluation.seed),
        fit_context(
            fast=setup.fast, fill_batches=setup.fill_batches, extra_callbacks=watch.callbacks
        ) as context,
    ):
        try:
            outcome, model_bytes = _train(setup, evaluation, watch)
        except Exception as error:
            outcome, model_bytes = _failure(error, watch), None
    outcome.result = replace(
        outcome.result,
        epochs=max(map(len, outcome.result.history.values()), default=0),
        compile_seconds=context.compile_seconds,
        train_seconds=context.train_seconds,
        ordinary_reason=context.ordinary_reason,
        notices=notices,
        duration=time.perf_counter() - started,
    )
    collect_if_worthwhile(model_bytes, outcome.result.duration)
    return outcome


def _train(setup: Setup, evaluation: Evaluation, watch: TrialWatch) -> tuple[Outcome, int]:
    """The outcome, and the size of the model that is now garbage."""
    data = setup.splits.arguments(evaluation.split)
    metrics, history, model = unpack_return(setup.model(*data, _own_copy(evaluation.params)))
    if clashes := sorted(metrics.keys() & OWN_COLUMNS):
        raise TpuMagicError(f"The table has its own column {clashes[0]!r}. Rename that metric.")
    is_keras = isinstance(model, keras.Model)
    size = _size_of(model) if is_keras else 0
    if watch.diverged or has_diverged(metrics):
        return _divergence(history), size
    is_logged = any(setup.metric in logs for logs in watch.epochs)
    if setup.keep == "best" and setup.metric in metrics and not is_logged:
        notify(
            f"`fit` does not log {setup.metric!r} in its epochs, so the trials keep their last "
            "epoch in spite of `keep='best'`. Compute it in a Keras metric or a callback."
        )
    status = "pruned" if watch.pruned else "completed"
    outcome = Outcome(
        Result(status=status, metrics=watch.describing(model, metrics), history=history)
    )
    if evaluation.save_model and is_keras:
        try:
            outcome.model, outcome.custom_objects = serialise(model)
        except (NotImplementedError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:200]
            notify(f"The scores are kept, but not the models, which Keras cannot save: {reason}")
    elif evaluation.save_model and model is not None:
        notify(f"Only Keras models are saved, and the function returned a {type(model).__name__}.")
    return outcome, size


def _own_copy(value: Any) -> Any:
    """A function may pop from a list in its params, and later trials share that list."""
    if type(value) is dict:
        return {key: _own_copy(item) for key, item in value.items()}
    return list(map(_own_copy, value)) if type(value) is list else value


def _size_of(model: keras.Model) -> int:
    variables = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
    return 4 * sum(int(np.prod(variable.shape)) for variable in variables)


def _divergence(history: dict[str, list[float]]) -> Outcome:
    # No metrics: a finite accuracy beside a NaN loss could win in Talos's own commands.
    return Outcome(
        Result(status="diverged", history=history, error="The loss became NaN or infinite.")
    )


def _failure(error: Exception, watch: TrialWatch) -> Outcome:
    if watch.diverged:  # Code after `fit` often chokes on NaN predictions.
        return _divergence(watch.history())
    summary = "\n".join(filter(None, [f"{type(error).__name__}: {error}", hint_for(error)]))
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    # The frames hold the model, and after an out-of-memory error the next trial needs its room.
    link: BaseException | None = error
    for _ in range(20):
        if link is not None:
            traceback.clear_frames(link.__traceback__)
            link = link.__cause__ or link.__context__
    return Outcome(
        Result(status="failed", history=watch.history(), error=summary, traceback=text),
        exception=error,
    )


@contextmanager
def _clean_slate(setup: Setup, seed: int) -> Iterator[None]:
    """Make the trial depend on its seed and not on the trials before it, and leave no trace."""
    policy, python_state, numpy_state = (
        keras.config.dtype_policy(),
        random.getstate(),
        np.random.get_state(),
    )
    if setup.clear_session:
        keras.backend.clear_session(free_memory=False)
    if keras.config.dtype_policy().name != setup.dtype_policy:
        keras.config.set_dtype_policy(setup.dtype_policy)
    # What `keras.utils.set_random_seed` does, without importing TensorFlow for it.
    global_state.set_global_attribute("global_seed_generator", None)
    random.seed(seed)
    np.random.seed(seed)
    tensorflow: Any = sys.modules.get("tensorflow")
    if tensorflow is not None:
        tensorflow.random.set_seed(seed)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class LocalRunner:
    """Runs one evaluation at a time, in this process."""

    together = 1
    note = ""

    def __init__(self, setup: Setup, listener: Listener, device: str) -> None:
        self.device = device
        self._setup, self._listener = setup, listener
        self._submitted: list[Evaluation] = []

    @property
    def has_room(self) -> bool:
        return not self._submitted

    def submit(self, evaluation: Evaluation) -> None:
        self._submitted.append(evaluation)

    def wait(self) -> tuple[int, Outcome]:
        evaluation = self._submitted.pop()
        return evaluation.key, run_evaluation(self._setup, evaluation, self._listener)
