"""The global settings of Keras and its backend, as a value that can reach a trial or a worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import keras

from tpu_magic.upstream.keras_state import set_thread_settings, thread_settings

# Each has a getter and a `set_` function in keras.config, where the release has it at all.
_OF_KERAS = (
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

    @classmethod
    def current(cls) -> "Settings":
        return cls({name: get() for name, (get, _) in _accessors().items()}, thread_settings())

    def apply(self) -> None:
        """Make these the settings of this process and thread."""
        for name, (get, put) in _accessors().items():
            if get() != self.of_process[name]:
                put(self.of_process[name])
        set_thread_settings(self.of_thread)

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


@cache
def _accessors() -> dict[str, tuple[Callable[[], Any], Callable[[Any], None]]]:
    """The getter and the setter of each setting that belongs to the process."""
    config = vars(keras.config)
    found = {name: (config[name], config[f"set_{name}"]) for name in _OF_KERAS if name in config}
    if keras.config.backend() == "jax":
        import jax

        for name in _OF_JAX:
            found[name] = partial(getattr, jax.config, name), partial(jax.config.update, name)
    else:
        import tensorflow as tf

        found["tensor_float_32"] = (
            tf.config.experimental.tensor_float_32_execution_enabled,
            tf.config.experimental.enable_tensor_float_32_execution,
        )
    return found
