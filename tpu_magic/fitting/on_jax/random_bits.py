"""JAX's random bits, such as dropout's, in a form that a CPU computes several times sooner.

On a CPU, JAX runs the rounds of its Threefry generator as a loop over whole arrays. Written out,
they fuse into one pass that stays in registers. The bits are the same.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# The constants of Threefry-2x32 with 20 rounds.
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def with_fused_bits(jaxpr: Any) -> Any:
    """The same computation. Draws that are not of JAX's default kind stay as they are."""
    if not jax.config.jax_threefry_partitionable:
        return jaxpr
    eqns = [_rewritten(eqn) for eqn in jaxpr.eqns]
    is_same = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if is_same else jaxpr.replace(eqns=eqns)


def _rewritten(eqn: Any) -> Any:
    if eqn.primitive.name == "jit":
        inner = eqn.params["jaxpr"]
        source = inner.jaxpr
        if (fused := with_fused_bits(source)) is not source:
            return eqn.replace(params=eqn.params | {"jaxpr": core.ClosedJaxpr(fused, inner.consts)})
    elif eqn.primitive.name == "random_bits":
        key, shape = eqn.invars[0].aval, eqn.params["shape"]
        is_default = str(key.dtype) == "key<fry>" and not key.shape
        if is_default and eqn.params["bit_width"] == 32 and math.prod(shape) < 2**32:
            traced = jax.make_jaxpr(partial(_bits, shape=shape))(
                jax.ShapeDtypeStruct((), key.dtype)
            )
            (call,) = traced.eqns
            return call.replace(invars=eqn.invars, outvars=eqn.outvars)
    return eqn


@partial(jax.jit, static_argnames="shape")
def _bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Each element's place, enciphered under the key."""
    first, second = jax.random.key_data(key)
    keys = (first, second, first ^ second ^ _PARITY)
    left = jnp.broadcast_to(first, math.prod(shape))
    right = jax.lax.iota(np.uint32, math.prod(shape)) + second
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            left += right
            right = ((right << np.uint32(distance)) | (right >> np.uint32(32 - distance))) ^ left
        left += keys[block % 3]
        right += keys[(block + 1) % 3] + np.uint32(block)
    # Without the barrier, the compiler would compute them again for the gradient.
    return jax.lax.optimization_barrier(left ^ right).reshape(shape)
