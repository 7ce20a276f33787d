"""What ties a Keras variable to its devices on JAX."""

from typing import Any

from tpu_magic.upstream.names import PrivateName

_LAYOUT = PrivateName("keras.Variable", "_layout")


def set_layout(variable: Any, sharding: Any) -> None:
    """On JAX, where each value that is assigned from now on goes."""
    _LAYOUT.set(variable, sharding)
