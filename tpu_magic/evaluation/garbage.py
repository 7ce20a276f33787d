"""When to free finished models.

A Keras model is full of reference cycles, so only a full collection frees it, and Python does
not count device memory in deciding when to run one. One takes longer than a small trial.
"""

import gc
import math
import time
from collections.abc import Iterable
from weakref import WeakValueDictionary

import keras
import psutil

_MOST_BYTES = 32 << 20
# What a model's Python objects and traced functions weigh, beside its variables.
_BYTES_OF_ANY_MODEL = 256 << 10
# For what else a model function leaves behind, such as its own copy of the data.
_MOST_GROWTH_BYTES, _MOST_SECONDS = 512 << 20, 60
_MOST_ARCHITECTURES = 256


class Garbage:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._architectures: set[str] = set()
        self._counted: WeakValueDictionary[int, keras.Variable] = WeakValueDictionary()
        self._start_counting()

    def size_of(self, model: keras.Model) -> int:
        """Without the variables that an earlier model had too, such as a global base's."""
        variables = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
        own = {id(v): v for v in variables if id(v) not in self._counted}
        self._counted.update(own)
        return 4 * sum(math.prod(variable.shape) for variable in own.values())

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
        if model_bytes != 0:
            self._bytes += _BYTES_OF_ANY_MODEL + (model_bytes or _MOST_BYTES)
        has_grown = self._process.memory_info().rss - self._resident >= _MOST_GROWTH_BYTES
        is_due = time.monotonic() - self._last_collected >= _MOST_SECONDS
        if self._bytes >= _MOST_BYTES or has_grown or is_due:
            gc.collect()
            self._start_counting()

    def _start_counting(self) -> None:
        self._bytes, self._last_collected = 0, time.monotonic()
        self._resident = self._process.memory_info().rss
