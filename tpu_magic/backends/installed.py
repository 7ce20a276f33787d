"""What is installed, found out without importing it."""

import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


def importable(module: str) -> bool:
    if sys.modules.get(module) is not None:
        return True
    spec = find_spec(module)
    # A bare folder of that name, such as an uninstall leaves behind, has no origin.
    return spec is not None and spec.origin is not None


def version(*distributions: str) -> str | None:
    """The version of the first of these distributions that is installed."""
    for distribution in distributions:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return None


def libtpu_path() -> Path | None:
    spec = find_spec("libtpu")
    folders = spec.submodule_search_locations if spec else None
    return Path(next(iter(folders))) / "libtpu.so" if folders else None
