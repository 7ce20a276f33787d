"""Fast, resumable Talos scans of Keras models on a notebook's TPU.

Only the magics and the names in `__all__` are public.
"""

from importlib import import_module
from typing import Any

from tpu_magic.errors import TpuMagicError, TpuMagicWarning

# Imported on first use, so that `%load_ext` stays quick and imports no framework.
_HOMES = {
    "Runtime": "tpu_magic.connection",
    "connect": "tpu_magic.connection",
    "ScanResult": "tpu_magic.scanning",
    "load": "tpu_magic.scanning",
    "scan": "tpu_magic.scanning",
    "follow": "tpu_magic.cluster.follower",
    "train": "tpu_magic.cluster.training",
    "windows": "tpu_magic.cluster.time_series",
}

__all__ = [
    "Runtime",
    "ScanResult",
    "TpuMagicError",
    "TpuMagicWarning",
    "connect",
    "follow",
    "load",
    "scan",
    "train",
    "windows",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpu_magic' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
