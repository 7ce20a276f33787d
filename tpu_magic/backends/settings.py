"""The process's state that a trial or a worker needs: Keras's settings, and random generators."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import keras
import numpy as np

from tpu_magic.upstream.keras_state import set_thread_settings, thread_settings
from tpu_magic.upstream.keras_trainer import global_seed_generator, set_global_seed_generator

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


def set_seed(seed: int) -> None:
    """What `keras.utils.set_random_seed` does, without importing TensorFlow for it."""
    set_global_seed_generator(None)
    random.seed(seed)
    np.random.seed(seed)
    if (tensorflow := sys.modules.get("tensorflow")) is not None:
        tensorflow.random.set_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed a block, and let the draws after it go on from where they were."""
    python, numpy, generator = random.getstate(), np.random.get_state(), global_seed_generator()
    set_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        set_global_seed_generator(generator)


def random_state() -> dict[str, Any]:
    """The state of Python's, NumPy's and Keras's generators, as numbers and arrays."""
    generator = global_seed_generator()
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "keras": None if generator is None else np.array(generator.state),
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Tuples in `state` may have become lists."""
    if state["keras"] is not None:
        generator = global_seed_generator() or keras.random.SeedGenerator()
        generator.state.assign(state["keras"])
        set_global_seed_generator(generator)
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(tuple(state["numpy"]))
