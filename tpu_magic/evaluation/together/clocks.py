"""Seeing in the user's own code that it reads a clock. Libraries read theirs for their own ends."""

import datetime
import sys
import time
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import pandas as pd

from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import is_users
from tpu_magic.identity.variables import enclosed_by

_TIMERS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
_CLOCKS = (
    *(getattr(time, name + unit) for name in _TIMERS for unit in ("", "_ns")),
    *(datetime.datetime.now, datetime.datetime.utcnow, datetime.datetime.today, pd.Timestamp.now),
)
_DATES = (datetime.datetime, pd.Timestamp)


def reads_a_clock(function: Any) -> bool:
    """Whether it is a function of the user's that names one, as in `time.time()`."""
    if not (isinstance(function, FunctionType) and is_users(function)):
        return False
    imported = {
        alias: _member(sys.modules.get(module), member) if member else sys.modules.get(module)
        for alias, module, member in bytecode.import_statements(function.__code__)
    }
    variables = function.__globals__ | enclosed_by(function) | imported
    for use in bytecode.uses(function.__code__, local_names=imported):
        value = variables.get(use.name)
        for name in use.path:
            value = _member(value, name)
        if _is_clock(value):
            return True
    return any(map(_is_clock, function.__defaults__ or ()))


def _is_clock(value: Any) -> bool:
    return isinstance(value, BuiltinFunctionType | MethodType) and value in _CLOCKS


def _member(owner: Any, name: str) -> Any:
    """Without running a property, or a module's lazy import."""
    if isinstance(owner, ModuleType):
        return vars(owner).get(name)
    return getattr(owner, name, None) if any(owner is kind for kind in _DATES) else None
