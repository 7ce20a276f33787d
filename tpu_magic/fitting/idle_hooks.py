"""Telling from its bytecode that a callback's hook does nothing. Source text may be out of date."""

import dis
from collections.abc import Sequence
from itertools import takewhile
from types import FunctionType
from typing import Any

_PADDING = {"RESUME", "NOP", "PUSH_NULL", "PRECALL", "KW_NAMES", "COPY_FREE_VARS", "POP_TOP"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_PLAIN = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_VALUE", "RETURN_CONST")
_MOST_FORWARDS = 4


def does_nothing(hook: Any, forwards: int = 0) -> bool:
    """Whether its body is empty, or only calls a hook that does nothing, as KerasTuner's do."""
    function = getattr(hook, "__func__", hook)
    if not isinstance(function, FunctionType) or forwards > _MOST_FORWARDS:
        return False
    steps = [step for step in dis.get_instructions(function) if step.opname not in _PADDING]
    if all(step.opname.startswith(_PLAIN) for step in steps):
        return True
    callee, rest = _callee(hook, steps)
    work = [step.opname for step in rest if not step.opname.startswith(_PLAIN + _ATTRIBUTES)]
    return work in (["CALL"], ["CALL_KW"]) and does_nothing(callee, forwards + 1)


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
