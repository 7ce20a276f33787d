"""Right attention on a TPU, with Keras on JAX.

There Keras picks JAX's splash kernel, and calls it wrongly: without a mask it applies a causal
one, and it scales the scores twice. On several chips the kernel does not compile at all.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import keras

from tpu_magic.common.notices import inform, notify
from tpu_magic.common.process import notify_once_per_process
from tpu_magic.upstream.keras_state import wrapping_attention


@contextmanager
def correct_attention() -> Iterator[None]:
    """On a TPU, compute all attention of a block without the kernel. Elsewhere, do nothing."""
    if jax.devices()[0].platform != "tpu":  # Keras's own test.
        yield
        return
    # Layers read this setting when they are made, so it keeps them right after the block too.
    keras.config.disable_flash_attention()
    # The setting misses older layers, and direct calls of `keras.ops.dot_product_attention`.
    with wrapping_attention(_without_kernel):
        yield


def _without_kernel(attention: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(attention)
    def corrected(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("attn_logits_soft_cap") is not None:
            notify(
                "Only Keras's flash attention applies `attn_logits_soft_cap`, and on a TPU it "
                "gives wrong results. Remove that argument, or write the attention out in "
                "keras.ops."
            )
            return attention(*args, **kwargs)
        notify_once_per_process(
            "Flash attention is turned off, because on a TPU Keras's gives wrong results. "
            "Attention is computed in the ordinary way, which needs more memory for long inputs.",
            inform,
        )
        return attention(*args, **kwargs | {"flash_attention": False})

    return corrected
