"""The hook on `keras.Model`, which exists only inside the scope."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from tpu_magic.common.patching import patched
from tpu_magic.fitting import loops
from tpu_magic.fitting.engine import Devices


@contextmanager
def hooked(strategy: Any, remote: bool) -> Iterator[None]:
    devices = Devices(strategy, remote)
    with ExitStack() as stack:
        for loop in (loops.fit, loops.evaluate, loops.predict):
            stack.enter_context(patched(keras.Model, loop.__name__, _method(loop, devices)))
        if keras.config.backend() == "jax":
            from tpu_magic.fitting.on_jax import disk_cache, initializers

            disk_cache.keep_programs_on_disk()
            stack.enter_context(initializers.sharing_programs())
        yield


def _method(loop: Callable[..., Any], devices: Devices) -> Callable[..., Any]:
    original = getattr(keras.Model, loop.__name__)
    owner = threading.get_ident()

    @functools.wraps(original)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        # A scope belongs to its thread, in Keras and in TensorFlow. A bound method that was
        # kept can also outlive it.
        if threading.get_ident() != owner or loop.__name__ not in vars(keras.Model):
            return original(model, *args, **kwargs)
        return loop(devices, model, *args, **kwargs)

    return method
