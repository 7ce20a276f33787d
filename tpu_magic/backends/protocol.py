"""What a backend module offers."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from tpu_magic.backends.detection import Tpu
from tpu_magic.common.errors import TpuMagicError


class Devices(NamedTuple):
    kind: str  # "tpu", "gpu" or "cpu".
    strategy: Any
    remote: bool = False  # They belong to a TPU node.


class Backend(Protocol):
    def adopt(self) -> Devices | None:
        """The devices of a strategy that the user has made already."""

    def emulate(self, count: int) -> Devices:
        """`count` virtual CPU devices."""

    def attach(self, tpu: Tpu | None) -> Devices:
        """The TPU, if one is given, else the GPUs, else the CPU."""

    def scope(self, strategy: Any) -> AbstractContextManager[None]:
        """Distribute a block by `strategy`, also after `clear_session()`."""


def too_late_to_emulate(framework: str, count: int) -> TpuMagicError:
    return TpuMagicError(
        f"Cannot emulate {count} devices, because {framework} has already started with fewer. "
        f"Restart the kernel, and run `%tpu --emulate {count}` before anything builds a model or "
        "a tensor."
    )
