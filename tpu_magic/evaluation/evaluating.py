"""Running one evaluation, in the connection's scope. It needs no journal and no shared disk."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import keras

from tpu_magic.backends.settings import Settings, seeded
from tpu_magic.common.errors import first_cause
from tpu_magic.common.notices import notify, recording
from tpu_magic.common.patching import patched
from tpu_magic.common.spellings import hint_for
from tpu_magic.data.arrays import rows_of
from tpu_magic.data.splits import Arguments
from tpu_magic.evaluation import scoring
from tpu_magic.evaluation.context import EvaluationContext, Params
from tpu_magic.evaluation.curves import check_refit, stored_script
from tpu_magic.evaluation.fits import Fits
from tpu_magic.evaluation.garbage import Garbage
from tpu_magic.evaluation.interrupts import raise_lost_interrupt
from tpu_magic.evaluation.isolation import SharedData, SharedKeras
from tpu_magic.evaluation.progress.saving import (
    ProgressFolder,
    ProgressStore,
    SavedProgress,
    SavingBudget,
)
from tpu_magic.evaluation.runner import Evaluation, Listener, Outcome, Setup
from tpu_magic.evaluation.snapshots import own_copy
from tpu_magic.fitting import device_memory
from tpu_magic.fitting.context import (
    FitContext,
    FitObserver,
    ReadingClock,
    current_context,
    fit_context,
)
from tpu_magic.identity.reach import reach
from tpu_magic.storage import Result
from tpu_magic.storage.model_files import serialise
from tpu_magic.storage.records import logged_epochs
from tpu_magic.upstream.keras_trainer import holding_no_rows_back


class Evaluator:
    """Runs the evaluations of a scan, each from the state in which this was made."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._settings = Settings.current()
        choices = {f"params[{name!r}]": values for name, values in setup.choices.items()}
        self.shared_keras = SharedKeras(reach(setup.model, choices))
        self._shared_data = SharedData(takes_turns=setup.together in ("auto", 1))
        self._budget = SavingBudget()
        self._garbage = Garbage()
        self._reading = ReadingClock()

    def run(
        self,
        evaluation: Evaluation,
        listener: Listener,
        observer: FitObserver | None = None,
        store: ProgressStore | None = None,
    ) -> Outcome:
        """Train, score and serialise one model. An error is an outcome; an interrupt is raised."""
        if evaluation.heading:
            print(evaluation.heading)
        store = store or ProgressFolder(evaluation.progress_folder)
        attempt = partial(self._attempt, evaluation, listener, observer or FitObserver(), store)
        outcome = attempt()
        error = outcome.exception
        if error and device_memory.is_out_of_memory(error) and device_memory.drop_tables():
            del outcome, error
            with device_memory.streaming():  # The rows on the device may be what was in the way.
                return attempt()
        return outcome

    def _attempt(
        self,
        evaluation: Evaluation,
        listener: Listener,
        observer: FitObserver,
        store: ProgressStore,
    ) -> Outcome:
        raise_lost_interrupt()
        started, setup = time.perf_counter(), self._setup
        context = EvaluationContext(setup, evaluation, listener)
        with ExitStack() as stack:
            notices = stack.enter_context(recording())
            stack.enter_context(seeded(evaluation.seed))
            if setup.clear_session:
                keras.backend.clear_session(free_memory=False)
                self.shared_keras.reserve_names()
            stack.callback(self.shared_keras.restore)
            stack.enter_context(self._settings.applied())
            stack.enter_context(context.entered())
            quiet_fits = fit_context(
                fast=setup.fast,
                reading=self._reading,
                is_quiet=True,
                heading="" if evaluation.heading else _name_of(evaluation, setup),
                trains_on_all=evaluation.refit is not None,
            )
            fitting = stack.enter_context(quiet_fits)
            if evaluation.refit and any(call.is_own_fit for call in evaluation.refit):
                stack.enter_context(holding_no_rows_back())
            progress = SavedProgress(context, store, self._budget)
            data = setup.splits.arguments(evaluation.split)
            model_bytes: int | None
            try:
                with self._shared_data.lent(data) as data:
                    fits = Fits(context, data, progress, self.shared_keras, observer)
                    outcome, model_bytes = _train(context, data, fits, self._garbage)
            except Exception as error:
                outcome = scoring.outcome_of_error(error, context)
                model_bytes = None if outcome.exception else 0
        # The function may have caught it and returned, with a model that is half trained.
        raise_lost_interrupt()
        result = replace(outcome.result, notices=notices, duration=time.perf_counter() - started)
        outcome.result = _completed(result, context, fitting)
        self._garbage.limit_traces(curve.shapes for curve in context.curves)
        self._garbage.collect_if_worthwhile(model_bytes)
        return outcome


def _train(
    context: EvaluationContext, data: Arguments, fits: Fits, garbage: Garbage
) -> tuple[Outcome, int]:
    """The outcome, and the size of the model that is now garbage."""
    setup, evaluation = context.setup, context.evaluation
    params = Params(own_copy(evaluation.params))
    with patched(current_context(), "observer", fits):
        returned = scoring.Returned.read(setup.model(*data, params), setup.metric)
    model, unread = returned.model, list(params.unread)
    is_keras = isinstance(model, keras.Model)
    size = garbage.size_of(model) * max(len(context.curves), 1) if is_keras else 0
    result = scoring.result_of(returned, context, fits, rows_of(data[2]))
    if result.status == "diverged":
        return Outcome(result), size
    if evaluation.refit:
        check_refit(context.calls, evaluation.refit, rows_of(data[0]))
    weight_count = model.count_params() if is_keras and model.built else None
    outcome = Outcome(replace(result, unread=unread, weight_count=weight_count))
    if fits.seen and is_keras:
        outcome.result = replace(outcome.result, **fits.seen.fields_for(model))
        try:
            outcome.model, outcome.frozen, outcome.custom_objects = serialise(model)
        except Exception as error:  # Whatever Keras, h5py or the user's own layers raise.
            cause = " ".join(first_cause(error).split())[:200] or type(error).__name__
            reason = f"{cause} {hint_for(error) or ''}".strip()
            notify(f"The scores are kept, but not the models, which Keras cannot save: {reason}")
    elif evaluation.save_model and model is not None:
        notify(f"Only Keras models are saved, and the function returned a {type(model).__name__}.")
    return outcome, size


def _name_of(evaluation: Evaluation, setup: Setup) -> str:
    if evaluation.refit:
        return f"Refit of trial {evaluation.trial}:"
    fold = f", fold {evaluation.fold}" if len(setup.splits.folds) > 1 else ""
    repeat = f", repeat {evaluation.repeat}" if evaluation.repeat else ""
    return f"Trial {evaluation.trial}{fold}{repeat}:"


def _completed(result: Result, context: EvaluationContext, fitting: FitContext) -> Result:
    """`result`, with what the evaluation was seen to do."""
    curves = [curve.history() for curve in context.curves]
    is_told_by_history = len(curves) == 1 and curves[0].items() <= result.history.items()
    epochs = max(map(len, result.history.values()), default=0)
    if context.last_curve and (is_told_by_history or not result.history):
        epochs = len(context.last_curve.epochs)
    logged = {
        name: own
        for curve, history in zip(context.curves, curves, strict=True)
        for name, own in logged_epochs(curve.epochs).items()
        if history[name] == result.history.get(name)
    }
    result = replace(result, epochs=epochs, logged_epochs=logged)
    may_be_refitted = result.status == "completed" and context.evaluation.purpose == "search"
    return replace(
        result,
        calls=stored_script(context.calls, result) if may_be_refitted and context.calls[1:] else [],
        curves=[] if is_told_by_history else curves,
        reported=[[step, value] for step, value in context.reported],
        duration=result.duration + context.resumed_seconds,
        compile_seconds=fitting.compile_seconds,
        train_seconds=fitting.train_seconds + context.resumed_seconds,
        ordinary_reason=fitting.ordinary_reason,
    )


class LocalRunner:
    """Runs one evaluation at a time, in this process."""

    together = 1
    note = ""

    def __init__(self, setup: Setup, listener: Listener, device: str) -> None:
        self.device = device
        self._evaluator, self._listener = Evaluator(setup), listener
        self._submitted: list[Evaluation] = []

    @property
    def has_room(self) -> bool:
        return not self._submitted

    def submit(self, evaluation: Evaluation) -> None:
        self._submitted.append(evaluation)

    def wait(self) -> tuple[int, Outcome]:
        evaluation = self._submitted.pop()
        return evaluation.key, self._evaluator.run(evaluation, self._listener)
