"""How the flags of `%%tpu_scan` reach each `scan` of its cell, under whatever name it is called."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.patching import setting

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class ScanCell:
    options: dict[str, Any]
    started_a_scan: bool = False


_cell: ContextVar[ScanCell | None] = ContextVar("scan_cell", default=None)


def scan_cell(options: dict[str, Any]) -> AbstractContextManager[ScanCell]:
    """Add `options` to each scan of a block."""
    return setting(_cell, ScanCell(options))


def takes_flags(scan: Callable[P, R]) -> Callable[P, R]:
    @wraps(scan)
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
