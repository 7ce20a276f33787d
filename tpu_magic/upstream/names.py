"""Looking up a private name, and what happens when a new release has dropped it.

A name is looked up at each use, never on import, so that one which is gone costs only the
feature that needs it.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import listed, notify_once_per_process

TESTED_VERSIONS = {
    "keras": ("3.13", "3.16"),
    "jax": ("0.7", "0.11", "0.12"),
    "tensorflow": ("2.22",),
    "keras_hub": ("0.29",),
    "keras_tuner": ("1.4",),
    "talos": ("2.0",),
    "ray": ("2.61",),
}
ALL: list["PrivateName"] = []
_GONE = object()


@dataclass(eq=False)
class PrivateName:
    """The attribute `name` of the module `home`, or of objects that `home` describes.

    `home` starts with the library, as in "keras.src.utils.naming" or "keras.Variable". `speeds_up`
    names the speed-up that needs it; without that, the name is essential.
    """

    home: str
    name: str
    speeds_up: str | None = None

    def __post_init__(self) -> None:
        ALL.append(self)

    def get(self) -> Any:
        """The member of the module `home`. None if it is gone and only serves speed."""
        with suppress(ImportError):
            return self.of(import_module(self.home))
        return self.missing()

    def of(self, owner: object, if_gone: Any = None) -> Any:
        """The attribute of `owner`. `if_gone` if it is gone and only serves speed."""
        value = getattr(owner, self.name, _GONE)
        if value is not _GONE:
            return value
        self.missing()  # Outside any `except`, so that our error is the first cause.
        return if_gone

    def set(self, owner: object, value: Any) -> None:
        """Replace the attribute. A bare `setattr` would succeed on a name that nothing reads."""
        if self.of(owner, if_gone=...) is not ...:
            setattr(owner, self.name, value)

    def missing(self) -> Any:
        library = self.home.partition(".")[0]
        name = f"{self.home}.{self.name}"
        cause = f"{installed(library)} has no `{name}`. tpu_magic is tested with {tested(library)}"
        if self.speeds_up is None:
            raise TpuMagicError(f"{cause}. Install one of those, or upgrade tpu_magic.")
        notify_once_per_process(f"{cause}, and here it goes without {self.speeds_up}.")
        return None


def is_tested(library: str) -> bool:
    """Whether the installed release is one whose insides are known. Patches change none."""
    return ".".join(_version(library).split(".")[:2]) in TESTED_VERSIONS[library]


def installed(library: str) -> str:
    return f"{library} {_version(library)}"


def tested(library: str) -> str:
    return f"{library} {listed(TESTED_VERSIONS[library])}"


def _version(library: str) -> str:
    """Whoever asks has imported it. TensorFlow's packages have other names than its module."""
    return str(getattr(sys.modules.get(library), "__version__", "(not installed)"))
