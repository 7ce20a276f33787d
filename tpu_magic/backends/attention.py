"""Right attention on a TPU, with Keras on JAX.

There Keras picks JAX's splash kernel, and calls it wrongly: without a mask it applies a causal
one, and it scales the scores twice. On several chips the kernel does not compile at all.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import keras

from tpu_magic.common.notices import inform, notify_once_per_process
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
        notify_once_per_process(
            "Flash attention is turned off, because on a TPU Keras's gives wrong results. "
            "Attention is computed in the ordinary way, which needs more memory for long inputs.",
            inform,
        )
        kwargs.pop("flash_attention", None)
        if (cap := kwargs.pop("attn_logits_soft_cap", None)) is not None:
            return _capped(cap, *map(keras.ops.convert_to_tensor, args), **kwargs)
        return attention(*args, **kwargs, flash_attention=False)

    return corrected


def _capped(
    cap: float,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    bias: Any = None,
    mask: Any = None,
    scale: float | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Attention with a soft cap on its scores, which Keras applies only in the kernel."""
    key, value = (jnp.repeat(a, query.shape[2] // a.shape[2], axis=2) for a in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query, key).astype(jnp.result_type(query, "float32"))
    scores = cap * jnp.tanh(scores * (query.shape[-1] ** -0.5 if scale is None else scale) / cap)
    if bias is not None:  # After the cap, because it may stand for a mask.
        scores += bias
    allowed = jnp.tri(query.shape[1], key.shape[1], dtype=bool) if is_causal else True
    if mask is not None:
        allowed = jnp.logical_and(allowed, mask)
    weights = jax.nn.softmax(jnp.where(allowed, scores, jnp.finfo(scores.dtype).min))
    return jnp.einsum("bnts,bsnh->btnh", weights.astype(value.dtype), value)
