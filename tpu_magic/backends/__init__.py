"""What differs between JAX and TensorFlow. Importing this package imports neither."""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

from tpu_magic.backends.choice import choose_backend
from tpu_magic.backends.detection import Tpu
from tpu_magic.common.errors import TpuMagicError

__all__ = ["Backend", "Hardware", "choose_backend", "load_backend"]


class Hardware(NamedTuple):
    kind: str  # "tpu", "gpu" or "cpu".
    strategy: Any
    remote: bool = False  # Whether the devices belong to a TPU node.


class Backend(Protocol):
    """The functions of `on_jax` and of `on_tensorflow`."""

    def adopt(self) -> Hardware | None:
        """The devices of a strategy that the user has made already."""

    def emulate(self, count: int) -> Hardware:
        """`count` virtual CPU devices, or fewer if the framework has already started."""

    def attach(self, tpu: Tpu | None) -> Hardware:
        """The TPU, if one is given, else the GPUs, else the CPU."""

    def scope(self, strategy: Any) -> AbstractContextManager[object]:
        """Distribute a block by `strategy`, also after `clear_session()`."""

    def on_cpu(self) -> AbstractContextManager[object]:
        """Keep a block off the accelerators, except in a scope, whose devices are ours."""


def load_backend(name: str) -> Backend:
    """Import Keras and the framework behind it."""
    if name not in ("jax", "tensorflow"):
        raise TpuMagicError(
            f"The Keras backend is {name!r}, and tpu_magic supports 'jax' and 'tensorflow'. Restart"
            " the kernel, and set `os.environ['KERAS_BACKEND'] = 'jax'` before Keras is imported."
        )
    try:
        return cast(Backend, import_module(f"tpu_magic.backends.on_{name}"))
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise TpuMagicError(
            f"The Keras backend is {name!r}, which is not installed. Run `%pip install {name}`, "
            "or unset KERAS_BACKEND to let tpu_magic pick an installed backend."
        ) from error
