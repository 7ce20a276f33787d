"""The global settings of Keras and its backend, as a value that can reach a trial or a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras

from tpu_magic.upstream.keras_state import set_thread_settings, thread_settings

# Each has a getter and a `set_` function in keras.config, where the release has it at all.
_OF_PROCESS = (
    "floatx",
    "epsilon",
    "image_data_format",
    "max_epochs",
    "max_steps_per_epoch",
    "x64_mode",
)
# JAX's options that change numbers. The others describe a machine, and must not travel.
_OF_JAX = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)


@dataclass(frozen=True)
class Settings:
    """A snapshot of the settings. It can be pickled, and takes microseconds to make and apply."""

    of_process: dict[str, Any]
    of_thread: dict[str, Any]
    of_backend: dict[str, Any]

    @classmethod
    def current(cls) -> "Settings":
        return cls(_process_settings(), thread_settings(), _backend_settings())

    def apply(self) -> None:
        """Make these the settings of this process and thread."""
        for name, value in _changed(self.of_process, _process_settings()):
            getattr(keras.config, f"set_{name}")(value)
        set_thread_settings(self.of_thread)
        for name, value in _changed(self.of_backend, _backend_settings()):
            _set_in_backend(name, value)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Run a block under these settings. Whatever it sets ends with it."""
        before, distribution = Settings.current(), keras.distribution.distribution()
        self.apply()
        try:
            yield
        finally:
            before.apply()
            keras.distribution.set_distribution(distribution)


def _changed(wanted: dict[str, Any], now: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in wanted.items() if now.get(name, value) != value]


def _process_settings() -> dict[str, Any]:
    return {
        name: getattr(keras.config, name)() for name in _OF_PROCESS if name in vars(keras.config)
    }


def _backend_settings() -> dict[str, Any]:
    if keras.config.backend() == "jax":
        import jax

        return {name: getattr(jax.config, name) for name in _OF_JAX}
    import tensorflow as tf

    return {"tensor_float_32": tf.config.experimental.tensor_float_32_execution_enabled()}


def _set_in_backend(name: str, value: Any) -> None:
    if keras.config.backend() == "jax":
        import jax

        jax.config.update(name, value)
    else:
        import tensorflow as tf

        tf.config.experimental.enable_tensor_float_32_execution(value)
