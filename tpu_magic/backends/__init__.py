"""What differs between JAX and TensorFlow. Importing this package imports neither."""

from importlib import import_module
from typing import cast

from tpu_magic.backends.choice import choose_backend
from tpu_magic.backends.protocol import Backend, Hardware
from tpu_magic.common.errors import TpuMagicError

__all__ = ["Backend", "Hardware", "choose_backend", "load_backend"]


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
