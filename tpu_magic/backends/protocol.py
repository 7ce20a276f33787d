"""What a backend module offers."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from tpu_magic.backends.detection import Tpu
from tpu_magic.common.errors import TpuMagicError


class Hardware(NamedTuple):
    kind: str  # "tpu", "gpu" or "cpu".
    strategy: Any
    remote: bool = False  # They belong to a TPU node.


class Backend(Protocol):
    def adopt(self) -> Hardware | None:
        """The devices of a strategy that the user has made already."""

    def emulate(self, count: int) -> Hardware:
        """`count` virtual CPU devices."""

    def attach(self, tpu: Tpu | None) -> Hardware:
        """The TPU, if one is given, else the GPUs, else the CPU."""

    def scope(self, strategy: Any) -> AbstractContextManager[None]:
        """Distribute a block by `strategy`, also after `clear_session()`."""


def too_late_to_emulate(framework: str, count: int) -> TpuMagicError:
    return TpuMagicError(
        f"Cannot emulate {count} devices, because {framework} has already started with fewer. "
        f"Restart the kernel, and run `%tpu --emulate {count}` before anything builds a model or "
        "a tensor."
    )
