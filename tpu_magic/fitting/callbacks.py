"""The callbacks of a call, and what they may do."""

import dis
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import keras

from tpu_magic.fitting.context import current_context
from tpu_magic.upstream.keras_trainer import profiles_batches
from tpu_magic.upstream.names import is_tested

_BATCH_HOOKS = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
    "predict": ("on_predict_batch_begin", "on_predict_batch_end"),
}
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
_CALLING_FUNCTIONS = (keras.callbacks.LambdaCallback, keras.callbacks.LearningRateScheduler)
# The beginnings of the names of bytecode instructions that have no effect.
_PADDING = ("RESUME", "NOP", "COPY_FREE_VARS")
_IDLE = (*_PADDING, "LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_VALUE", "RETURN_CONST")


def as_list(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return keras.tree.flatten(callbacks) if callbacks else []


def callback_list(
    callbacks: Any,
    model: keras.Model,
    verbose: Any,
    steps: int | None = None,
    epochs: int = 1,
    add_history: bool = False,
) -> Any:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    context = current_context()
    if context.is_quiet and verbose == "auto":
        verbose = 0
    if verbose and context.heading:
        print(context.heading)
        context.heading = ""
    return keras.callbacks.CallbackList(
        as_list(callbacks),
        add_history=add_history,
        add_progbar=verbose != 0,
        verbose=verbose,
        epochs=epochs,
        steps=steps,
        model=model,
    )


def batch_callback(callbacks: Iterable[Any], phase: str) -> Any:
    """The first callback that does something at each batch of the phase."""
    for callback in callbacks:
        idle = [keras.callbacks.Callback, keras.callbacks.ProgbarLogger]
        if type(callback) is keras.callbacks.TerminateOnNaN:  # It gets each epoch's loss instead.
            idle.append(keras.callbacks.TerminateOnNaN)
        if isinstance(callback, keras.callbacks.TensorBoard) and _writes_only_epochs(callback):
            idle.append(keras.callbacks.TensorBoard)
        if getattr(callback, "save_freq", None) == "epoch":
            idle += _SAVERS
        for hook in _BATCH_HOOKS[phase]:
            method = getattr(callback, hook)
            function = getattr(method, "__func__", None)
            if not (any(function is getattr(kind, hook) for kind in idle) or _does_nothing(method)):
                return callback
    return None


def _writes_only_epochs(board: Any) -> bool:
    # On TensorFlow, the first batch makes it write the graph of Keras's own step.
    writes_graph = board.write_graph and keras.config.backend() == "tensorflow"
    by_batches = board.update_freq != "epoch" or board.write_steps_per_second
    return not (by_batches or writes_graph or profiles_batches(board))


def runs_users_code(callback: Any) -> bool:
    """Such a callback may change the model's attributes, or the data, between two passes."""
    return (
        type(callback).__module__.partition(".")[0] not in ("keras", "tpu_magic")
        or isinstance(callback, _CALLING_FUNCTIONS)
        or any(name.startswith("on_") for name in vars(callback))
    )


def _does_nothing(hook: Any) -> bool:
    """Whether its body is empty. That is told from bytecode, as source text may be out of date."""
    function = getattr(hook, "__func__", hook)
    if not isinstance(function, FunctionType):
        return False
    is_tuners = str(function.__module__).startswith("keras_tuner.") and is_tested("keras_tuner")
    if is_tuners and function.__qualname__.startswith("TunerCallback."):
        # It only calls the tuner's hook of the same name, which a subclass may fill in.
        return _does_nothing(getattr(hook.__self__.tuner, function.__name__))
    return all(step.opname.startswith(_IDLE) for step in dis.get_instructions(function))
