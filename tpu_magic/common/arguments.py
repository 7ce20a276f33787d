"""Shared checks of arguments, and the flags of `%%tpu_scan` as arguments of each of its scans."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.patching import setting

P = ParamSpec("P")
R = TypeVar("R")


def refusing_unknown_options(
    cures: Mapping[str, str] | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`cures` has advice of its own for names that other tools use."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        known = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            if unknown := sorted(kwargs.keys() - known):
                cure = (cures or {}).get(unknown[0]) or _hint(function.__name__, unknown[0], known)
                raise TpuMagicError(f"`{function.__name__}` has no option `{unknown[0]}`. {cure}")
            return function(*args, **kwargs)

        return checked

    return decorate


def positive_integer(name: str, value: object) -> int:
    """`value` as an int. Whole floats pass, because Talos's ranges and `/` produce them."""
    if isinstance(value, bool) or not isinstance(value, Real) or value < 1 or value % 1:
        raise TpuMagicError(f"`{name}` is {value!r}. Pass a whole number of 1 or more.")
    return int(value)  # type: ignore[call-overload]


def require_switch(option: str, value: object) -> bool:
    """`value` as a bool. A text is refused, because "False" is true to Python."""
    if not isinstance(value, Integral | np.bool_):
        raise TpuMagicError(f"`{option}` is {value!r}. Pass True or False.")
    return bool(value)


def require_one_of(option: str, value: object, allowed: Collection[str], also: str = "") -> None:
    if not isinstance(value, str) or value not in allowed:
        names = ", ".join(map(repr, allowed))
        raise TpuMagicError(f"`{option}` is {value!r}. Pass one of {names}{also}.")


def _hint(function: str, unknown: str, known: list[str]) -> str:
    if nearest := get_close_matches(unknown, known, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"`help(tpu_magic.{function})` lists those that it has."


@dataclass
class ScanCell:
    options: dict[str, Any]
    started_a_scan: bool = False


_cell: ContextVar[ScanCell | None] = ContextVar("scan_cell", default=None)


def scan_cell(options: dict[str, Any]) -> AbstractContextManager[ScanCell]:
    """Add `options` to each `scan` of a block, under whatever name it is called."""
    return setting(_cell, ScanCell(options))


def takes_flags(scan: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(scan)
    def scan_with_flags(*args: P.args, **kwargs: P.kwargs) -> R:
        if cell := _cell.get():
            cell.started_a_scan = True
            for name, value in cell.options.items():
                if kwargs.setdefault(name, value) != value:
                    raise TpuMagicError(
                        f"The flags of `%%tpu_scan` set {name} to {value!r}, and the call sets it "
                        f"to {kwargs[name]!r}. Keep one of the two."
                    )
        return scan(*args, **kwargs)

    return scan_with_flags
