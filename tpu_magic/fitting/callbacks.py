"""The callbacks of a call, and what they may do."""

import dis
from collections.abc import Iterable, Sequence
from itertools import takewhile
from types import FunctionType
from typing import Any

import keras

from tpu_magic.fitting.context import current_context
from tpu_magic.upstream.keras_trainer import profiles_batches

_BATCH_HOOKS = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
    "predict": ("on_predict_batch_begin", "on_predict_batch_end"),
}
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)
_CALLING_FUNCTIONS = (keras.callbacks.LambdaCallback, keras.callbacks.LearningRateScheduler)

_PADDING = {"RESUME", "NOP", "PUSH_NULL", "PRECALL", "KW_NAMES", "COPY_FREE_VARS", "POP_TOP"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_PLAIN = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_VALUE", "RETURN_CONST")
_MOST_FORWARDS = 4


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


def progress_bar(callbacks: Iterable[Any]) -> Any:
    """The callback that draws a bar, if there is one."""
    bars = (c for c in callbacks if isinstance(c, keras.callbacks.ProgbarLogger))
    return next((bar for bar in bars if bar.verbose == 1), None)


def runs_users_code(callback: Any) -> bool:
    """Such a callback may change the model's attributes, or the data, between two passes."""
    return (
        type(callback).__module__.partition(".")[0] not in ("keras", "tpu_magic")
        or isinstance(callback, _CALLING_FUNCTIONS)
        or any(name.startswith("on_") for name in vars(callback))
    )


def _does_nothing(hook: Any, forwards: int = 0) -> bool:
    """Whether its body is empty, or only calls a hook that does nothing, as KerasTuner's do.

    That is told from its bytecode, because source text may be out of date.
    """
    function = getattr(hook, "__func__", hook)
    if not isinstance(function, FunctionType) or forwards > _MOST_FORWARDS:
        return False
    steps = [step for step in dis.get_instructions(function) if step.opname not in _PADDING]
    if all(step.opname.startswith(_PLAIN) for step in steps):
        return True
    callee, rest = _callee(hook, steps)
    work = [step.opname for step in rest if not step.opname.startswith(_PLAIN + _ATTRIBUTES)]
    return work in (["CALL"], ["CALL_KW"]) and _does_nothing(callee, forwards + 1)


def _callee(hook: Any, steps: Sequence[dis.Instruction]) -> tuple[Any, Sequence[dis.Instruction]]:
    """The `self.a.on_b` that a method starts with, and the steps after it."""
    owner = getattr(hook, "__self__", None)
    path = [step.argval for step in takewhile(lambda step: step.opname in _ATTRIBUTES, steps[1:])]
    starts_at_self = steps[0].opname.startswith("LOAD_FAST") and steps[0].arg == 0
    # Any other name may be a variable that gets another function during the fit.
    if owner is None or not (starts_at_self and path and path[-1].startswith("on_")):
        return None, ()
    for name in path:
        owner = getattr(owner, name, None)
    return owner, steps[1 + len(path) :]
