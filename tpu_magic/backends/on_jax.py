"""Keras on JAX, distributed by `keras.distribution`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import jax
import jax.extend.backend
import keras

from tpu_magic.backends import Hardware
from tpu_magic.backends.attention import correct_attention
from tpu_magic.backends.detection import Tpu, find_tpu
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.upstream.keras_state import surviving_clear_session
from tpu_magic.upstream.worker_internals import JAX_HAS_OPENED_DEVICES


class JaxStrategy:
    """The two members of `tf.distribute.Strategy` that Keras code uses."""

    extended = None  # KerasTuner looks here for signs of several workers.

    def __init__(self, distribution: Any) -> None:
        self._distribution = distribution

    @property
    def num_replicas_in_sync(self) -> int:
        return self._distribution.device_mesh.devices.size if self._distribution else 1

    @contextmanager
    def scope(self) -> Iterator["JaxStrategy"]:
        """Put the variables that a block makes on every device."""
        outer = keras.distribution.distribution()
        if outer is not None and not _equivalent(outer, self._distribution):
            raise TpuMagicError(
                f"A different Keras distribution is active ({type(outer).__name__}), and this "
                "kernel already has its own. Remove your `set_distribution(...)` call or its "
                "scope, and run `keras.distribution.set_distribution(None)`."
            )
        keras.distribution.set_distribution(self._distribution)
        try:
            with surviving_clear_session(self._distribution), correct_attention():
                yield self
        finally:
            # One that the block has set itself outlives it, as it would without this scope.
            if keras.distribution.distribution() is self._distribution:
                keras.distribution.set_distribution(outer)

    def __repr__(self) -> str:
        return f"<JaxStrategy num_replicas_in_sync={self.num_replicas_in_sync}>"


def adopt() -> Hardware | None:
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    if not isinstance(distribution, keras.distribution.DataParallel):
        raise TpuMagicError(
            f"The active Keras distribution is a {type(distribution).__name__}, and tpu_magic "
            "supports only DataParallel. Run `keras.distribution.set_distribution(None)` first."
        )
    device = distribution.device_mesh.backend_mesh.devices.flat[0]
    return Hardware(_kind(device), JaxStrategy(distribution))


def emulate(count: int) -> Hardware:
    # Once JAX has started this fails, but it may have enough devices all the same.
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)
        jax.config.update("jax_platforms", "cpu")  # A rehearsal leaves the chip to others.
    return _spanning(jax.devices("cpu")[:count])


def attach(tpu: Tpu | None) -> Hardware:
    # JAX itself prefers the TPU to the GPUs, and those to the CPU.
    try:
        return _spanning(jax.local_devices())
    except RuntimeError:
        # JAX would remember the platforms that did start, and hand out the CPU next time.
        jax.extend.backend.clear_backends()
        raise


def scope(strategy: JaxStrategy) -> AbstractContextManager[object]:
    return strategy.scope()


@contextmanager
def on_cpu() -> Iterator[None]:
    if keras.distribution.distribution() is not None:
        yield
        return
    # JAX opens every platform at its first operation, whichever device that is for.
    if not JAX_HAS_OPENED_DEVICES.get()() and jax.config.jax_platforms != "cpu":
        jax.config.update("jax_platforms", "cpu")
        if tpu := find_tpu():
            notify(f"This process leaves the {tpu} to the trainer, and stays on the CPU for good.")
    with jax.default_device(jax.devices("cpu")[0]), correct_attention():
        yield


def _spanning(devices: Sequence[Any]) -> Hardware:
    # On JAX's default device, a distribution would only add work to each step.
    alone = list(devices) == jax.local_devices()[:1]
    distribution = None if alone else keras.distribution.DataParallel(devices=list(devices))
    return Hardware(_kind(devices[0]), JaxStrategy(distribution))


def _kind(device: Any) -> str:
    return device.platform if device.platform in ("tpu", "cpu") else "gpu"


def _equivalent(theirs: Any, ours: Any) -> bool:
    if not isinstance(theirs, keras.distribution.DataParallel):
        return False
    devices = ours.device_mesh.backend_mesh.devices.flat if ours else jax.local_devices()[:1]
    return list(theirs.device_mesh.backend_mesh.devices.flat) == list(devices)
