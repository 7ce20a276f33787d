"""Making Keras take its TPU branches on a CPU."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock


@contextmanager
def keras_sees_a_tpu():
    """Keras and our scope ask `jax.devices()[0].platform`. JAX itself still sees the truth."""
    import jax

    from tpu_magic.backends.settings import Settings

    real = jax.devices

    def devices(*args, **kwargs):
        asker = sys._getframe(1).f_globals["__name__"]
        if asker.endswith((".nn", "backends.attention")):
            return [SimpleNamespace(platform="tpu")]
        return real(*args, **kwargs)

    with Settings.current().applied(), mock.patch.object(jax, "devices", devices):
        yield
