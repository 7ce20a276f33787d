"""Keeping the distribution and the dtype policy through `clear_session()`."""

import threading
from contextlib import AbstractContextManager

from keras.src.backend.common import global_state

from tpu_magic.patching import patched

_KEPT = ("distribution", "dtype_policy")


class _Threading:
    """Stands in for the `threading` module, from which `clear_session` takes its blank state.

    Wrapping the function itself would miss every `from keras.backend import clear_session`.
    """

    @staticmethod
    def local() -> threading.local:
        state = threading.local()
        for name in _KEPT:
            setattr(state, name, global_state.get_global_attribute(name))
        return state


def surviving_clear_session() -> AbstractContextManager[None]:
    return patched(global_state, "threading", _Threading)
