"""What a model function can reach without being handed it."""

import functools
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

from tpu_magic.identity.provenance import (
    DICTS,
    PLAIN,
    SEQUENCES,
    has_users_state,
    is_users,
    is_users_code,
    members_of,
    state_of,
)
from tpu_magic.identity.variables import Variable, variables_of


@dataclass
class Reach:
    """`objects` holds each object once, under its shortest name, such as "zoo.bases['small']".

    Numbers and text are left out. A library's object is listed and not looked into.
    """

    objects: list[tuple[str, Any]] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)  # At each place of use.


def reach(function: Any, extra: Mapping[str, Any] | None = None) -> Reach:
    """Follow `function`, and the named values in `extra`, through the user's code and objects."""
    found = Reach()
    seen: set[int] = set()
    waiting = deque([(getattr(function, "__name__", "model"), function), *(extra or {}).items()])
    while waiting:
        name, value = waiting.popleft()
        if type(value) in PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        found.objects.append((name, value))
        for variable in variables_of(value) if is_users_code(value) else ():
            found.variables.append(variable)
            waiting.append((variable.name, variable.value))
        waiting.extend(_parts(name, value))
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds. Names are made only for objects, because a list may be very long."""
    if isinstance(value, (*SEQUENCES, set, frozenset)):
        yield from ((f"{name}[{i}]", v) for i, v in enumerate(value) if type(v) not in PLAIN)
    elif isinstance(value, DICTS):
        yield from ((f"{name}[{k!r}]", v) for k, v in value.items() if type(v) not in PLAIN)
    elif isinstance(value, FunctionType) and is_users(value):
        code = value.__code__
        last_first = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(last_first, reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, functools.partial):
        yield from [(name, value.func), (f"{name}.args", value.args), *value.keywords.items()]
    elif inspect.ismethod(value):
        yield from [(name, value.__func__), (f"{name}.__self__", value.__self__)]
    elif isinstance(value, property):
        yield name, value.fget
    elif isinstance(value, functools.cached_property):
        yield name, value.func
    elif isinstance(value, GeneratorType):
        if value.gi_frame is not None and is_users_code(value):
            yield from value.gi_frame.f_locals.items()
    elif isinstance(value, type | ModuleType):
        if is_users(value):
            yield from ((f"{name}.{key}", item) for key, item in members_of(value).items())
            yield from ((base.__name__, base) for base in getattr(value, "__bases__", ()))
    elif (wrapped := inspect.getattr_static(value, "__wrapped__", None)) is not None:
        yield name, value.__func__ if isinstance(value, staticmethod | classmethod) else wrapped
    elif has_users_state(value):
        yield type(value).__name__, type(value)
        yield from ((f"{name}.{key}", item) for key, item in state_of(value).items())
