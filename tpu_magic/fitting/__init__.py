"""Safe and fast `fit`, `evaluate` and `predict`. Importing this package imports no framework."""

from contextlib import AbstractContextManager
from typing import Any

from tpu_magic.fitting.context import FitContext, fit_context

__all__ = ["FitContext", "fit_context", "safe_fitting"]


def safe_fitting(strategy: Any, *, remote: bool = False) -> AbstractContextManager[None]:
    """Hook `keras.Model` for a block that runs in `strategy`'s scope. Blocks may nest.

    `remote` says that the devices belong to a TPU node, which cannot call back into Python.
    """
    from tpu_magic.fitting.hook import hooked

    return hooked(strategy, remote)
