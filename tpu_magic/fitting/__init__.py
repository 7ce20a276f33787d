"""Safe and fast `fit`, `evaluate` and `predict`. Importing this package imports no framework."""

from contextlib import AbstractContextManager
from typing import Any

from tpu_magic.fitting.observation import Observation, observing

__all__ = ["Observation", "observing", "safe_fitting"]


def safe_fitting(strategy: Any, *, remote: bool = False) -> AbstractContextManager[None]:
    """Hook `keras.Model` for a block that runs in `strategy`'s scope. Blocks may nest.

    `remote` says that the devices belong to a TPU node, which cannot call back into Python.
    """
    from tpu_magic.fitting.hook import hooked

    return hooked(strategy, remote)
