"""Fast, resumable Talos scans of Keras models on a notebook's TPU.

Only the magics and the names in `__all__` are public.
"""

import importlib as _importlib
import typing as _typing

from tpu_magic.common.errors import TpuMagicError as TpuMagicError
from tpu_magic.common.errors import TpuMagicWarning as TpuMagicWarning

if _typing.TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from tpu_magic.connection import Runtime as Runtime
    from tpu_magic.connection import connect as connect
    from tpu_magic.data.time_series import windows as windows
    from tpu_magic.evaluation.context import trial as trial
    from tpu_magic.scanning import ScanResult as ScanResult
    from tpu_magic.scanning import load as load
    from tpu_magic.scanning import scan as scan
    from tpu_magic.scanning.run_list import runs as runs
    from tpu_magic.training import train as train
    from tpu_magic.training.follower import follow as follow
else:
    # Imported on first use, so that `%load_ext` stays quick and imports no framework.
    _HOMES = {
        "Runtime": "tpu_magic.connection",
        "connect": "tpu_magic.connection",
        "ScanResult": "tpu_magic.scanning",
        "load": "tpu_magic.scanning",
        "scan": "tpu_magic.scanning",
        "runs": "tpu_magic.scanning.run_list",
        "trial": "tpu_magic.evaluation.context",
        "follow": "tpu_magic.training.follower",
        "train": "tpu_magic.training",
        "windows": "tpu_magic.data.time_series",
    }
    __all__ = ["TpuMagicError", "TpuMagicWarning", *_HOMES]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tpu_magic' has no attribute {name!r}")
        return getattr(_importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by `%load_ext tpu_magic`."""
    from tpu_magic.magics import register

    register(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """Called by `%unload_ext` and `%reload_ext`. The connection stays."""
    from tpu_magic.magics import unregister

    unregister(shell)
