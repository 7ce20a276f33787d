"""What `tf.random.set_seed` sets. On JAX too, it decides how `tf.data` shuffles."""

import sys
from typing import Any

from tpu_magic.upstream.names import PrivateName

_CONTEXT = PrivateName("tensorflow.python.eager.context", "context")
_SEED = PrivateName("tensorflow.python.eager.context.Context", "_seed")


def seed_state() -> tuple[Any, Any, Any] | None:
    """None until TensorFlow is imported. The generator in it is the live one, and no copy."""
    if "tensorflow" not in sys.modules:
        return None
    context = _CONTEXT.get()()
    seed = _SEED.of(context)
    return context, seed, None if seed is None else context._rng


def set_seed_state(state: tuple[Any, Any, Any] | None) -> None:
    if state is not None:
        context, seed, generator = state
        context._seed, context._rng = seed, generator
