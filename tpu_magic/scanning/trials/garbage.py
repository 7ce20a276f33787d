"""When to free finished models.

A Keras model is full of reference cycles, so only a full collection frees it, and Python does
not count device memory in deciding when to run one. One takes longer than a small trial.
"""

import gc
import time
from collections.abc import Iterable

import keras

_MOST_BYTES = 32 << 20
# What a model's Python objects and traced functions weigh, beside its variables.
_BYTES_OF_ANY_MODEL = 256 << 10
_MOST_SECONDS = 10
_MOST_ARCHITECTURES = 256


class Garbage:
    def __init__(self) -> None:
        self._bytes = 0
        self._last_collected = time.monotonic()
        self._architectures: set[str] = set()

    def limit_traces(self, shapes: Iterable[list[tuple[int, ...]]]) -> None:
        """JAX keeps a trace or a program of each operation for each shape, a megabyte a model.

        The programs of the fast path are not among them, and stay.
        """
        self._architectures.update(map(str, shapes))
        if len(self._architectures) >= _MOST_ARCHITECTURES and keras.config.backend() == "jax":
            import jax

            jax.clear_caches()
            self._architectures.clear()

    def collect_if_worthwhile(self, model_bytes: int | None) -> None:
        """`model_bytes` is None after a failure, which may have been for want of memory."""
        self._bytes += _MOST_BYTES if model_bytes is None else model_bytes + _BYTES_OF_ANY_MODEL
        if self._bytes >= _MOST_BYTES or time.monotonic() - self._last_collected >= _MOST_SECONDS:
            gc.collect()
            self._bytes, self._last_collected = 0, time.monotonic()
