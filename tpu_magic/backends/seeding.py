"""The process-wide random generators that building and training a model draw from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from tpu_magic.upstream.keras_trainer import global_seed_generator, set_global_seed_generator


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
